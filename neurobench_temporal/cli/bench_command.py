"""`ntb bench`."""

import dataclasses
import json
from collections.abc import Sequence

import click

from ..base.errors import UserError
from .training_options import Request, training_options

_TRAINING_ONLY = (
    "backend",
    "epochs",
    "seeds",
    "out",
    "jobs",
    "ray",
    "dry_run",
    "commands",
    "log_to",
)


@click.command("bench")
@training_options(without=_TRAINING_ONLY)
@click.option(
    "--backend",
    "backends",
    multiple=True,
    metavar="NAME",
    help="May be repeated  [default: each that runs here]",
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, 3600),
    default=2.0,
    show_default=True,
    help="How long to time training. At least three steps are timed.",
)
@click.option(
    "--updates", type=click.IntRange(0), default=0, help="Train for this many steps first."
)
def bench_command(request: Request, backends: Sequence[str], seconds: float, updates: int) -> None:
    """Time training and inference on each backend, with peak memory.

    Each measurement runs in its own process, and nothing is saved.
    """
    from ..layers.backend_choice import candidates
    from ..plugin.registry import installed
    from ..runs.studies.campaign import labels
    from ..runs.studies.timing import measure_apart
    from .display import print_table, say

    cells = request.expand().cells
    usable = [
        n for n, backend in installed().of_kind("backend").items() if not backend().unavailable()
    ]
    for name in backends:
        candidates(name)
    rows: list[list[str]] = []
    refusals = []
    for label, cell in zip(labels(cells), cells, strict=True):
        has_layers = "surrogate" in cell.methods
        for name in backends or (usable if has_layers else [cell.keys.backend]):
            click.echo(f"Timing {label} on {name}", err=True)
            on_backend = dataclasses.replace(
                cell, keys=cell.keys.model_copy(update={"backend": name})
            )
            found = measure_apart(on_backend, request.data_dir, seconds, updates)
            if isinstance(found, UserError) and not backends:
                refusals.append(f"{label} on {name}: {found}")
            elif isinstance(found, Exception):
                raise found
            elif request.as_json:
                click.echo(json.dumps(found))
                rows.append([])
            else:
                times = (f"{found[key]:,.1f}" for key in ("train_ms", "inference_ms"))
                start, peak = f"{found['first_step_seconds']:.1f}", f"{found['peak_mb']:,.0f}"
                rows.append([label, name, *times, start, peak])
    for refusal in refusals:
        click.echo(f"Not timed: {refusal}", err=True)
    if not rows:
        raise UserError("Nothing could be timed.")
    if not request.as_json:
        print_table(
            ["run", "backend", "train, ms", "infer, ms", "first step, s", "peak MB"], rows, 2
        )
        say("", "Medians for one batch. The first step includes loading data and compiling.")
