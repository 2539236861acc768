"""`ntb run`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from .training_options import Request, training_options

if TYPE_CHECKING:
    from ..runs.settings import Settings


@click.command("run")
@training_options()
@click.option(
    "--show-kernels", is_flag=True, help="Print the generated source instead of training."
)
def run_command(request: Request, show_kernels: bool) -> None:
    """Train, evaluate and estimate energy: one run, or a grid.

    A finished run is printed again, and an interrupted one resumes.
    """
    from ..runs.campaign import raise_failures
    from . import display

    cells = request.expand().cells
    if request.preview(cells):
        return
    if show_kernels:
        for settings in cells:
            _show_kernels(settings, request.data_dir)
    elif request.as_json:
        raise_failures(cells, request.run(cells, lambda _, result: click.echo(json.dumps(result))))
    else:
        raise_failures(cells, request.run(cells, display.show_result))


def _show_kernels(settings: Settings, data_dir: Path | None) -> None:
    from ..dispatch import choose_backend
    from ..runs.runner import prepare

    network = prepare(settings, data_dir).network
    for name, layer in network.spiking_layers().items():
        backend = choose_backend(layer, network.decoder.weight)
        click.echo(f"# {name} on {backend.name}\n{backend.source(layer) or '# No generated code.'}")
