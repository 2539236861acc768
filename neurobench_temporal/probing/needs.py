"""Answers, from the reference network's scores, whether a task needs memory and order."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..base.digits import score_text
from ..base.intervals import half_width
from ..contracts.objective import Metric
from .verdict import Comparison, Outcome, beats_chance, compare_seeds, exceeds, share_of_range

FORMS = ORDERED, SHUFFLED, STATELESS = ("in order", "shuffled", "without state")
PERFECT = "a perfect score"
ANSWERS = {True: "yes", False: "no", None: "undecided"}
_MARGIN_SHARE, _WIDEST_POINTS = 0.05, 10.0
_UNSEEN_ERRORS = 3
"""With no error in n trials, the rate is under this / n, at 95 % confidence."""


class Scores(NamedTuple):
    seeds: Sequence[float]
    without_parts: Sequence[float]
    """The mean over seeds, with each part of the test split left out in turn."""


class Answer(NamedTuple):
    needed: bool | None
    """True if shown to help, False if shown to gain at most the margin, and otherwise None."""
    reason: str


class Needs(NamedTuple):
    memory: Answer
    order: Answer
    comparisons: list[Comparison]


def default_margin(
    metric: Metric, scores: Sequence[float], chance: float | None, targets: int
) -> float:
    """Return the largest gain that counts as none: 5 points, or 5 % of another metric's range.

    Under 80 test targets it is four of them, since less cannot be shown, but at most 10 points.
    """
    if metric.unit == "%":
        return min(max(100 * _MARGIN_SHARE, 400 / targets), _WIDEST_POINTS)
    return share_of_range(_MARGIN_SHARE, metric, scores, chance)


def undecided(reason: str) -> Needs:
    return Needs(Answer(None, reason), Answer(None, reason), [])


def judge_needs(
    forms: Mapping[str, Scores],
    metric: Metric,
    *,
    margin: float,
    chance: float | None,
    targets: int,
    rival: Sequence[float],
    is_cut_short: bool = False,
) -> Needs:
    """Judge the scores of the `FORMS`, of which `SHUFFLED` may be missing.

    `targets` is the size of the test split. `rival` has the scores of another network with state:
    if it beats the reference, the reference's failure to gain shows nothing.
    """
    sign = 1 if metric.higher_is_better else -1
    least = 100 * _UNSEEN_ERRORS / targets if metric.unit == "%" else 0.0
    seeds, parts = map(len, forms[ORDERED])
    known = dict(forms)
    if metric.perfect is not None:
        known[PERFECT] = Scores([metric.perfect] * seeds, [metric.perfect] * parts)
    pairs = [(ORDERED, STATELESS), (SHUFFLED, STATELESS), (ORDERED, SHUFFLED)]
    pairs += [(PERFECT, STATELESS), (PERFECT, SHUFFLED)]
    found = {
        (a, b): Comparison(a, b, *_gain(known[a], known[b], sign, margin, least))
        for a, b in pairs
        if a in known and b in known
    }
    comparisons = list(found.values())
    if not beats_chance((scores.seeds for scores in forms.values()), chance, sign, margin):
        reason = "The reference network did not beat chance by the margin, in any form."
        return undecided(reason)._replace(comparisons=comparisons)

    doubt = ""
    rivals = [rival, *(scores.seeds for scores in forms.values())]
    over_ordered = (compare_seeds(r, forms[ORDERED].seeds, sign, margin)[2] for r in rivals)
    if is_cut_short:
        doubt = "the reference network had fewer epochs than it needs. Leave out --epochs"
    elif any(outcome == "better" for outcome in over_ordered):
        doubt = "another network here beats the reference, so it has not learned all there is"
    like = statistics.fmean(forms[ORDERED].seeds)
    words = _Words(like, margin, " points" if metric.unit == "%" else "", doubt)

    def among(*pairs: tuple[str, str]) -> list[Comparison]:
        return [found[pair] for pair in pairs if pair in found]

    over_stateless = among((ORDERED, STATELESS), (SHUFFLED, STATELESS))
    most = max(
        over_stateless, key=lambda c: (c.outcome == "better", c.outcome == "unclear", c.gain)
    )
    memory = words.answer(most, among((PERFECT, STATELESS)), "State")
    if memory.needed is False:
        order = Answer(False, "Order cannot be used without memory, and the task needs none.")
    elif SHUFFLED not in forms:
        order = Answer(None, "The steps could not be shuffled.")
    else:
        # Order must beat both forms that lack it: shuffling alone may just make learning harder.
        over_orderless = among((ORDERED, SHUFFLED), (ORDERED, STATELESS))
        fewest = min(
            over_orderless, key=lambda c: (c.outcome != "no better", c.outcome == "better", c.gain)
        )
        order = words.answer(fewest, among((PERFECT, SHUFFLED)), "Order")
    return Needs(memory, order, comparisons)


def _gain(
    first: Scores, second: Scores, sign: int, margin: float, least: float
) -> tuple[float, float | None, Outcome]:
    """Return the gain of `first`, its uncertainty over seeds and test samples, and the outcome."""
    gain, over_seeds, _ = compare_seeds(first.seeds, second.seeds, sign, margin)
    by_part = [a - b for a, b in zip(first.without_parts, second.without_parts, strict=True)]
    if over_seeds is None or not all(map(math.isfinite, by_part)):
        return gain, None, "unclear"
    # A jackknife's pseudo-values spread n - 1 times as far as its n estimates.
    over_samples = (len(by_part) - 1) * (half_width(by_part) or 0)
    uncertainty = max(math.hypot(over_seeds, over_samples), least)
    scale = max(map(abs, [*first.seeds, *second.seeds]))
    if not exceeds(gain + uncertainty, margin, scale):
        return gain, uncertainty, "no better"
    is_shown = exceeds(gain, max(margin, uncertainty), scale)
    return gain, uncertainty, "better" if is_shown else "unclear"


class _Words(NamedTuple):
    like: float
    """The score whose decimals the figures take."""
    margin: float
    unit: str
    doubt: str
    """Why the reference's failure to gain would show nothing, if there is such a reason."""

    def answer(self, deciding: Comparison, ceilings: Sequence[Comparison], what: str) -> Answer:
        """Answer by the `deciding` comparison, unless a perfect score leaves no room to gain."""
        margin = f"the margin of {self._figure(self.margin)}"
        for ceiling in ceilings:
            if ceiling.outcome == "no better":
                room = self._figure(ceiling.gain + (ceiling.uncertainty or 0))
                return Answer(
                    False,
                    f"Trained {ceiling.against}, the reference network is at most {room} from a "
                    f"perfect score, which is within {margin}.",
                )
        if deciding.uncertainty is None:
            return Answer(None, "These runs give no confidence interval. Run more seeds.")
        low, high = deciding.gain - deciding.uncertainty, deciding.gain + deciding.uncertainty
        span = f"between {score_text(low, self.like)} and {self._figure(high)}"
        gains = f"{what} gains {span} ({deciding.rule} against {deciding.against})"
        if deciding.outcome == "better":
            return Answer(True, f"{gains}.")
        if deciding.outcome == "unclear":
            advice = "Run more seeds, or test on more samples, as with folds=5"
            return Answer(None, f"{gains}, which may or may not exceed {margin}. {advice}.")
        if self.doubt:
            return Answer(None, f"{gains}, but {self.doubt}.")
        return Answer(False, f"{gains}, which is within {margin}.")

    def _figure(self, value: float) -> str:
        return score_text(value, self.like) + self.unit
