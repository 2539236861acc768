"""Reads a column of numbers, dates or times of day as times."""

import re
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
from pandas.tseries.api import guess_datetime_format

import neurobench_temporal as ntb

from ..samples import Array, Floats
from .column import Column, thinned
from .table import Table

LARGE_GAP = 10
"""In typical steps. A recording that is cut into windows ends at a longer gap."""
_DAY = 86_400
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d")
_YEAR_LAST = re.compile(r"\d\d?[-/.]\d\d?[-/.]")
_SHORT_YEAR = re.compile(r"^(\d\d?[-/. ]\w+[-/. ])(\d\d)\b")


class Times(NamedTuple):
    values: Floats
    day_first: bool | None = None
    """For dates such as 01/02/2024, the order that the data settled."""


def typical_step(steps: Floats) -> float:
    """Return the median size of the steps that are not 0."""
    sizes = np.abs(thinned(steps[steps != 0]))
    return float(np.median(sizes)) if len(sizes) else np.inf


def jumps(steps: Floats) -> Array:
    """Return which steps of time go back, or leave a large gap."""
    return (steps < 0) | (steps > LARGE_GAP * typical_step(steps))


def read_times(table: Table, column: Column, day_first: bool | None = None) -> Times:
    """Return each row's time. `day_first` decides where the dates themselves do not."""
    if column.is_numeric:
        table.require_numbers([column])
        readings = [Times(column.values)]
    else:
        readings = _readings(column)
    faults = [np.count_nonzero(~np.isfinite(times.values)) for times in readings]
    if min(faults):
        row = int(np.isfinite(readings[int(np.argmin(faults))].values).argmin())
        raise ntb.UserError(
            f"{table.place(row)}: found {column.text.at(row)[:40]!r} in {column}, and expected a "
            "time like the others: a number, or a date such as 2024-01-31 12:00:00. Correct it, "
            "or keep the file's order with --set time_column=none."
        )
    readings = [times for times, count in zip(readings, faults, strict=True) if not count]
    if len(readings) == 1:
        return readings[0]
    breaks = [jumps(np.diff(times.values)) for times in readings]
    counts = [own.sum() for own in breaks]
    if 2 * min(counts) < max(counts):
        return readings[int(np.argmin(counts))]
    if day_first is not None:
        return readings[not day_first]
    orders = [np.argsort(times.values, kind="stable") for times in readings]
    if np.array_equal(orders[0], orders[1]) and np.array_equal(breaks[0], breaks[1]):
        return Times(readings[0].values)
    row = int((readings[0].values != readings[1].values).argmax())
    raise ntb.UserError(
        f"{table.place(row)}: {column.text.at(row)!r} in {column} could have the day or the month "
        "first. Write dates as 2024-01-31, or keep the file's order with --set time_column=none."
    )


def _readings(column: Column) -> list[Times]:
    """Return the seconds that the cells stand for: in two ways, if day and month could swap."""
    codes, words = column.text
    first = words[codes[(words != "")[codes].argmax()]]
    if _TIME_OF_DAY.match(first):
        seconds = _seconds("2000-01-01 " + words, False)[codes]
        steps = np.diff(seconds, prepend=seconds[0])
        in_order = np.mean(steps < 0) < 0.1
        return [Times(seconds + in_order * _DAY * np.cumsum(steps < -_DAY / 2))]  # Past midnight.
    if _SHORT_YEAR.match(first):
        words = np.array([_SHORT_YEAR.sub(_with_century, word) for word in words], object)
    if _YEAR_LAST.match(first):
        return [Times(_seconds(words, order)[codes], order) for order in (True, False)]
    return [Times(_seconds(words, False)[codes])]


def _with_century(date: re.Match[str]) -> str:
    return f"{date[1]}{19 if int(date[2]) > 68 else 20}{date[2]}"


def _seconds(words: Array, day_first: bool) -> Floats:
    example = max(thinned(words), key=lambda word: (word[:1].isdigit(), len(word)))
    with warnings.catch_warnings(action="ignore"):  # That it read the date the other way round.
        form = guess_datetime_format(example, dayfirst=day_first) or "mixed"
        if re.match(r"\d{4}-\d\d(-\d\d([ T]\d\d:|$)|$)", example) and "M" not in example.upper():
            form = "ISO8601"
        elif _YEAR_LAST.match(example) and form != "mixed":
            form = re.sub(r"^%.(.)%.", r"%d\1%m" if day_first else r"%m\1%d", form)
        dates = pd.to_datetime(words, format=form, dayfirst=day_first, utc=True, errors="coerce")
    return np.asarray((dates - dates.min()).total_seconds())
