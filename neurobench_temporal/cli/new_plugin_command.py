"""`ntb new-plugin`."""

import shlex
from pathlib import Path

import click

from ..plugin.hookspecs import HOOK_OF_KIND


@click.command("new-plugin")
@click.argument("folder", metavar="PACKAGE", type=click.Path(path_type=Path))
@click.option(
    "--kind",
    type=click.Choice(list(HOOK_OF_KIND), case_sensitive=False),
    default="neuron",
    show_default=True,
)
def new_plugin_command(folder: Path, kind: str) -> None:
    """Start a package such as ntb-myneuron, with a working component and its tests."""
    from ..scaffold import write_package

    name = write_package(folder, kind)
    place = shlex.quote(str(folder if folder.is_absolute() else f"./{folder}"))
    click.echo(f"Wrote the {kind} {name} in {folder}. Next:\n")
    click.echo(f"    pip install -e {place}\n    ntb check {name}")
