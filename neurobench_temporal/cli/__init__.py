"""The `ntb` command. Each subcommand imports PyTorch only when it runs."""

import os
import sys
from typing import Any

import click

from ..base.errors import RunError, UserError
from .bench_command import bench_command
from .check_command import check_command
from .compare_command import compare_command
from .data_command import data_command
from .export_command import export_command
from .list_command import list_command
from .new_plugin_command import new_plugin_command
from .predict_command import predict_command
from .probe_command import probe_command
from .report_command import report_command
from .reproduce_command import reproduce_command
from .resume_command import resume_command
from .run_command import run_command
from .startup import postpone_full_collection
from .tune_command import tune_command


class _Commands(click.Group):
    def main(self, *args: Any, **kwargs: Any) -> Any:
        # Redirected output has the locale's encoding, which on Windows lacks arrows and Greek.
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
        return super().main(*args, **kwargs)

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except (UserError, RunError) as error:
            click.echo(f"Error: {error}", err=True)
            context.exit(2 if isinstance(error, UserError) else 1)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="neurobench-temporal")
def main() -> None:
    """Find out whether a spiking neural network really processes time."""
    # PyTorch then asks Linux for huge pages, which halves the time of a step on large tensors.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    postpone_full_collection()


main.add_command(run_command)
main.add_command(resume_command)
main.add_command(predict_command)
main.add_command(probe_command)
main.add_command(compare_command)
main.add_command(tune_command)
main.add_command(reproduce_command)
main.add_command(list_command)
main.add_command(data_command)
main.add_command(report_command)
main.add_command(export_command)
main.add_command(check_command)
main.add_command(new_plugin_command)
main.add_command(bench_command)
