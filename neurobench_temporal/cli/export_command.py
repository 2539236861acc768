"""`ntb export`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from .data_command import data_dir_option

_FILE = click.Path(dir_okay=False, path_type=Path)
_FORMAT_OF = {"forget": "onnx", "whole_hops": "onnx", "dt": "nir", "form": "nir"}


@click.command("export")
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option("--onnx", type=_FILE, help="Write one time step of the model, for ONNX Runtime.")
@click.option(
    "--forget",
    type=click.IntRange(min=1),
    metavar="STEPS",
    help="ONNX: pool about this many of the latest steps, for a stream without end.",
)
@click.option(
    "--whole-hops",
    is_flag=True,
    help="ONNX: take a hop of samples in each call, for an encoder such as log-mel.",
)
@click.option(
    "--nir", type=_FILE, help="Write the network in the Neuromorphic Intermediate Representation."
)
@click.option("--dt", default=1e-4, show_default=True, help="NIR: a step's length, in seconds.")
@click.option(
    "--form",
    type=click.Choice(["folded", "trained"]),
    default="folded",
    show_default=True,
    help="NIR: with a LIF's resistance folded into the weights, or with the weights as trained.",
)
@click.option(
    "--plugin", "plugins", multiple=True, metavar="FILE.py", help="A file that the run was given."
)
@data_dir_option
@click.pass_context
def export_command(
    context: click.Context,
    run: Path,
    onnx: Path | None,
    nir: Path | None,
    plugins: Sequence[str],
    data_dir: Path | None,
    **options: Any,
) -> None:
    """Export the trained model in the folder RUN, for ONNX Runtime or for simulators and chips."""
    if (onnx is None) == (nir is None):
        raise click.UsageError("Give either --onnx FILE or --nir FILE.")
    for name, owner in _FORMAT_OF.items():
        if context.params[owner] is None:
            if context.get_parameter_source(name) is not ParameterSource.DEFAULT:
                raise click.UsageError(f"--{name.replace('_', '-')} goes with --{owner}.")
            del options[name]
    if onnx is not None:
        from ..trained.onnx.export import export_onnx

        export_onnx(run, onnx, plugins, data_dir=data_dir, **options)
        click.echo(f"Wrote {onnx}. In ONNX Runtime it steps as the model does.", err=True)
    elif nir is not None:
        from ..trained.nir_export import export_nir

        export_nir(run, nir, plugins, data_dir=data_dir, **options)
        click.echo(f"Wrote {nir}, for forward Euler in steps of {options['dt']:g} s.", err=True)
