"""`ntb reproduce`."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import click

from .training_options import Request, training_options

_STATISTICS = {
    "test_best": "the best test epoch, which flatters. `test` is at the epoch chosen on validation",
    "test": "the test score at the epoch chosen on validation",
}


@click.command("reproduce")
@click.argument("table")
@training_options(without=["config", "match_params"])
def reproduce_command(request: Request, table: str) -> None:
    """Train a table of a study, and print our values beside the published.

    --task, --plugin, --recurrent and --feedforward narrow the table, and --recipe names the study.
    --dry-run stops after the estimate of the time. A wrong TABLE lists those that there are.
    """
    from ..runs.config.grid import run_key
    from ..runs.studies.campaign import labels, raise_failures, run_cells
    from ..runs.studies.estimate import estimate
    from ..runs.studies.reproduction import compare, distinct_runs, plan
    from ..runs.train.progress import Screen

    entries = plan(table, request.tasks, request.plugins, request.values, request.seeds or 1)
    runs, screen = distinct_runs(entries), Screen()
    if request.commands:
        request.preview(runs)
        return
    outcomes = []
    with request.slots(runs) as slots:
        screen.say(f"Timing a few batches of each of {len(runs):,} runs.")
        seconds = estimate(runs, request.out, request.data_dir, slots, screen)
        for label, found in zip(labels(runs), seconds, strict=True):
            if isinstance(found, Exception):
                screen.say(f"Cannot time {label}: {found}")
        screen.say(_forecast([s for s in seconds if not isinstance(s, Exception)], len(slots) or 1))
        if not request.dry_run:
            outcomes = run_cells(runs, request.out, request.data_dir, slots, screen)
    by_key = dict(zip(map(run_key, runs), outcomes, strict=False))
    rows = [compare(entry, by_key) for entry in entries]
    if request.as_json:
        click.echo("\n".join(map(json.dumps, rows)))
    else:
        _show(rows)
    if outcomes:
        raise_failures(runs, outcomes)


def _forecast(seconds: Sequence[float], at_once: int) -> str:
    left = [each for each in seconds if each]
    total = max([sum(left) / at_once, *left])
    return (
        f"Estimated time: {timedelta(seconds=round(total))} for {len(left):,} runs, "
        f"{at_once} at once. {len(seconds) - len(left):,} finished earlier."
    )


def _show(rows: Sequence[Mapping[str, Any]]) -> None:
    from .display import print_table, say

    def number(value: float | None, sign: str = "") -> str:
        return "" if value is None else f"{value:{sign},.2f}"

    notes = list(dict.fromkeys(caveat for row in rows for caveat in row["caveats"]))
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
            " ".join(f"[{notes.index(caveat) + 1}]" for caveat in row["caveats"]),
        )
        for row in rows
    ]
    headers = ["task", "method", "net", "statistic", "ours", "published", "difference", "test", ""]
    print_table(headers, lines, 4)
    statistics, seeds = {row["statistic"] for row in rows}, max(row["seeds"] for row in rows)
    say(
        "",
        *(f"{name}: {meaning}." for name, meaning in _STATISTICS.items() if name in statistics),
        *([f"Ours is the mean ± standard deviation of {seeds} seeds."] if seeds > 1 else []),
        *(["* The recipe was not published, and is inferred."] * any(r["inferred"] for r in rows)),
        *(f"[{n}] Not comparable: {note.rstrip('.')}." for n, note in enumerate(notes, 1)),
    )
