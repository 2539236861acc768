"""`ntb resume`."""

import contextlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from .data_command import data_dir_option
from .training_options import log_to_option, stopping_on_interrupt


@click.command("resume")
@click.argument("run", type=click.Path(exists=True, file_okay=False, path_type=Path))
@click.option(
    "--plugin", "plugins", multiple=True, metavar="FILE.py", help="A file that the run was given."
)
@data_dir_option
@log_to_option
@click.option("--json", "as_json", is_flag=True, help="Print the result as one line of JSON.")
def resume_command(
    run: Path, plugins: Sequence[str], data_dir: Path | None, log_to: Sequence[str], as_json: bool
) -> None:
    """Continue the run in the folder RUN, even if the code has changed since.

    Its result records which code trained which epochs. A finished run is printed again.
    """
    from ..runs.train.runner import resume
    from . import display

    with stopping_on_interrupt(), contextlib.redirect_stdout(sys.stderr):
        result = resume(run, plugins, data_dir, log_to)
    if as_json:
        click.echo(json.dumps(result))
    else:
        display.show_result(run.resolve().name, result)
