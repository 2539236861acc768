"""Judges the three rules' scores by the criteria of Section II of Ma et al."""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from ..contracts.objective import Metric

RULES = FULL, FORWARD_ONLY, TIMELESS = ("stbp", "sdbp", "notd")
STANDARD_ERRORS = 2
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
    """The gain's standard error times `STANDARD_ERRORS`, or None for a single seed."""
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
    if metric.perfect is not None and chance is not None:
        return 0.02 * abs(metric.perfect - chance)
    return 0.02 * abs(statistics.fmean(full_scores))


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
    signed = {rule: [sign * score for score in scores[rule]] for rule in RULES}
    pairs = (FULL, FORWARD_ONLY), (FORWARD_ONLY, TIMELESS), (FULL, TIMELESS)
    comparisons = [_compare(signed, *pair, margin) for pair in pairs]
    if silent:
        reason = (
            f"A layer stayed silent under {' and '.join(silent)}, so the scores say nothing about "
            "the task. Try a lower threshold, or another neuron."
        )
        return Verdict("silent", reason, [], comparisons)
    if chance is not None and max(map(statistics.fmean, signed.values())) <= sign * chance + margin:
        reason = (
            "No rule beat chance by the margin, so the scores say nothing about the task. "
            "Try more epochs, another lr, or a neuron with a longer memory."
        )
        return Verdict("nothing learned", reason, [], comparisons)
    backward, forward, overall = (comparison.outcome for comparison in comparisons)
    holds = backward == "no better", forward == "no better", backward == forward == "better"
    criteria = [number for number, held in enumerate(holds, 1) if held]
    return Verdict(*_finding(criteria, forward, overall), criteria, comparisons)


def _compare(
    signed: Mapping[str, list[float]], rule: str, against: str, margin: float
) -> Comparison:
    # Paired by seed, since the runs of one seed share their initial weights and sample order.
    gains = [a - b for a, b in zip(signed[rule], signed[against], strict=True)]
    gain = statistics.fmean(gains)
    if len(gains) < 2:
        return Comparison(rule, against, gain, None, "unclear")
    uncertainty = STANDARD_ERRORS * statistics.stdev(gains) / math.sqrt(len(gains))
    # Rounded, so that a gain of exactly the margin does not fall either way by float error.
    scale = max(map(abs, signed[rule] + signed[against])) or 1
    least, most = (round((gain + end - margin) / scale, 11) for end in (-uncertainty, uncertainty))
    outcome: Outcome = "better" if least > 0 else "no better" if most <= 0 else "unclear"
    return Comparison(rule, against, gain, uncertainty, outcome)


def _finding(criteria: list[int], forward: Outcome, overall: Outcome) -> tuple[Finding, str]:
    if 3 in criteria:
        return "temporal", (
            "The task needs both memory across steps and credit assignment through time, "
            "so it is suitable for testing temporal processing."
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
            f"A network that sees each step alone does about as well. {unsuitable}"
        )
    unclear = "These runs leave open which gains exceed the margin. Run more seeds."
    return "undecided", f"{unclear} {unsuitable}" if criteria else unclear
