"""`ntb run`."""

from __future__ import annotations

import contextlib
import json
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from ..errors import RunError, UserError
from .data_command import data_dir_option

if TYPE_CHECKING:
    from ..runs.settings import Settings

_INTERRUPTED = 130


@click.command("run")
@click.option(
    "--plugin",
    "plugins",
    multiple=True,
    metavar="NAME|FILE.py",
    help="A method. Different kinds combine; several of one kind cross.",
)
@click.option("--task", "tasks", multiple=True, metavar="NAME", help="A task. Several cross.")
@click.option("--recurrent/--feedforward", default=None, help="The network  [default: feedforward]")
@click.option("--epochs", type=int, help="Passes over the training split  [default: the recipe's]")
@click.option("--seed", type=int, help="The first seed  [default: 0]")
@click.option("--seeds", type=click.IntRange(min=1), default=1, help="Run this many seeds.")
@click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="A training key or an option; `ntb list NAME` shows them.",
)
@click.option(
    "--config",
    type=click.Path(path_type=Path),
    metavar="FILE.toml",
    help="Settings, such as a run's config.toml. Flags win.",
)
@click.option(
    "--recipe",
    metavar="NAME",
    help="paper: each method's published settings. common: the task's training keys "
    "for all.  [default: paper]",
)
@click.option(
    "--match-params",
    is_flag=True,
    help="Scale the widths to the parameter count of the LIF baseline.",
)
@click.option("--backend", metavar="NAME", help="What runs the spiking layers  [default: auto]")
@click.option("--device", metavar="NAME", help="A PyTorch device  [default: cpu]")
@data_dir_option
@click.option(
    "--out",
    type=click.Path(file_okay=False, path_type=Path),
    default="runs",
    show_default=True,
    help="Where run folders go.",
)
@click.option("--dry-run", is_flag=True, help="Show each setting and where it came from.")
@click.option(
    "--show-kernels", is_flag=True, help="Print the generated source instead of training."
)
@click.option("--json", "as_json", is_flag=True, help="Print each result as one line of JSON.")
def run_command(
    plugins: Sequence[str],
    tasks: Sequence[str],
    seeds: int,
    assignments: Sequence[str],
    config: Path | None,
    data_dir: Path | None,
    out: Path,
    match_params: bool,
    dry_run: bool,
    show_kernels: bool,
    as_json: bool,
    **flags: Any,
) -> None:
    """Train, evaluate and estimate energy.

    A finished run is printed again, and an interrupted one resumes.
    """
    values = _values(assignments, flags)
    from ..runs.grid import expand
    from . import display

    with contextlib.redirect_stdout(sys.stderr):  # What a plugin prints is no result.
        grid = expand(
            tasks, plugins, values, config, seeds, match_params=match_params, data_dir=data_dir
        )
    for reason in dict.fromkeys(grid.skipped):
        click.echo(f"Skipped: {reason}", err=True)
    failures = 0
    for settings in grid.cells:
        if dry_run and as_json:
            click.echo(json.dumps({"config": settings.config(), "origins": settings.origins}))
        elif dry_run:
            display.show_settings(settings)
        elif show_kernels:
            _show_kernels(settings, data_dir)
        else:
            failures += not _run_cell(settings, out, data_dir, as_json, alone=len(grid.cells) == 1)
    if failures:
        raise RunError(f"{failures} of {len(grid.cells)} runs failed.")


def _values(assignments: Sequence[str], flags: Mapping[str, Any]) -> dict[str, Any]:
    values = {key: value for key, value in flags.items() if value is not None}
    for assignment in assignments:
        key, equals, value = (part.strip() for part in assignment.partition("="))
        if not (key and equals):
            raise UserError(f"--set takes KEY=VALUE, as in lr=0.001, not {assignment!r}.")
        if key in values:
            raise UserError(f"{key} is set twice, to {values[key]} and to {value}.")
        values[key] = value
    return values


def _run_cell(
    settings: Settings, out: Path, data_dir: Path | None, as_json: bool, *, alone: bool
) -> bool:
    from ..runs.progress import Progress
    from ..runs.runner import execute
    from . import display

    try:
        with contextlib.redirect_stdout(sys.stderr):
            result = execute(settings, out, data_dir, Progress())
    except KeyboardInterrupt:
        click.echo("Interrupted. The same command resumes after the last whole epoch.", err=True)
        sys.exit(_INTERRUPTED)
    except Exception as error:
        if alone:
            raise
        expected = isinstance(error, UserError | RunError)
        click.echo(
            f"Failed: {settings.label()}: {error if expected else traceback.format_exc()}", err=True
        )
        return False
    if as_json:
        click.echo(json.dumps(result))
    else:
        display.show_result(settings.label(), result)
    return True


def _show_kernels(settings: Settings, data_dir: Path | None) -> None:
    from ..dispatch import choose_backend
    from ..runs.runner import prepare

    network = prepare(settings, data_dir).network
    for name, layer in network.spiking_layers().items():
        backend = choose_backend(layer, network.decoder.weight)
        click.echo(f"# {name} on {backend.name}\n{backend.source(layer) or '# No generated code.'}")
