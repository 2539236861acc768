"""Notes on runs whose budget of epochs or parameters is not that of the others."""

import statistics
from collections.abc import Iterator

from .comparison import Comparison, Contender

_EQUAL_WITHIN = {"epochs": 1.0, "parameters": 1.1}
"""The factor by which two budgets may differ, and count as equal."""


def budget_notes(comparison: Comparison, cell: Contender) -> Iterator[str]:
    """Compare a cell with its baseline or, without one, with the median of its column."""
    baseline = comparison.baseline(cell)
    others = [baseline.group] if baseline else comparison.cells[cell.column].values()
    whose = "the baseline" if baseline else "the median row of this task and network"
    for name, factor in _EQUAL_WITHIN.items():
        known = [n for group in others if (n := group.budget.get(name))]
        if known and (own := cell.group.budget.get(name)):
            usual = statistics.median_low(known)
            if max(own, usual) > factor * min(own, usual):
                yield f"Unequal budget: {'more' if own > usual else 'fewer'} {name} than {whose}."
