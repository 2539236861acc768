"""The style of all figures, and those drawn from results and training histories alone."""

import csv
import io
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ..runs.store.results import HISTORY_FILE
from .comparison import Column, Comparison, Contender, Group, Row
from .tables import ENERGY, printable, wrapped
from .tradeoff import pareto_front

MOST_SERIES = 14
_LABEL_WIDTH, _TITLE_WIDTH = 36, 64
_STYLE = {
    "text.parse_math": False,  # Dollar signs in a name must not start a formula.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "legend.frameon": False,
    "legend.fontsize": 8,
    "legend.handlelength": 3,
    "savefig.dpi": 200,
    "svg.fonttype": "none",
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
}


@dataclass(frozen=True)
class Plot:
    """A figure that is drawn only when it is rendered."""

    section: str
    title: str
    draw: Callable[[Figure], None]

    def render(self, *formats: str) -> list[bytes]:
        with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing from")
            figure = Figure(figsize=(6.4, 3.6))
            self.draw(figure)
            figure.axes[0].set_title("\n".join(wrapped(self.title, _TITLE_WIDTH)), loc="left")
            files = [io.BytesIO() for _ in formats]
            for file, name in zip(files, formats, strict=True):
                figure.savefig(file, format=name, bbox_inches="tight")
        return [file.getvalue() for file in files]


def new_axes(figure: Figure, x: str, y: str) -> Axes:
    axes = figure.add_subplot(xlabel=printable(x), ylabel=printable(y))
    axes.grid(alpha=0.25)
    return axes


def add_legend(axes: Axes, series: Sequence[tuple[object, Any]], total: int = 0) -> None:
    """Label the (name, artist) pairs of `series`, which are the best of `total` candidates."""
    title = f"best {MOST_SERIES} of {total} on validation" if total > MOST_SERIES else None
    handles = [handle for _, handle in series]
    legend = axes.legend(
        handles, ["?"] * len(series), title=title, loc="upper left", bbox_to_anchor=(1.01, 1)
    )
    # Set afterwards, since a legend drops the labels that start with an underscore.
    for text, (label, _) in zip(legend.get_texts(), series, strict=True):
        text.set_text("\n".join(wrapped(str(label), _LABEL_WIDTH)))


def result_plots(comparison: Comparison, problems: list[str]) -> Iterator[Plot]:
    for column, cells in comparison.cells.items():
        if any(record.folder for group in cells.values() for record in group.records):
            draw = partial(_learning_curves, comparison, column, problems)
            yield Plot("Learning curves", str(column), draw)
    for task, contenders in comparison.tasks.items():
        if any(contender.group.first.energy.nj_per_step for contender in contenders):
            first = contenders[0].column
            title = task.title if _has_both_networks(contenders) else str(first)
            yield Plot(
                "Score against energy", title, partial(_score_against_energy, comparison, task)
            )
    families = defaultdict(list)
    for column in comparison.cells:
        if column.steps:
            families[column._replace(steps=None, recurrent=False)].append(column)
    for family, columns in families.items():
        if len({column.steps for column in columns}) > 1:
            draw = partial(_score_against_length, comparison, columns)
            yield Plot("Score against sequence length", family.title, draw)


def _row_style(comparison: Comparison, row: Row) -> dict[str, Any]:
    """Return a row's colour and marker, which are the same in all figures."""
    markers, colour = divmod(comparison.rows.index(row), 10)
    look = {"color": f"C{colour}", "marker": "os^DvPX<>*h"[markers % 11], "markersize": 5}
    own = {"markersize": 8, "markeredgecolor": "black", "zorder": 3}
    return look | own if row in comparison.highlighted else look


def _score_label(split: str, comparison: Comparison, column: Column) -> str:
    return ", ".join(filter(None, [f"{split} {column.metric}", comparison.unit(column)]))


def _learning_curves(
    comparison: Comparison, column: Column, problems: list[str], figure: Figure
) -> None:
    axes, series = new_axes(figure, "epoch", _score_label("validation", comparison, column)), []
    for row, group in comparison.best(column, MOST_SERIES).items():
        if not (curves := list(_validation_curves(group, problems))):
            continue
        values = np.array(list(zip(*curves, strict=False)))
        epochs, look = np.arange(1, len(values) + 1), _row_style(comparison, row)
        (line,) = axes.plot(epochs, values.mean(1), markevery=max(1, len(values) // 8), **look)
        axes.fill_between(
            epochs, values.min(1), values.max(1), color=look["color"], alpha=0.15, lw=0
        )
        series.append((row, line))
    axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True, min_n_ticks=1))
    add_legend(axes, series, len(comparison.cells[column]))


