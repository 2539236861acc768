"""Tables with a row for each sample, or a row for each step and a column that names samples."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np

import neurobench_temporal as ntb

from .classes import class_key
from .samples import Floats, Samples, numbers, without_padding
from .table_text import Table, is_number, read_table, with_decimal_points

_LABEL_NAMES = ("label", "labels", "class", "target", "category", "class_label", "classlabel")
_SAMPLE = re.compile(r"(sample|sequence|seq|series|case|instance|trial|recording)(_?id)?|id")
_TIME = re.compile(r"(t|time|step|time_?step|time_?stamp|time_?point|frame|date)(_?\(?[mµu]?s\)?)?")
_STEP_OF_CHANNEL = re.compile(r"(.*[^\W\d_].*?)[\s_-]*(?<![\d.,])\d+")
_ROW_NUMBER = re.compile(r"|#|index|unnamed:_0")


def read_samples(path: Path, label_column: str) -> Samples:
    asked = label_column.strip().casefold()
    is_name = asked not in ("", "first", "last") and not asked.isdecimal()
    table = read_table(path, (asked,) if is_name else _LABEL_NAMES)
    names = [re.sub(r"[\s-]+", "_", name.casefold()) for name in table.header or ()]
    columns = list(range(len(table.rows[0].cells)))
    if names and _ROW_NUMBER.fullmatch(names[0]) and _is_unique(table, 0):
        columns.remove(0)
    sample, time = (
        next((n for n, name in enumerate(names) if kind.fullmatch(name) and name != asked), None)
        for kind in (_SAMPLE, _TIME)
    )
    columns = [n for n in columns if n not in (sample, time)]
    if len(columns) < 2:
        raise ntb.UserError(f"{table.place(table.rows[0])}: expected a label and numbers.")
    label = _named_label(table, columns, asked) if asked else _find_label(table, columns, names)
    columns.remove(label)
    if sample is not None and not _is_unique(table, sample):
        return _row_per_step(table, label, columns, sample, time)
    if time is not None and sample is None:
        raise ntb.UserError(
            f"{path} has a column {names[time]!r}, so each row seems to be one step. "
            "Add a column `sample` that says which sequence a row belongs to."
        )
    return _row_per_sample(table, label, columns)


def _is_unique(table: Table, column: int) -> bool:
    return len({row.cells[column] for row in table.rows}) == len(table.rows)


def _named_label(table: Table, columns: Sequence[int], asked: str) -> int:
    choices = {str(n + 1): n for n in columns} | {"first": columns[0], "last": columns[-1]}
    choices |= {
        name.casefold(): n
        for n, name in enumerate(table.header or ())
        if n in columns and not name.isdecimal()
    }
    if asked not in choices:
        raise ntb.UserError(
            f"{table.path} has no column {asked!r}. label_column takes first, last, "
            "a number from 1, or a name in the header."
        )
    return choices[asked]


def _find_label(table: Table, columns: Sequence[int], names: Sequence[str]) -> int:
    """The column with a label's name, else that end of the rows which looks like labels."""
    found = [n for n in columns if names and names[n] in _LABEL_NAMES]
    ends = columns[0], columns[-1]
    if not found:
        words = [n for n in columns if not any(is_number(r.cells[n]) for r in table.rows[:50])]
        found = [n for n in words if any(row.cells[n] for row in table.rows[:50])]
    if not found and "x" not in names:
        found = [n for n in columns if names and names[n] == "y"]
    if not found:
        found = [n for n in ends if _looks_like_classes([row.cells[n] for row in table.rows])]
        if ends[0] in found and not names and table.path.suffix.lower() == ".tsv":
            return ends[0]  # As in the UCR archive.
    if len(found) > 1:
        first, second = (repr(names[n]) if names else n + 1 for n in found[:2])
        raise ntb.UserError(
            f"{table.place(table.rows[0])}: columns {first} and {second} could both be the label. "
            "Choose with --set label_column=first, last or a column's name."
        )
    return found[0] if found else ends[0]


def _looks_like_classes(cells: Sequence[str]) -> bool:
    keys = {class_key(cell) for cell in set(cells) if cell} - {"nan"}
    return 1 < len(keys) <= max(2, len(cells) / 2) and not any(isinstance(k, float) for k in keys)


def _values(table: Table, columns: Sequence[int]) -> Floats:
    cells = zip(with_decimal_points(table, columns), table.rows, strict=True)
    return np.stack([numbers(own, table.place(row)) for own, row in cells])


def _row_per_sample(table: Table, label: int, columns: Sequence[int]) -> Samples:
    places = [table.place(row) for row in table.rows]
    channels = _channels(table, columns)
    values = np.stack([_values(table, own) for own in channels.values()], -1)
    series = [without_padding(one, place) for one, place in zip(values, places, strict=True)]
    short = [row for row, one in zip(table.rows, series, strict=True) if len(one) < values.shape[1]]
    if len(short) == 1 and short[0].cells[columns[-1]].lower() != "nan":
        raise ntb.UserError(
            f"{table.place(short[0])}: the last value is missing, in this row alone. "
            "Fill it in, or write NaN where this sequence has ended."
        )
    names = tuple(channels) if len(channels) > 1 else ()
    return Samples(series, [row.cells[label] for row in table.rows], places, names)


def _channels(table: Table, columns: Sequence[int]) -> dict[str, Sequence[int]]:
    """The columns of each channel: one, unless a header reads like x_0, x_1, …, y_0, y_1, …."""
    channels: dict[str, list[int]] = defaultdict(list)
    for n in columns:
        match = _STEP_OF_CHANNEL.fullmatch(table.header[n].casefold()) if table.header else None
        if not match:
            return {"": columns}
        channels[match[1]].append(n)
    lengths = {len(own) for own in channels.values()}
    if len(channels) == 1 or lengths == {1}:
        return {"": columns}
    if len(lengths) > 1 or min(lengths) < len(channels):
        raise ntb.UserError(
            f"{table.path}: the header seems to name {len(channels)} channels, with "
            f"{' or '.join(map(str, sorted(lengths)))} steps. Give all channels the same steps, "
            "named as in x_0, x_1, …, y_0, y_1, …, or write a row for each step."
        )
    return dict(channels)


def _row_per_step(
    table: Table, label: int, columns: Sequence[int], sample: int, time: int | None
) -> Samples:
    rows, header = table.rows, table.header or []
    values = _values(table, columns)
    members = defaultdict(list)
    for n, (row, is_whole) in enumerate(zip(rows, np.isfinite(values).all(1), strict=True)):
        if not (is_whole and row.cells[sample] and (time is None or row.cells[time])):
            raise ntb.UserError(f"{table.place(row)}: a value is missing. Fill it in.")
        members[row.cells[sample]].append(n)
    times = np.arange(len(rows)) if time is None else _times(table, time)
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
    return Samples(series, labels, places, tuple(header[n].casefold() for n in columns))


def _times(table: Table, column: int) -> Floats:
    """What orders the steps: the column if it has numbers, else the order of the rows."""
    if is_number(table.rows[0].cells[column]):
        return _values(table, [column])[:, 0]
    return np.arange(len(table.rows), dtype=np.float64)
