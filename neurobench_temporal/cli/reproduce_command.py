"""`ntb reproduce`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import click

from .training_options import Request, training_options

_STATISTICS = {
    "test_best": "the best test epoch, an optimistic score. `test` is at the best validation epoch",
    "test": "the test score at the epoch kept, by default the best on validation",
}


@click.command("reproduce")
@click.argument("table")
@training_options(without=["config", "match_params"])
def reproduce_command(request: Request, table: str) -> None:
    """Train a table of a study, and print our values beside the published ones.

    --task, --plugin, --recurrent and --feedforward narrow the table, and --recipe names its study.
    --dry-run only estimates the time, and downloads nothing. An unknown TABLE lists the tables.
    """
    from ..data.downloads import MissingData
    from ..runs.config.grid import run_key
    from ..runs.studies.campaign import labels, raise_failures, run_cells
    from ..runs.studies.estimate import estimate
    from ..runs.studies.reproduction import compare, distinct_runs, plan
    from ..runs.train.progress import Screen

    entries = plan(table, request.tasks, request.plugins, request.values, request.seeds or 1)
    runs, screen = distinct_runs(entries), Screen(log_to=request.log_to)
    if request.commands:
        request.preview(runs)
        return
    outcomes: dict[str, Any] = {}
    with request.slots(runs) as slots:
        screen.say(f"Timing a few batches of each of {len(runs):,} runs.")
        seconds = estimate(runs, request.out, request.data_dir, slots, screen, not request.dry_run)
        screen.say(_forecast(labels(runs), seconds, len(slots) or 1))
        if not request.dry_run:
            timed = zip(map(run_key, runs), seconds, strict=True)
            outcomes = {key: found for key, found in timed if isinstance(found, MissingData)}
            ready = [run for run in runs if run_key(run) not in outcomes]
            ended = run_cells(ready, request.out, request.data_dir, slots, screen)
            outcomes.update(zip(map(run_key, ready), ended, strict=True))
    rows = [compare(entry, outcomes) for entry in entries]
    if request.as_json:
        click.echo("\n".join(map(json.dumps, rows)))
    else:
        _show(rows)
    if outcomes:
        raise_failures(runs, [outcomes[run_key(run)] for run in runs])


def _forecast(labels: Sequence[str], seconds: Sequence[float | Exception], at_once: int) -> str:
    """Describe the estimate: a line for each distinct error, and then the total time."""
    failed: dict[str, list[str]] = {}
    for label, found in zip(labels, seconds, strict=True):
        if isinstance(found, Exception):
            failed.setdefault(str(found), []).append(label)
    errors = "".join(
        f"Cannot time {first}{f' and {len(others):,} more' if others else ''}: {error}\n"
        for error, (first, *others) in failed.items()
    )
    left = [each for each in seconds if each and not isinstance(each, Exception)]
    total = max([sum(left) / at_once, *left])
    return (
        f"{errors}Estimated time: {timedelta(seconds=round(total))} for {len(left):,} runs, "
        f"{at_once} at once. {seconds.count(0):,} finished earlier."
    )


def _show(rows: Sequence[Mapping[str, Any]]) -> None:
    from .display import print_table, say

    def number(value: float | None, sign: str = "") -> str:
        return "" if value is None else f"{value:{sign},.2f}"

    notes = list(dict.fromkeys(caveat for row in rows for caveat in row["caveats"]))
    remarks = list(dict.fromkeys(remark for row in rows for remark in row["remarks"]))
    marks = {text: f"[{n}]" for n, text in enumerate([*notes, *remarks], 1)}
    lines = [
        (
            row["task"],
            f"{row['method']} {row['variant']}".strip() + (" *" if row["inferred"] else ""),
            "rec" if row["recurrent"] else "ff",
            row["statistic"],
            " ± ".join(filter(None, [number(row["ours"]), number(row["std"])])),
            number(row["published"]),
            number(row["difference"], "+"),
            number(row["test"]),
            number(row["chance"]),
            " ".join(marks[text] for text in (*row["caveats"], *row["remarks"])),
        )
        for row in rows
    ]
    headers = ["task", "method", "net", "statistic", "ours", "published", "difference"]
    print_table([*headers, "test", "chance", ""], lines, 4)
    statistics, seeds = {row["statistic"] for row in rows}, max(row["seeds"] for row in rows)
    say(
        "",
        *(f"{name}: {meaning}." for name, meaning in _STATISTICS.items() if name in statistics),
        *([f"Ours is the mean ± standard deviation of {seeds} seeds."] if seeds > 1 else []),
        *(["* The recipe was not published, and is inferred."] * any(r["inferred"] for r in rows)),
        *(f"{marks[note]} Not comparable: {note.rstrip('.')}." for note in notes),
        *(f"{marks[remark]} {remark}" for remark in remarks),
    )
