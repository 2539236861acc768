"""`ntb run`."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from .training_options import Request, training_options

if TYPE_CHECKING:
    from ..runs.config.settings import Settings
    from ..runs.store.results import Result


@click.command("run")
@training_options()
@click.option(
    "--show-kernels", is_flag=True, help="Print the generated source instead of training."
)
def run_command(request: Request, show_kernels: bool) -> None:
    """Train, evaluate and estimate energy: one run, or a grid.

    A finished run is printed again, and an interrupted one resumes.
    """
    from ..runs.studies.campaign import raise_failures
    from . import display

    def show(label: str, result: Result) -> None:
        if request.as_json:
            click.echo(json.dumps(result), request.stdout)
        else:
            with contextlib.redirect_stdout(request.stdout):
                (display.show_folds if "folds" in result else display.show_result)(label, result)

    cells = request.expand(by_data=True).cells
    if request.preview(cells):
        return
    if show_kernels:
        for settings in cells:
            _show_kernels(settings, request.data_dir)
    else:
        raise_failures(cells, request.run(cells, show))


def _show_kernels(settings: Settings, data_dir: Path | None) -> None:
    from ..runs.train.runner import prepare

    for name, (layer, backend, _) in prepare(settings, data_dir).plan().layers.items():
        click.echo(f"# {name} on {backend.name}\n{backend.source(layer) or '# No generated code.'}")
