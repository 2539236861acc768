"""A probe's tables and verdict on stdout."""

import statistics
from collections.abc import Sequence

from ..base.digits import score_text
from ..probing.verdict import CRITERIA, FULL, STANDARD_ERRORS, TIMELESS
from ..runs.store.results import Result
from .display import print_table, say


def show_probe(report: Result) -> None:
    unit = report.unit and f" in {report.unit}"
    like = statistics.fmean(report.scores[FULL])
    direction = "higher" if report.higher_is_better else "lower"
    say("", f"{report.task}: test {report.metric}{unit}, {direction} is better", "")
    print_table(
        ["rule", *(f"seed {seed}" for seed in report.seeds), "mean", "sd"],
        [[rule, *_with_summary(scores, like)] for rule, scores in report.scores.items()],
        numbers_from=1,
    )
    say("")
    print_table(
        ["comparison", "gain", f"± {STANDARD_ERRORS} SE", "outcome"],
        [
            (
                f"{found['rule']} against {found['against']}",
                score_text(found["gain"], like, "+"),
                _figure(found["uncertainty"], like),
                found["outcome"],
            )
            for found in report.comparisons
        ],
        numbers_from=1,
    )
    say(
        "",
        f"Chance is {score_text(report.chance) or 'unknown'}. "
        f"A gain of up to {score_text(report.margin, like)} counts as comparable.",
        *([f"{TIMELESS} ran without recurrence."] if report.config["recurrent"] else []),
        *([f"Not comparable with the paper: {report.caveat}"] if report.caveat else []),
        *(f"Criterion {number} holds: {CRITERIA[number]}." for number in report.criteria),
        f"Verdict: {report.verdict}. {report.reason}",
        "",
        f"Saved in {report.folder}: probe.json, {', '.join(report.figures)}",
    )


def _with_summary(scores: Sequence[float], like: float) -> list[str]:
    deviation = statistics.stdev(scores) if len(scores) > 1 else None
    return [_figure(value, like) for value in (*scores, statistics.fmean(scores), deviation)]


def _figure(value: float | None, like: float) -> str:
    return score_text(value, like) or "–"
