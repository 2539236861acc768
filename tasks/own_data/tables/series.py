"""Finds the columns that form a series, as the steps of a row do."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

import neurobench_temporal as ntb

from .column import Column
from .names import stem_and_number
from .table import Table

_EXAMINED = 64


def numbered(columns: Sequence[Column]) -> dict[str, list[Column]]:
    """Return the columns x_0, x_1, …, y_0, … by stem and in order, if most are named so."""
    stems, spelling = defaultdict(list), dict[str, str]()
    for column in columns:
        if own := stem_and_number(column.title):
            stems[spelling.setdefault(own[0].casefold(), own[0])].append((own[1], column))
    lengths = [len(own) for own in stems.values()]
    if 2 * sum(lengths) <= len(columns) or max(lengths) == 1:
        return {}
    return {
        stem: [column for _, column in sorted(own, key=lambda pair: pair[0])]
        for stem, own in stems.items()
    }


def examined(columns: Sequence[Column]) -> list[Column]:
    """Return the columns that could be more than a step: not the middle of a long series."""
    if len(columns) <= _EXAMINED:
        return list(columns)
    ends = {*columns[:8], *columns[-8:]}
    are_whole = columns[len(columns) // 2].is_whole and columns[len(columns) // 3].is_whole
    return [c for c in columns if c in ends or not _is_step(c) or (c.is_whole and not are_whole)]


def _is_step(column: Column) -> bool:
    is_named = column.title[:1].isalpha() and not column.title[-1].isdigit()
    return not (column.is_text or is_named)


def is_apart(column: Column, steps: Sequence[Column]) -> bool:
    """Return whether a column is whole where the steps are not, or far larger than they are."""
    others = [c for c in steps[:: max(1, len(steps) // 9)] if c is not column and c.is_numeric]
    if len(others) < 2 or column.runs == 1 or np.mean(np.isnan(column.values[:99])) > 0.5:
        return False
    if (
        column.is_whole
        and len(column.values) >= 8
        and 2 * sum(c.is_whole for c in others) < len(others)
    ):
        return True
    sizes = [np.abs(np.nan_to_num(c.values[:999], posinf=0, neginf=0)).max() for c in others]
    return bool(np.abs(column.values[:999]).min() / 1000 > np.median(sizes) > 0)


def by_channel(table: Table, inputs: Sequence[Column]) -> dict[str, list[str]]:
    """Return the names of each channel's steps."""
    series = numbered(inputs)
    if sum(map(len, series.values())) < len(inputs):
        series = {"": list(inputs)}
    lengths = sorted({len(own) for own in series.values()})
    if len(lengths) > 1 or lengths[0] < len(series):
        raise ntb.UserError(
            f"{table.path}: the header seems to name {len(series)} channels, with "
            f"{' or '.join(map(str, lengths))} steps. Give all channels the same steps, named "
            "as in x_0, x_1, …, y_0, y_1, …, or choose columns with --set input_columns=A..B."
        )
    return {
        stem if len(series) > 1 else "value": [column.name for column in own]
        for stem, own in series.items()
    }
