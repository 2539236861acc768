"""Finds the columns that the user's options name."""

from collections.abc import Sequence
from dataclasses import dataclass

import neurobench_temporal as ntb

from .column import Column
from .names import folded, hint
from .table import Table

NONE, ROW = "none", "row"


@dataclass(frozen=True)
class Asked:
    labels: list[Column]
    inputs: list[Column]
    samples: list[Column]
    time: list[Column]
    group: list[Column]
    each_row: bool
    """Whether each row is said to be a sample."""
    no_time: bool
    no_group: bool

    def named(self) -> set[Column]:
        return {*self.labels, *self.inputs, *self.samples, *self.time, *self.group}


def option_names(reading: ntb.Reading) -> set[str]:
    """Return the names in the options, which mark a row as the header."""
    names = (*reading.label_column, *reading.input_columns, *reading.sample_columns)
    names = (*names, reading.time_column, reading.group_column)
    return {own for name in names if (own := folded(name)).isidentifier()} - {NONE, ROW}


def read_options(table: Table, reading: ntb.Reading) -> Asked:
    each_row = [folded(name) for name in reading.sample_columns] == [ROW]
    no_time, no_group = (folded(own) == NONE for own in (reading.time_column, reading.group_column))
    asked = Asked(
        _columns(table, "label_column", reading.label_column),
        _columns(table, "input_columns", reading.input_columns),
        _columns(table, "sample_columns", () if each_row else reading.sample_columns),
        _columns(table, "time_column", () if no_time else [reading.time_column])[:1],
        _columns(table, "group_column", () if no_group else [reading.group_column])[:1],
        each_row,
        no_time,
        no_group,
    )
    both = [column for column in asked.labels if column in asked.inputs]
    if both and reading.objective != "forecast":
        raise ntb.UserError(
            f"{table.path}: {both[0]} is both the label and an input, which leaves nothing to "
            "learn. Take it out of input_columns, or predict its future with objective=forecast."
        )
    return asked


def is_row_number(table: Table, column: Column) -> bool:
    """Return whether a column is the index that pandas and R write first."""
    is_unnamed = table.has_header and column.number == 1 and hint(column.title) == "row"
    return is_unnamed and column.is_discrete and 2 * column.distinct > len(table)


def span(columns: Sequence[Column]) -> str:
    """Write columns as an option's value, with `a..b` for four neighbours or more."""
    runs: list[list[Column]] = []
    for column in sorted(columns, key=lambda column: column.number):
        if runs and runs[-1][-1].number + 1 == column.number:
            runs[-1].append(column)
        else:
            runs.append([column])
    return ",".join(
        f"{run[0].flag}..{run[-1].flag}" if len(run) > 3 else ",".join(c.flag for c in run)
        for run in runs
    )


def _columns(table: Table, option: str, names: Sequence[str]) -> list[Column]:
    found = []
    for name in filter(None, map(str.strip, names)):
        ends = [_column(table, end.strip()) for end in name.split("..", 1)]
        if column := _column(table, name):
            found.append(column)
        elif (first := ends[0]) and (last := ends[-1]) and first.number <= last.number:
            found += table.columns[first.number - 1 : last.number]
        else:
            raise ntb.UserError(
                f"{table.path} has no column {name!r}. {option} takes a name in the header, a "
                f"number from 1, first, last, or a range such as 2..9. {table.listing()}"
            )
    return list(dict.fromkeys(found))


def _column(table: Table, name: str) -> Column | None:
    columns = table.columns
    if name.isdecimal() and len(name) < 10 and 1 <= int(name) <= len(columns):
        return columns[int(name) - 1]
    first = columns[1:] if is_row_number(table, columns[0]) else columns
    ends = {"first": (first or columns)[0], "last": columns[-1]}
    return table.named(name) or ends.get(name.lower())
