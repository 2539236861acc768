"""A probe's tables and answers on stdout."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from ..base.digits import score_text
from ..base.intervals import CONFIDENCE
from ..probing.needs import ANSWERS, PERFECT
from ..probing.verdict import CRITERIA, FULL, TIMELESS
from ..runs.store.results import Result
from .display import print_table, say


def show_probe(report: Result) -> None:
    unit = report.unit and f" in {report.unit}"
    like = statistics.fmean(report.scores[FULL])
    direction = "higher" if report.higher_is_better else "lower"
    network = " + ".join(name for kind, name in report.network.items() if kind != "rule")
    say(
        "",
        f"{report.task}: test {report.metric}{unit}, {direction} is better. "
        f"Chance is {score_text(report.chance) or 'unknown'}.",
        "",
        f"The paper's three rules, on {network}",
    )
    _show_tables("rule", report, report.seeds, like)
    say(
        f"A gain of up to {score_text(report.margin, like)} counts as comparable.",
        *([f"{TIMELESS} ran without recurrence."] if report.config["recurrent"] else []),
        *([f"Not comparable with the paper: {report.caveat}"] if report.caveat else []),
        *(f"Criterion {number} holds: {CRITERIA[number]}." for number in report.criteria),
        f"Verdict: {report.verdict}, for this network. {report.reason}",
        "",
    )
    if reference := report.reference:
        say("The reference network, which has a long memory")
        _show_tables("trained", reference, report.seeds, like)
        if (readout := reference["config"]["readout"]) != "last" and not report.per_step:
            say(f"Without state, the readout still pools the steps' outputs ({readout}).")
        say(*reference["remarks"], "")
    say(
        f"Needs memory: {ANSWERS[report.needs_memory]}. {report.memory_reason}",
        f"Needs order: {ANSWERS[report.needs_order]}. {report.order_reason}",
        "",
        f"Saved in {report.folder}: probe.json, {', '.join(report.figures)}",
    )


def _show_tables(title: str, part: Mapping[str, Any], seeds: Sequence[int], like: float) -> None:
    say("")
    print_table(
        [title, *(f"seed {seed}" for seed in seeds), "mean", "sd"],
        [[name, *_with_summary(scores, like)] for name, scores in part["scores"].items()],
        numbers_from=1,
    )
    say("")
    print_table(
        ["comparison", "gain", f"± ({CONFIDENCE} %)", "outcome"],
        [
            (
                f"{found['rule']} against {found['against']}",
                score_text(found["gain"], like, "+"),
                _figure(found["uncertainty"], like),
                found["outcome"],
            )
            for found in part["comparisons"]
            if found["rule"] != PERFECT
        ],
        numbers_from=1,
    )
    say("")


def _with_summary(scores: Sequence[float], like: float) -> list[str]:
    deviation = statistics.stdev(scores) if len(scores) > 1 else None
    return [_figure(value, like) for value in (*scores, statistics.fmean(scores), deviation)]


def _figure(value: float | None, like: float) -> str:
    return score_text(value, like) or "–"
