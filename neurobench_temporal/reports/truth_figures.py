"""Figures of test predictions against the truth, from the counts that results store."""

from collections.abc import Iterator
from functools import partial

import numpy as np
from matplotlib.figure import Figure

from .comparison import Comparison
from .figures import Plot, new_axes
from .records import Confusion, TruthGrid
from .tables import printable

_MOST_NUMBERED, _NAME_WIDTH = 20, 24
_SMALLEST_DOT, _LARGEST_DOT = 6, 70


def truth_plots(comparison: Comparison) -> Iterator[Plot]:
    """Yield the figures of each column's best row on validation, for its first run."""
    best = [
        (row, column, group.first)
        for column in comparison.cells
        for row, group in comparison.best(column, 1).items()
    ]
    for row, column, run in best:
        if run.confusion:
            title = f"{row}, {run.run_name}, on {column}"
            yield Plot("Confusion matrix", title, partial(_draw_confusion, run.confusion))
    for row, column, record in best:
        for grid in (run := record.runs[0]).against_truth:
            title = f"{grid.name}: {row}, {run.run_name}, on {column}"
            yield Plot("Prediction against truth", title, partial(_draw_against_truth, grid))


def _draw_confusion(confusion: Confusion, figure: Figure) -> None:
    counts = np.array(confusion.counts)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    height, width = (min(11, 2.6 + 0.25 * size) for size in counts.shape)
    figure.set_size_inches(width + 1, height)
    of_classes = confusion.rows == confusion.columns
    axes = new_axes(figure, *(("predicted class", "true class") if of_classes else ("", "label")))
    axes.grid(False)
    image = axes.imshow(shares, "Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    figure.colorbar(image, label="share of the row, on the test split")
    size = min(9, 500 / len(counts))
    rows, columns = (
        [printable(name)[:_NAME_WIDTH] for name in names]
        for names in (confusion.rows, confusion.columns)
    )
    axes.set_yticks(range(len(rows)), rows, size=size)
    axes.set_xticks(range(len(columns)), columns, size=size, rotation=90)
    if len(columns) <= _MOST_NUMBERED:
        for (row, column), count in np.ndenumerate(counts):
            colour = "white" if shares[row, column] > 0.55 else "black"
            axes.text(column, row, f"{count}", color=colour, size=7, ha="center", va="center")


def _draw_against_truth(grid: TruthGrid, figure: Figure) -> None:
    figure.set_size_inches(5.4, 4.4)
    axes = new_axes(figure, f"true {grid.name}", f"predicted {grid.name}")
    counts, (low, high) = np.array(grid.counts), grid.range
    centres = low + (np.arange(len(counts)) + 0.5) * (high - low) / len(counts)
    truth, said = counts.nonzero()
    found = counts[truth, said]
    areas = np.maximum(_SMALLEST_DOT, _LARGEST_DOT * found / counts.max())
    axes.plot(grid.range, grid.range, color="grey", linestyle="--", linewidth=1)
    dots = axes.scatter(centres[truth], centres[said], areas, found, vmin=0, zorder=3)
    axes.set(xlim=grid.range, ylim=grid.range, aspect="equal")
    figure.colorbar(dots, label="test values in a bin")
