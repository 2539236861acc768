"""A probe's tables and verdict on stdout."""

import statistics
from collections.abc import Sequence

from ..probing.verdict import CRITERIA, STANDARD_ERRORS, TIMELESS
from ..runs.store.results import Result
from .display import print_table, say


def show_probe(report: Result) -> None:
    unit = " in %" if report.metric == "accuracy" else ""
    direction = "higher" if report.higher_is_better else "lower"
    say("", f"{report.task}: test {report.metric}{unit}, {direction} is better", "")
    print_table(
        ["rule", *(f"seed {seed}" for seed in report.seeds), "mean", "sd"],
        [[rule, *_with_summary(scores)] for rule, scores in report.scores.items()],
        numbers_from=1,
    )
    say("")
    print_table(
        ["comparison", "gain", f"± {STANDARD_ERRORS} SE", "outcome"],
        [
            (
                f"{found['rule']} against {found['against']}",
                f"{found['gain']:+.2f}",
                _figure(found["uncertainty"]),
                found["outcome"],
            )
            for found in report.comparisons
        ],
        numbers_from=1,
    )
    say(
        "",
        f"Chance is {report.chance:.2f}. A gain of up to {report.margin:.2f} counts as comparable.",
        *([f"{TIMELESS} ran without recurrence."] if report.config["recurrent"] else []),
        *([f"Not comparable with the paper: {report.caveat}"] if report.caveat else []),
        *(f"Criterion {number} holds: {CRITERIA[number]}." for number in report.criteria),
        f"Verdict: {report.verdict}. {report.reason}",
        "",
        f"Saved in {report.folder}: probe.json, {', '.join(report.figures)}",
    )


def _with_summary(scores: Sequence[float]) -> list[str]:
    deviation = statistics.stdev(scores) if len(scores) > 1 else None
    return [_figure(value) for value in (*scores, statistics.fmean(scores), deviation)]


def _figure(value: float | None) -> str:
    return "–" if value is None else f"{value:.2f}"