def _validation_curves(group: Group, problems: list[str]) -> Iterator[list[float]]:
    runs = [run for record in group.records for run in record.runs]
    for path in (run.folder / HISTORY_FILE for run in runs if run.folder):
        try:
            with path.open(encoding="utf-8", newline="") as file:
                curve = [float(row["valid"]) for row in csv.DictReader(file)]
        except (OSError, ValueError, KeyError, TypeError, csv.Error):
            curve = []
        if curve:
            yield curve
        elif (problem := f"{path} is missing or damaged, so it gives no curve.") not in problems:
            problems.append(problem)


def _has_both_networks(cells: Iterable[Contender]) -> bool:
    return len({cell.column for cell in cells}) > 1


def _score_against_energy(comparison: Comparison, task: Column, figure: Figure) -> None:
    axes = new_axes(figure, "nJ per step", _score_label("test", comparison, task))
    series: list[tuple[object, Any]] = []
    front, sign = pareto_front(comparison, task), comparison.sign(task)
    points = {
        cell: (cost, score)
        for cell in comparison.tasks[task]
        if (cost := cell.group.summary(ENERGY)) and (score := cell.group.summary("test"))
    }
    others = sorted((cell for cell in points if cell not in front), key=comparison.precedence)
    named = [*front, *others[: max(0, MOST_SERIES - len(front))]]
    has_steps = len(set(front.values())) > 1
    has_both = _has_both_networks(comparison.tasks[task])
    for cell in named:
        (cost, score), look = points[cell], _row_style(comparison, cell.row)
        look |= {"markerfacecolor": "white"} if has_both and cell.column.recurrent else {}
        bars = axes.errorbar(cost.mean, score.mean, score.deviation, cost.deviation, **look)
        name = str(cell if has_both else cell.row)
        name += ", energy counted in part" if cell.group.first.energy.uncounted else ""
        if cell in front and has_steps:
            place, at = front[cell].number, (cost.mean, score.mean)
            name = f"{place}: {name}"
            axes.annotate(
                str(place), at, (-5, 5 if sign < 0 else -11), textcoords="offset points", ha="right"
            )
        series.append((name, bars.lines[0]))

    def means(cells: Iterable[Contender]) -> Iterator[tuple[float, ...]]:
        return zip(*((points[cell][0].mean, points[cell][1].mean) for cell in cells), strict=True)

    if rest := others[len(named) - len(front) :]:
        (dots,) = axes.plot(*means(rest), ".", color="darkgrey", zorder=1)
        series.append((f"{len(rest)} more", dots))
    if has_steps:
        (line,) = axes.step(*means(front), where="post", color="black", linewidth=1, zorder=1)
        series.append(("Pareto front", line))
    low, high = axes.dataLim.intervalx
    for (name, level), style in zip(comparison.references(task).items(), ":-", strict=False):
        series.append((name, axes.axhline(level, color="grey", linestyle=style, linewidth=1)))
    if low > 0 and high > 20 * low:
        axes.set_xscale("log")
        axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
        axes.xaxis.set_minor_formatter(ticker.NullFormatter())
    add_legend(axes, series)


def _score_against_length(
    comparison: Comparison, columns: Sequence[Column], figure: Figure
) -> None:
    axes, series = (
        new_axes(figure, "sequence length T", _score_label("test", comparison, columns[0])),
        [],
    )
    lines = defaultdict(list)
    for column in columns:
        for row, group in comparison.cells[column].items():
            lines[row, column.recurrent].append((column.steps, group))
    sign = comparison.sign(columns[0])

    def best_lines_first(line: tuple[Row, bool]) -> tuple[bool, bool, float]:
        valid = [group.mean("valid") for _, group in lines[line]]
        return line[0] not in comparison.highlighted, len(valid) == 1, sign * float(np.mean(valid))

    for row, recurrent in sorted(lines, key=best_lines_first)[:MOST_SERIES]:
        points = [(steps, group.summary("test")) for steps, group in lines[row, recurrent]]
        x, y, spread = zip(*((t, s.mean, s.deviation or 0) for t, s in points if s), strict=True)
        style = "--" if recurrent else "-"
        bars = axes.errorbar(x, y, spread, linestyle=style, **_row_style(comparison, row))
        series.append((f"{row}, recurrent" if recurrent else row, bars.lines[0]))
    if chance := {
        column.steps: level
        for column in columns
        if (level := comparison.references(column).get("chance")) is not None
    }:
        (line,) = axes.plot(*zip(*chance.items(), strict=True), color="grey", linestyle=":")
        series.append(("chance", line))
    axes.xaxis.set_major_locator(ticker.MaxNLocator("auto", integer=True))
    add_legend(axes, series, len(lines))
