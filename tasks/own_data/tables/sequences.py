"""Sorts a table's rows into sequences, and gathers their inputs and targets."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import neurobench_temporal as ntb

from ..samples import Array, Floats, without_padding
from .column import Column
from .evidence import combined
from .labels import Labels
from .plan import Cut, Plan
from .table import Table
from .times import jumps

_LARGEST = float(np.finfo(np.float32).max)
_TILE_COLUMNS, _TILE_VALUES = 16, 1 << 16


class Rows(NamedTuple):
    """The rows of a table, sequence after sequence."""

    order: Array | slice
    inside: Array
    """For each row in that order but the first, whether it continues the sequence before it."""
    cuts: int = 0
    """How many sequences start only because the time jumps."""

    @property
    def starts(self) -> Array:
        return np.flatnonzero(np.r_[True, ~self.inside])

    @property
    def indices(self) -> Array:
        return np.arange(len(self.inside) + 1)[self.order]

    @property
    def firsts(self) -> Array:
        """The first row of each sequence."""
        return self.starts if isinstance(self.order, slice) else self.order[self.starts]

    def split(self, ordered: Array) -> ntb.Joined:
        return ntb.Joined(ordered, np.diff(self.starts, append=len(ordered)))

    def varies(self, column: Column) -> Array:
        """Return for each step whether a column changes there, within a sequence."""
        is_plain = isinstance(self.order, slice)
        changes = column.changes if is_plain else np.diff(column.codes[self.order]) != 0
        varies: Array = changes & self.inside
        return varies


def single_rows(table: Table) -> Rows:
    return Rows(slice(None), np.zeros(len(table) - 1, bool))


def key_codes(table: Table, keys: Sequence[Column]) -> Array:
    """Number the combinations of the key columns' cells, as they were written."""
    for column in keys:
        _require_filled(table, column)
    return combined([column.text.codes for column in keys], len(table))


def _require_filled(table: Table, column: Column) -> None:
    if (empty := column.text.equals("")).any():
        place = table.place(int(empty.argmax()))
        raise ntb.UserError(f"{place}: a value is missing in {column}. Fill it in.")


def name_of(keys: Sequence[Column], rows: Array) -> list[str]:
    return list(map("/".join, zip(*(c.text.at(rows).tolist() for c in keys), strict=True)))


def by_key(key: Array) -> Rows:
    """Gather the rows of each key, in the order of the file."""
    order = slice(None) if (key[1:] >= key[:-1]).all() else np.argsort(key, kind="stable")
    return Rows(order, np.diff(key[order]) == 0)


def arrange(table: Table, keys: Sequence[Column], times: Floats | None, cut: Cut) -> Rows:
    """Return the sequences that `keys` name, in order of time and divided as `cut` says."""
    key = key_codes(table, keys)
    if cut == "restarts":
        inside = key[1:] == key[:-1]
        whole = inside if times is None else inside & (times[1:] >= times[:-1])
        return Rows(slice(None), whole, int(inside.sum() - whole.sum()))
    order, inside, _ = by_key(key)
    if times is None:
        if cut and not isinstance(order, slice) and all(column.is_steady for column in keys):
            inside = inside & (np.diff(order) == 1)
        return Rows(order, inside)
    steps = np.diff(times[order])
    back = np.count_nonzero(inside & (steps < 0))
    if back > (inside.sum() / 3 if cut else 0):
        order = np.lexsort((times, key))
        steps = np.diff(times[order])
    ties = inside & (steps == 0)
    if ties.sum() > (inside.sum() / 10 if cut else 0):
        before, row = Rows(order, inside).indices[ties.argmax() :][:2]
        which = f"sample {name_of(keys, np.array([row]))[0]!r}" if keys else "the recording"
        raise ntb.UserError(
            f"{table.place(row)}: {which} already has this time on line {table.lines[before]}. "
            "Name the columns that tell sequences apart with --set sample_columns=A,B, or keep "
            "the file's order with --set time_column=none."
        )
    breaks = jumps(np.where(inside, steps, 0)) if cut else np.zeros_like(inside)
    return Rows(order, inside & ~breaks, int(breaks.sum()))


def _side_by_side(columns: Sequence[Column], order: Array | slice) -> Floats:
    """Return the values [rows, columns], copied in tiles that stay in the processor's cache."""
    values = np.empty((len(columns[0].numbers), len(columns)))
    height = _TILE_VALUES // min(_TILE_COLUMNS, len(columns))
    for first in range(0, len(columns), _TILE_COLUMNS):
        group = slice(first, first + _TILE_COLUMNS)
        for start in range(0, len(values), height):
            rows = slice(start, start + height)
            chosen = rows if isinstance(order, slice) else order[rows]
            values[rows, group] = np.array([column.numbers[chosen] for column in columns[group]]).T
    return values


