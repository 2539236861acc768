"""`ntb export`."""

from collections.abc import Sequence
from pathlib import Path

import click

from .data_command import data_dir_option


@click.command("export")
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--nir",
    "file",
    required=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="The file to write, in the Neuromorphic Intermediate Representation.",
)
@click.option("--dt", default=1e-4, show_default=True, help="The length of a step, in seconds.")
@click.option(
    "--plugin", "plugins", multiple=True, metavar="FILE.py", help="A file that the run was given."
)
@data_dir_option
def export_command(
    run: Path, file: Path, dt: float, plugins: Sequence[str], data_dir: Path | None
) -> None:
    """Export the trained network in the folder RUN, for other simulators and for chips."""
    from ..trained.nir_export import export_nir

    export_nir(run, file, plugins, dt=dt, data_dir=data_dir)
    click.echo(f"Wrote {file}, for forward Euler in steps of {dt:g} s.", err=True)
