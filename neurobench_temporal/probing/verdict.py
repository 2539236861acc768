"""Judges the three rules' scores by the criteria of Section II of Ma et al."""

import statistics
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

from ..base.intervals import half_width
from ..contracts.objective import Metric

RULES = FULL, FORWARD_ONLY, TIMELESS = ("stbp", "sdbp", "notd")
CRITERIA = {
    1: f"{FORWARD_ONLY} is comparable to {FULL}, or better",
    2: f"{TIMELESS} is comparable to {FORWARD_ONLY}, or better",
    3: f"{FULL} surpasses {FORWARD_ONLY}, and {FORWARD_ONLY} surpasses {TIMELESS}",
}

Finding = Literal[
    "temporal", "partly temporal", "not temporal", "undecided", "silent", "nothing learned"
]
Outcome = Literal["better", "no better", "unclear"]


class Comparison(NamedTuple):
    rule: str
    against: str
    gain: float
    """The difference of the mean scores, signed so that positive means `rule` is better."""
    uncertainty: float | None
    """Half the width of the gain's confidence interval, or None for a single seed."""
    outcome: Outcome


class Verdict(NamedTuple):
    finding: Finding
    reason: str
    criteria: list[int]
    """The numbers of the `CRITERIA` that hold."""
    comparisons: list[Comparison]


def default_margin(
    metric: Metric, full_scores: Sequence[float], chance: float | None, targets: int
) -> float:
    """Return the largest gain that counts as comparable, on the metric's scale.

    That is 2 points of a percentage, or two test targets if they are more. For another metric it is
    2 % of the way from chance to a perfect score or, if one of those is unknown, of the score.
    """
    if metric.unit == "%":
        return max(2.0, 200 / targets)
    return share_of_range(0.02, metric, full_scores, chance)


def share_of_range(
    share: float, metric: Metric, scores: Sequence[float], chance: float | None
) -> float:
    """Return a share of the way from chance to a perfect score, or else of the mean score."""
    if metric.perfect is not None and chance is not None:
        return share * abs(metric.perfect - chance)
    return share * abs(statistics.fmean(scores))


def exceeds(value: float, limit: float, scale: float) -> bool:
    """Return whether `value` is above `limit` by more than the float error of scores of `scale`."""
    return round((value - limit) / (scale or 1), 11) > 0


def judge(
    scores: Mapping[str, Sequence[float]],
    *,
    margin: float,
    chance: float | None,
    higher_is_better: bool = True,
    silent: Collection[str] = (),
) -> Verdict:
    """Judge each rule's scores, paired by seed. `silent` names the rules with a silent layer."""
    sign = 1 if higher_is_better else -1
    pairs = (FULL, FORWARD_ONLY), (FORWARD_ONLY, TIMELESS), (FULL, TIMELESS)
    comparisons = [
        Comparison(a, b, *compare_seeds(scores[a], scores[b], sign, margin)) for a, b in pairs
    ]
    # Without state a potential cannot build up, so silence under notd is a score like any other.
    if stateful := [rule for rule in silent if rule != TIMELESS]:
        reason = (
            f"A layer stayed silent under {' and '.join(stateful)}, so the scores say nothing "
            "about the task. Try a lower threshold, or another neuron."
        )
        return Verdict("silent", reason, [], comparisons)
    if not beats_chance(scores.values(), chance, sign, margin):
        reason = (
            "No rule beat chance by the margin, so the scores say nothing about the task. "
            "Try more epochs, another lr, or a neuron with a longer memory."
        )
        return Verdict("nothing learned", reason, [], comparisons)
    backward, forward, overall = (comparison.outcome for comparison in comparisons)
    holds = backward == "no better", forward == "no better", backward == forward == "better"
    criteria = [number for number, held in enumerate(holds, 1) if held]
    finding, reason = _finding(criteria, forward, overall)
    if silent:
        reason += f" Under {TIMELESS} a layer was silent: single steps may not reach its threshold."
    return Verdict(finding, reason, criteria, comparisons)


def beats_chance(
    scores: Iterable[Sequence[float]], chance: float | None, sign: int, margin: float
) -> bool:
    """Return whether any of these mean scores beats chance by the margin, or chance is unknown."""
    return chance is None or any(sign * (statistics.fmean(s) - chance) > margin for s in scores)


def compare_seeds(
    first: Sequence[float], second: Sequence[float], sign: int, margin: float
) -> tuple[float, float | None, Outcome]:
    """Return the gain of `first`, its uncertainty, and how its interval lies to the margin."""
    # Paired by seed, since the runs of one seed share their initial weights and sample order.
    gains = [sign * (a - b) for a, b in zip(first, second, strict=True)]
    gain = statistics.fmean(gains)
    if (uncertainty := half_width(gains)) is None:
        return gain, None, "unclear"
    scale = max(map(abs, [*first, *second]))
    least, most = (exceeds(gain + end, margin, scale) for end in (-uncertainty, uncertainty))
    return gain, uncertainty, "better" if least else "unclear" if most else "no better"


def _finding(criteria: list[int], forward: Outcome, overall: Outcome) -> tuple[Finding, str]:
    if 3 in criteria:
        return "temporal", (
            "This network needs both memory across steps and credit assignment through time, "
            "so the task is suitable for testing temporal processing."
        )
    unsuitable = "By the paper's criteria the task is unsuitable for testing temporal processing."
    if criteria == [1] and "better" in (forward, overall):
        return "partly temporal", (
            "Memory across steps helps, but credit assignment through time adds "
            f"nothing. {unsuitable}"
        )
    if criteria == [2] and overall == "better":
        return "partly temporal", (
            f"Memory across steps helps only with credit assignment through time. {unsuitable}"
        )
    if criteria == [1, 2] and overall == "better":
        return "partly temporal", (
            "Memory across steps and credit assignment through time each gain less than the "
            f"margin, and more than it together. {unsuitable}"
        )
    if criteria == [1, 2] or (criteria and overall == "no better"):
        return "not temporal", (
            f"This network does about as well when it sees each step alone. {unsuitable}"
        )
    unclear = "These runs leave open which gains exceed the margin. Run more seeds."
    return "undecided", f"{unclear} {unsuitable}" if criteria else unclear
