"""`ntb report`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

from ..base.errors import UserError
from .data_command import data_dir_option

if TYPE_CHECKING:
    from ..reports.report import Report


@click.command("report")
@click.argument("sources", nargs=-1, metavar="[FOLDER|FILE.jsonl]...")
@click.option(
    "-o",
    "--output",
    "files",
    multiple=True,
    type=click.Path(dir_okay=False, path_type=Path),
    help="Write a .html, .tex, .md, .csv or .txt file. May be repeated.",
)
@click.option(
    "--format",
    "stdout_format",
    type=click.Choice(["text", "markdown", "csv", "latex", "html"], case_sensitive=False),
    help="What goes to stdout  [default: text, unless files are written]",
)
@click.option(
    "--figures",
    type=click.Path(file_okay=False, path_type=Path),
    help="Save every figure in this folder, as PDF and PNG.",
)
@click.option(
    "--table",
    "tables",
    multiple=True,
    metavar="NAME",
    help="scores, published, tests, tradeoff, intervals, metrics, energy or parameters  "
    "[default: the first three; in HTML, all]",
)
@click.option("--task", "tasks", multiple=True, metavar="NAME", help="Only this task or data set.")
@click.option(
    "--kind",
    metavar="KIND",
    help="Only the default methods and the runs that vary this kind, such as neuron.",
)
@click.option(
    "--baselines",
    is_flag=True,
    help="Add the measured results that come with ntb, for the same data.",
)
@click.option("--against", metavar="ROW", help="Test every row against this one, such as lstm.")
@click.option(
    "--name",
    "names",
    multiple=True,
    nargs=2,
    metavar="OLD NEW",
    help="Show a row, method or task under another name. May be repeated.",
)
@click.option(
    "--plugin",
    "plugins",
    multiple=True,
    metavar="FILE.py",
    help="A file that runs were given, for the spike raster and the surrogates' shapes.",
)
@data_dir_option
def report_command(
    sources: Sequence[str],
    files: Sequence[Path],
    stdout_format: str | None,
    figures: Path | None,
    tables: Sequence[str],
    tasks: Sequence[str],
    kind: str | None,
    baselines: bool,
    against: str | None,
    names: Sequence[tuple[str, str]],
    plugins: Sequence[str],
    data_dir: Path | None,
) -> None:
    """Compare the finished runs under some folders, by default `runs`, in tables and figures."""
    from ..reports.report import format_of, report

    for file in files:
        format_of(file)
    for plugin in plugins:
        if not plugin.endswith(".py"):
            raise UserError(f"Here --plugin takes a .py file, not {plugin!r}. Narrow with --kind.")
    found = report(
        *sources,
        tasks=tasks,
        kind=kind,
        baselines=baselines,
        against=against,
        names=dict(names),
        plugins=plugins,
        data_dir=data_dir,
    )
    with contextlib.redirect_stdout(sys.stderr):  # Keep plugins' prints out of the results.
        for file in files:
            found.save(file, tables)
            click.echo(f"Wrote {file}", err=True)
        if figures:
            click.echo(f"Wrote {len(found.save_figures(figures))} files in {figures}", err=True)
    print_report(found, stdout_format or (None if files or figures else "text"), tables)


def print_report(found: Report, format: str | None, tables: Sequence[str]) -> None:
    """Print the tables on stdout, unless `format` is None, and what was left out on stderr."""
    from rich.console import Console

    from ..reports.tables import printable

    if format == "text" and sys.stdout.isatty():
        found.show(Console(), tables)
    elif format:
        with contextlib.redirect_stdout(sys.stderr):
            text = found.render(format, tables)
        click.echo(text, nl=False)
    for problem in found.problems:
        click.echo(f"Left out: {printable(problem)}", err=True)
