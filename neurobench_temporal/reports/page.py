"""Writes a report as one self-contained HTML page."""

import base64
import itertools
from collections.abc import Sequence

import jinja2

from ..plugin.options import as_typed
from .comparison import Comparison, settings_of
from .figures import Plot
from .tables import Table, printable

MOST_FIGURES = 8
"""The most figures of one kind on the page. Drawing takes most of a report's time."""


def as_page(
    comparison: Comparison, tables: Sequence[Table], plots: Sequence[Plot], problems: list[str]
) -> str:
    sections = []
    for section, group in itertools.groupby(plots, lambda plot: plot.section):
        own = list(group)
        images = [
            (plot.title, base64.b64encode(plot.render("svg")[0]).decode())
            for plot in own[:MOST_FIGURES]
        ]
        sections.append((section, images, len(own)))
    settings = [
        (
            str(row),
            str(column),
            as_typed([record.config.seed for record in group.records]),
            " ".join(f"{key}={as_typed(value)}" for key, value in settings_of(group.first).items()),
        )
        for column, cells in comparison.cells.items()
        for row, group in cells.items()
    ]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__name__.rpartition(".")[0], "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"printable": printable, "mark": lambda note, marks: marks[note]}
    groups = [group for cells in comparison.cells.values() for group in cells.values()]
    runs = sum(len(record.runs) for group in groups for record in group.records)
    return environment.get_template("page.html.jinja").render(
        runs=runs, tables=tables, sections=sections, settings=settings, problems=problems
    )
