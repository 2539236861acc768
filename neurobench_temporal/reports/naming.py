"""The names that a user gives: those to display, and that of the baseline."""

import re
from collections.abc import Mapping

from ..base.errors import UserError, unknown
from .comparison import Column, Comparison, Group, Row


def with_baseline(comparison: Comparison, name: str) -> Comparison:
    """Make the row of this name, or else the one row of this method, each task's baseline."""
    baselines: set[Group] = set()
    for task, cells in comparison.tasks.items():
        rows = list(dict.fromkeys(cell.row for cell in cells))
        found = [r for r in rows if str(r) == name] or [r for r in rows if r.method == name]
        if len(found) > 1:
            choices = " or ".join(repr(str(row)) for row in found)
            raise UserError(f"On {task.title}, {name!r} could mean {choices}. Name one in full.")
        baselines |= {cell.group for cell in cells if cell.row in found}
    if not baselines:
        raise unknown("row to test against", name, [str(row) for row in comparison.rows])
    return Comparison(comparison.cells, comparison.rows, baselines)


def renamed(comparison: Comparison, names: Mapping[str, str]) -> Comparison:
    """Return the comparison with other names for some rows, methods, plugins or tasks."""
    known: set[str] = set()

    def shown(name: str) -> str:
        known.add(name)
        return names.get(name, name)

    def shown_row(row: Row) -> Row:
        method = "".join(map(shown, re.split(r"( \+ | \[.*\]$)", row.method)))
        known.update([row.method, str(row)])
        if str(row) in names:
            return Row(names[str(row)], "")
        return Row(names.get(row.method, method), row.variant)

    rows = {row: shown_row(row) for row in comparison.rows}
    columns = {column: column._replace(task=shown(column.task)) for column in comparison.cells}
    for name in names.keys() - known:
        raise unknown("row, method or task to rename", name, known)
    _require_distinct(rows)
    _require_distinct(columns)
    cells = {
        columns[column]: {rows[row]: group for row, group in own.items()}
        for column, own in comparison.cells.items()
    }
    return Comparison(cells, list(rows.values()), comparison.baselines)


def _require_distinct(labels: Mapping[Row, Row] | Mapping[Column, Column]) -> None:
    taken: dict[str, str] = {}
    for old, new in labels.items():
        if (first := taken.setdefault(str(new), str(old))) != str(old):
            raise UserError(
                f"{first!r} and {str(old)!r} would both be shown as {str(new)!r}. "
                "Give each a name of its own."
            )