def _are_in_range(values: Floats) -> bool:
    return bool(-_LARGEST <= values.min() <= values.max() <= _LARGEST)


def step_inputs(table: Table, columns: Sequence[Column], rows: Rows) -> ntb.Joined:
    """Return each sequence's [steps, channels], from a row for each step."""
    table.require_numbers(columns)
    values = _side_by_side(columns, rows.order)
    for column in () if _are_in_range(values) else columns:
        if not _are_in_range(column.values):
            row = int((np.abs(column.values) <= _LARGEST).argmin())
            state = "missing" if np.isnan(column.values[row]) else "infinite or too large"
            raise ntb.UserError(
                f"{table.place(row)}: a value is {state} in {column}. Fill it in, or leave the "
                "column out with --set input_columns=..."
            )
    return rows.split(values)


def row_inputs(table: Table, channels: Sequence[Sequence[Column]]) -> ntb.Joined:
    """Return each sequence's [steps, channels], from a row for each sample."""
    table.require_numbers([column for own in channels for column in own])
    in_order = [column for step in zip(*channels, strict=True) for column in step]
    values = _side_by_side(in_order, slice(None)).reshape(len(table), -1, len(channels))
    steps = values.shape[1]
    if _are_in_range(values):
        return ntb.Joined(values.reshape(-1, len(channels)), np.full(len(table), steps))
    filled = np.asarray(~np.isnan(values).all(2))
    lengths = steps - filled[:, ::-1].argmax(1)
    sound = ((values <= _LARGEST) & (values >= -_LARGEST)).all(2).sum(1) == lengths
    for row in np.flatnonzero(~sound)[:1]:
        without_padding(values[row], table.place(row))  # Raises, and names the value.
    short = np.flatnonzero(lengths < steps)
    if len(short) == 1 < len(table) and str(channels[0][-1].text.at(short[0])).lower() != "nan":
        raise ntb.UserError(
            f"{table.place(short[0])}: the last value is missing, in this row alone. "
            "Fill it in, or write NaN where this sequence has ended."
        )
    return ntb.Joined(values[filled], lengths)


def label_changes(labels: Labels, rows: Rows) -> tuple[Array, Array]:
    """Return the rows whose label differs from the sequence's last one, and the rows of those."""
    present = labels.present[rows.order]
    if present.all():
        found = np.flatnonzero(rows.inside & (np.diff(labels.codes[rows.order]) != 0))
        return rows.indices[found + 1], rows.indices[found]
    sequence = np.cumsum(np.r_[0, ~rows.inside])[present]
    labelled = rows.indices[present]
    found = np.flatnonzero((np.diff(labels.codes[labelled]) != 0) & (np.diff(sequence) == 0))
    return labelled[found + 1], labelled[found]


def is_per_step(labels: Labels, rows: Rows, windowed: bool) -> bool:
    """Return whether labels belong to steps: they change, or most sequences have bare stretches."""
    if len(label_changes(labels, rows)[0]):
        return True
    if labels.present.all():
        return False
    counts = np.add.reduceat(labels.present[rows.order], rows.starts, dtype=np.int64)
    lengths = np.diff(rows.starts, append=len(labels.present))
    if counts.max() <= 1:  # Written once for each sample.
        return False
    return windowed or bool(np.mean(counts < lengths) > 0.5)


def targets(table: Table, labels: Labels, rows: Rows, plan: Plan, is_new: bool) -> ntb.Joined:
    """Return each sequence's targets. A new file may lack some."""
    if plan.per_step:
        values = labels.at(rows.order)
        if plan.listed:
            values = np.where(labels.present[rows.order, None], values, np.nan)
        return rows.split(values)
    here, there = label_changes(labels, rows)
    if len(here):
        raise ntb.UserError(
            f"{table.place(here[0])}: the label differs from that on line {table.lines[there[0]]}, "
            "and each sequence of the training data has one. Give each sequence a name of its own."
        )
    indices = rows.indices
    labelled = np.maximum.reduceat(np.where(labels.present[indices], indices, -1), rows.starts)
    chosen = np.where(labelled < 0, rows.firsts, labelled)
    values = labels.at(chosen)
    missing = np.isnan(values).any(1) if labels.words is None else labelled < 0
    if missing.any() and not is_new:
        place = table.place(chosen[missing.argmax()])
        raise ntb.UserError(f"{place}: the label is missing. Add it, or remove the sample.")
    return ntb.Joined(values.ravel(), np.full(len(values), values.shape[1]))


def sequence_words(table: Table, column: Column, rows: Rows) -> list[str]:
    """Return the cell that all rows of each sequence share in a column."""
    _require_filled(table, column)
    words: list[str] = column.text.at(rows.firsts).tolist()
    return words
