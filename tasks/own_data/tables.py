"""Tables with a row for each sample, or a row for each step and a column that names samples."""

import warnings
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np

import neurobench_temporal as ntb

from .classes import class_key
from .columns import LABEL_NAMES, Columns, find_columns, natural_order, steps_by_channel
from .layout import TRAIN, split_name
from .samples import Floats, Samples, channel_names, numbers, without_padding
from .table_text import Row, Table, is_number, with_decimal_points
from .table_text import read_table as read_rows


def read_table(path: Path, reading: ntb.Reading) -> ntb.Recordings:
    found = read_samples(path, ",".join(reading.label_column))
    series = [one for own in found.values() for one in own.series]
    places = [place for own in found.values() for place in own.places]
    return ntb.Recordings(
        series,
        [np.array([label]) for own in found.values() for label in own.labels],
        ntb.Schema(channel_names(series, places, reading)),
        places,
        parts=[part for part, own in found.items() for _ in own.labels] if len(found) > 1 else None,
    )


def read_samples(path: Path, label_column: str) -> dict[str, Samples]:
    """Return a table's samples by part. Without a `split` column, all count as `TRAIN`."""
    asked = label_column.strip().casefold()
    is_name = asked not in ("", "first", "last") and not asked.isdecimal()
    table = read_rows(path, (asked,) if is_name else LABEL_NAMES)
    columns = find_columns(table, asked)
    if columns.part is None:
        return {TRAIN: _samples(table, columns)}
    parts: dict[str, list[Row]] = defaultdict(list)
    for row in table.rows:
        word = row.cells[columns.part]
        if not (part := split_name(word)[1]):
            raise ntb.UserError(f"{table.place(row)}: expected train, valid or test, not {word!r}.")
        parts[part].append(row)
    return {part: _samples(table._replace(rows=rows), columns) for part, rows in parts.items()}


def _samples(table: Table, columns: Columns) -> Samples:
    sample = columns.sample
    if sample is not None and len({row.cells[sample] for row in table.rows}) < len(table.rows):
        return _row_per_step(table, columns, sample)
    if columns.time is not None and table.header:
        raise ntb.UserError(
            f"{table.path} has a column {table.header[columns.time]!r}, so each row seems to be "
            "one step. Add a column `sample` that says which sequence a row belongs to, or remove "
            "that column if each row is a whole sequence."
        )
    return _row_per_sample(table, columns)


def _values(table: Table, columns: Sequence[int]) -> Floats:
    cells = with_decimal_points(table, columns)
    try:
        return np.array(cells, np.float64)
    except ValueError:  # Parse row by row, to allow missing values and to name a bad line.
        rows = zip(cells, table.rows, strict=True)
        return np.stack([numbers(own, table.place(row)) for own, row in rows])


def _row_per_sample(table: Table, columns: Columns) -> Samples:
    places = [table.place(row) for row in table.rows]
    channels = steps_by_channel(table, columns.values)
    values = np.stack([_values(table, own) for own in channels.values()], -1)
    series = [without_padding(one, place) for one, place in zip(values, places, strict=True)]
    short = [row for row, one in zip(table.rows, series, strict=True) if len(one) < values.shape[1]]
    last = next(iter(channels.values()))[-1]
    if len(short) == 1 and short[0].cells[last].lower() != "nan":
        raise ntb.UserError(
            f"{table.place(short[0])}: the last value is missing, in this row alone. "
            "Fill it in, or write NaN where this sequence has ended."
        )
    labels = [row.cells[columns.label] for row in table.rows]
    return Samples(series, labels, places, tuple(channels) if len(channels) > 1 else ())


def _row_per_step(table: Table, columns: Columns, sample: int) -> Samples:
    rows, header, label = table.rows, table.header or [], columns.label
    channels = sorted(columns.values, key=lambda n: natural_order(header[n]))
    values, times = _values(table, channels), _times(table, columns.time)
    members = defaultdict(list)
    broken = set(np.flatnonzero(~np.isfinite(values.sum(1) + times)).tolist())
    for n, row in enumerate(rows):
        if n in broken or not row.cells[sample]:
            raise ntb.UserError(f"{table.place(row)}: a value is missing or infinite.")
        members[row.cells[sample]].append(n)
    series, labels, places = [], [], []
    for name, own in members.items():
        own.sort(key=times.__getitem__)
        first = rows[own[0]]
        for before, n in pairwise(own):
            here, there = rows[n].cells[label], first.cells[label]
            if here != there and class_key(here) != class_key(there):
                raise ntb.UserError(
                    f"{table.place(rows[n])}: sample {name!r} has the label {here!r} here and "
                    f"{there!r} on line {first.line}. Each sequence needs a name of its own."
                )
            if times[n] == times[before]:
                raise ntb.UserError(
                    f"{table.place(rows[n])}: sample {name!r} already has this time on line "
                    f"{rows[before].line}. Each sequence needs a name of its own."
                )
        places.append(table.place(first))
        series.append(without_padding(values[own], places[-1]))
        labels.append(first.cells[label])
    return Samples(series, labels, places, tuple(header[n].casefold() for n in channels))


def _times(table: Table, column: int | None) -> Floats:
    """Return each row's time, from numbers or ISO dates in `column`, or else its position."""
    if column is not None:
        cells = [row.cells[column] for row in table.rows]
        if any(map(is_number, cells)):
            return _values(table, [column])[:, 0]
        # NumPy converts a time zone to UTC, and warns that it does.
        with suppress(ValueError), warnings.catch_warnings(action="ignore"):
            dates = np.array(cells, "datetime64[us]")
            return (dates - np.datetime64(0, "us")) / np.timedelta64(1, "us")
    return np.arange(len(table.rows), dtype=np.float64)
