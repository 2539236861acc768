"""Decides the role of each column of a table: label, values, sample, time or split."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import neurobench_temporal as ntb

from .classes import class_key
from .table_text import Table, is_number

LABEL_NAMES = ("label", "labels", "class", "target", "category", "class_label", "classlabel")
_SAMPLE = re.compile(r"(sample|sequence|seq|series|case|instance|trial|recording)(_?id)?|id")
_TIME = re.compile(r"(t|time|step|time_?step|time_?stamp|time_?point|frame|date)(_?\(?[mµu]?s\)?)?")
_PART = re.compile(r"split|partition|subset|set")
_NO_INPUT = re.compile(r"(subject|speaker|participant|patient|user|session|fold)(_?id)?")
_ROW_NUMBER = re.compile(r"|#|index|unnamed: 0")
_CHANNEL_AND_STEP = re.compile(r"(|.*[^\W\d_].*?)[\s_]*(?<![\d.,])(\d{1,9})")


class Columns(NamedTuple):
    label: int
    values: list[int]
    sample: int | None
    time: int | None
    part: int | None


def find_columns(table: Table, label_column: str) -> Columns:
    names = [re.sub(r"[\s-]+", "_", name.casefold()) for name in table.header or ()]
    free = list(range(len(table.rows[0].cells)))
    label = _named_label(table, label_column) if label_column else None

    def take(kind: re.Pattern[str]) -> list[int]:
        found = [n for n in free if names and n != label and kind.fullmatch(names[n])]
        free[:] = [n for n in free if n not in found]
        return found

    if _has_row_numbers(table):
        free.remove(0)
    samples, times, parts, _ = map(take, (_SAMPLE, _TIME, _PART, _NO_INPUT))
    words = [n for n in free if _is_words(table, n)]
    if label is None and free:
        label = _guess_label(table, free, names, words)
    values = [n for n in free if n != label and not (names and n in words)]
    if label is None or not values:
        raise ntb.UserError(f"{table.place(table.rows[0])}: expected a label and numbers.")
    # If both `id` (of rows) and `sample` exist, the one with fewer values names the sequences.
    sample = min(samples, key=lambda n: len({row.cells[n] for row in table.rows}), default=None)
    return Columns(label, values, sample, next(iter(times), None), next(iter(parts), None))


def steps_by_channel(table: Table, columns: Sequence[int]) -> dict[str, list[int]]:
    """Return each channel's columns in order of time, for a table with one row for each sample.

    There is one channel, unless the header reads x_0, x_1, …, y_0, y_1, …. If most names end in a
    step's number, the other columns are left out.
    """
    channels: dict[str, list[tuple[int, int]]] = defaultdict(list)
    for n in columns:
        if table.header and (match := _CHANNEL_AND_STEP.fullmatch(table.header[n].casefold())):
            counts_back = "-" in match[1] or "lag" in match[1]  # As in t-2, t-1: keep the order.
            channels[match[1]].append((0 if counts_back else int(match[2]), n))
    lengths = [len(own) for own in channels.values()]
    if 2 * sum(lengths) <= len(columns) or max(lengths) == 1:
        return {"": list(columns)}
    if len(set(lengths)) > 1 or lengths[0] < len(channels):
        raise ntb.UserError(
            f"{table.path}: the header seems to name {len(channels)} channels, with "
            f"{' or '.join(map(str, sorted(set(lengths))))} steps. Give all channels the same "
            "steps, named as in x_0, x_1, …, y_0, y_1, …, or write a row for each step."
        )
    return {
        name: [n for _, n in sorted(channels[name])] for name in sorted(channels, key=natural_order)
    }


def natural_order(name: str) -> str:
    """Return a sort key that puts ch2 before ch10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name.casefold())


def _has_row_numbers(table: Table) -> bool:
    """Return whether the first column holds row numbers, as pandas and R write, and not labels."""
    if not (table.header and _ROW_NUMBER.fullmatch(table.header[0].casefold())):
        return False
    has_label = any(name.casefold() in LABEL_NAMES for name in table.header)
    return has_label or not _looks_like_classes(table, 0)


def _is_words(table: Table, column: int) -> bool:
    if is_number(table.rows[0].cells[column]):
        return False
    cells = {row.cells[column] for row in table.rows}
    return any(cells) and not any(map(is_number, cells))


def _named_label(table: Table, asked: str) -> int:
    width = len(table.rows[0].cells)
    choices = {name.casefold(): n for n, name in enumerate(table.header or ())}
    choices |= {str(n + 1): n for n in range(width)}
    choices |= {"first": int(_has_row_numbers(table)), "last": width - 1}
    if asked not in choices:
        raise ntb.UserError(
            f"{table.path} has no column {asked!r}. label_column takes first, last, "
            "a number from 1, or a name in the header."
        )
    return choices[asked]


def _guess_label(table: Table, free: list[int], names: list[str], words: list[int]) -> int:
    """Find the label by its name, or as the column of words, or as the first or last column."""
    found = [n for n in free if names and names[n] in LABEL_NAMES]
    found = found or [n for n in words if _looks_like_classes(table, n)]
    if not found and "x" not in names:
        found = [n for n in free if names and names[n] == "y"]
    if not found:
        found = [n for n in sorted({free[0], free[-1]}) if _looks_like_classes(table, n)]
        if free[0] in found and not names and table.path.suffix.lower() == ".tsv":
            return free[0]  # As in the UCR archive.
    if len(found) > 1:
        first, second = (repr(names[n]) if names else n + 1 for n in found[:2])
        raise ntb.UserError(
            f"{table.place(table.rows[0])}: columns {first} and {second} could both be the label. "
            "Choose with --set label_column=first, last or a column's name."
        )
    return (found or words or free)[0]


def _looks_like_classes(table: Table, column: int) -> bool:
    keys = {class_key(cell) for cell in {row.cells[column] for row in table.rows}} - {"", "nan"}
    is_few = 1 < len(keys) <= max(2, len(table.rows) / 2)
    return is_few and not any(isinstance(key, float) for key in keys)
