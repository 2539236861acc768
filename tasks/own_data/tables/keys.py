"""Finds the columns that name the samples of a table, and the one that orders their steps."""

from collections.abc import Sequence

import numpy as np

import neurobench_temporal as ntb

from ..samples import Array
from .column import Column
from .evidence import (
    as_clock,
    combined,
    count,
    determines,
    flows_down,
    is_shuffled_clock,
)
from .labels import Labels, is_constant
from .names import folded, hint
from .options import Asked
from .sequences import by_key
from .series import examined, numbered
from .table import Table
from .times import Times, jumps, read_times


class KeyFinder:
    """Settles `keys` and `time`. `free` are the columns that have no role yet."""

    def __init__(
        self,
        table: Table,
        asked: Asked,
        free: Sequence[Column],
        labels: Labels | None,
        split: Sequence[Column],
        continuous: bool,
    ) -> None:
        self.table, self.asked, self.labels, self.split = table, asked, labels, list(split)
        self.continuous = continuous
        self._numbered: tuple[tuple[Column, ...], Array] = (), np.zeros(len(table), np.int64)
        self.free = [c for c in examined(free) if c.kind != "missing"]
        self.hinted = [
            c for c in examined([*free, *asked.inputs]) if c.hint not in ("", "calendar")
        ]
        self.values = asked.inputs or [c for c in free if c.is_numeric and c not in self.hinted]
        self.series = numbered(self.values)
        self.names_steps = self._names_steps()
        if self.names_steps:
            steps = {column for own in self.series.values() for column in own}
            self.free = [column for column in self.free if column not in steps]
        self.keys = asked.samples or self._named_keys()
        self.keys = list(dict.fromkeys([*asked.group, *self.keys]))
        self.has_sample_name = any(c.hint == "sample" for c in self.keys)
        self.time: Column | None = None
        self.times: Times | None = None

    def _key(self, *more: Array) -> Array:
        """Number the samples that the keys give so far, divided further by `more` codes."""
        columns = (*self.split, *self.keys)
        if self._numbered[0] != columns:
            self._numbered = columns, combined([c.text.codes for c in columns], len(self.table))
        key = self._numbered[1]
        return combined([key, *more], len(key)) if more else key

    def _repeats(self, codes: Array) -> bool:
        return 3 * count(codes) <= 2 * len(codes)

    def _names_steps(self) -> bool:
        """Return whether the header numbers steps, as in t0, t1, and not channels."""
        lengths = [len(own) for own in self.series.values()]
        if len(lengths) == 1:
            stem = next(iter(self.series))
            if not stem and self.continuous:  # pandas numbers channels in the same way.
                inside = np.ones(len(self.table) - 1, bool)
                return not (any(map(is_named_time, self.free)) or flows_down(self.values, inside))
            return hint(stem) in ("time", "row") or "lag" in folded(stem)
        titles = [c.title for c in self.values]
        are_times = len(titles) > 3 and all(t.replace(".", "", 1).isdecimal() for t in titles)
        return are_times or min(lengths, default=0) > 9

    def _named_keys(self) -> list[Column]:
        named = [c for c in self.hinted if c.hint in ("group", "session", "sample")]
        named = [c for c in named if c.is_discrete or c.is_steady or self._repeats(c.codes)]
        keys = [c for c in named if c.distinct < len(self.table)]
        is_timed = self.asked.time or any(c.hint == "time" for c in self.hinted)
        if not is_timed and any(c.hint == "sample" and c.is_steady for c in keys):
            return [c for c in keys if c.is_steady]  # In `trial, sample`, the second counts steps.
        return keys

    def _steady(self) -> list[Column]:
        """Return the columns without a role that could name stretches of rows."""
        return [
            c
            for c in self.free
            if c is not self.time and c not in self.keys and c.hint not in ("time", "fold")
            if (c.is_discrete or c.kind == "date") and c.is_steady and c.runs > 1
            if c.kind != "truth"
            and not (c.is_numeric and np.isin(c.values[:999], (0, 1)).all() and c.distinct == 2)
        ]

    def _inside(self) -> Array:
        """Return which rows surely belong to the same sequence as the row before."""
        inside = np.diff(self._key()) == 0
        for column in self._steady():
            inside &= ~column.changes
        if self.labels and np.mean(same := np.diff(self.labels.codes) == 0) >= 0.5:
            inside &= same
        return inside

    def _find_time(self) -> Column | None:
        if self.asked.time or self.asked.no_time:
            return next(iter(self.asked.time), None)
        named = [c for c in self.hinted if c.hint == "time" and c.kind in ("number", "date")]
        named += [c for c in self.free if c.kind == "date" and c not in named]
        named = [c for c in named if c.runs > 1]
        inside = self._inside()
        clocks = [c for c in self.free if c.kind == "number" and c not in self.keys]
        clocks = [c for c in clocks if not c.is_steady and ticks(c.values, inside)]
        # The finest clock orders the rows. A `T` that goes up and down is a temperature.
        ticking = [c for c in named if c in clocks or (c.kind == "date" and not c.is_steady)]
        if not ticking and not (clocks and all(map(self._is_no_clock, named))):
            ticking = named
        restarts = [c for c in clocks if (c.values[1:] < c.values[:-1]).any()]
        unnamed = clocks if self.continuous else restarts or clocks
        best = max(ticking, key=lambda c: c.runs, default=None)
        return best or min(unnamed, key=lambda c: c.is_whole, default=None)

    def _is_no_clock(self, column: Column) -> bool:
        return column.is_steady or not as_clock(column.values, self._inside())

    def _breaks(self) -> Array | None:
        """Return where the time jumps, if there is one that follows the order of the rows."""
        if not self.time or self.time.is_steady or (self.time.kind == "date" and self.names_steps):
            return None
        self.times = self.times or read_times(self.table, self.time)
        steps = np.diff(self.times.values)
        return jumps(steps) if np.mean(steps < 0) <= 0.5 else jumps(-steps)

    def _add_unnamed_keys(self) -> None:
        """Add the columns that divide the rows into blocks, and never return to a value."""
        breaks, named = self._breaks(), list(self.keys)
        classes = [self.labels.codes] if self.labels else []
        key = self._key()
        for column in sorted(self._steady(), key=lambda c: c.runs):
            edges = np.diff(key) != 0
            if self.has_sample_name and edges.sum() + 1 == count(key):
                restarts = breaks is not None and (breaks & ~edges & column.changes).any()
                if not restarts:
                    continue
            finer = combined([key, column.codes], len(key))
            if count(finer) == count(key) or not any(
                _is_contiguous(combined([finer, *more], len(key))) for more in ([], classes)
            ):
                continue
            if self._divides(column, column.changes & ~edges, breaks, edges):
                self.keys.append(column)
                key = finer
            elif self.continuous and breaks is not None and not self.keys:
                self._refuse_blocks(column)
        for column in [c for c in self.keys if c not in named]:
            self.keys.remove(column)
            if count(self._key()) < count(key):
                self.keys.append(column)
        if not self.has_sample_name and not self.names_steps:
            self._add_scattered_key()
        self.keys.sort(key=lambda column: column.number)

    def _refuse_blocks(self, column: Column) -> None:
        """Ask about long blocks through which the time runs on, as these may be people."""
        is_long = 2 < column.distinct == column.runs <= len(self.table) / 20 and column.is_whole
        if self.labels and is_long and not self.asked.no_group and not self.names_steps:
            if determines(self.labels.codes, column.codes):
                return
            raise ntb.UserError(
                f"{self.table.path}: {column} divides the recording into blocks. If they are "
                f"people or sessions, keep them apart with --set group_column={column.flag}. "
                "If not, use --set group_column=none."
            )

    def _divides(self, column: Column, at: Array, breaks: Array | None, edges: Array) -> bool:
        """Return whether a column's changes `at` these rows start samples, unlike a signal's."""
        if not at.any() or (breaks is not None and breaks[at].mean() >= 0.9):
            return True
        if self.labels and determines(self.labels.codes, column.codes):
            return False
        if breaks is not None and (
            self.continuous or (breaks & edges).any() or breaks.mean() > 0.02
        ):
            return self.continuous and column.kind == "word" and not self.keys
        if not column.is_numeric:
            return True
        falls = np.diff(column.values)[at] < 0
        if self.continuous:  # A battery's level falls in blocks too.
            return not (falls.any() if self.keys else falls.all())
        return bool(not self.keys or falls.all() or not falls.any())

    def _add_scattered_key(self) -> None:
        """Find the samples' names where their rows are interleaved or shuffled."""
        if self.keys and is_constant(self.labels, self._key()):
            return
        others = [c for c in self.free if c is not self.time and c not in self.keys]
        for column in others:
            if column.is_steady or not (column.is_discrete and self._repeats(column.codes)):
                continue
            if self.time:
                pairs = combined([self._key(), column.codes, self.time.codes], len(self.table))
                has_ties = self._repeats(self._key(self.time.codes))
                if has_ties and count(pairs) == len(self.table):
                    self.keys.append(column)
                    return
            elif self.labels and is_constant(self.labels, column.codes):
                clocks = [c for c in others if c.is_numeric and c is not column]
                if any(is_shuffled_clock(c.values, column.codes) for c in clocks):
                    self.keys = [column]
                    return

    def _verify_time(self) -> None:
        """Hold the time against the samples, or find it now that these are known."""
        if self.asked.time or self.asked.no_time:
            return
        key = self._key()
        order, inside, _ = by_key(key)
        if self.time and not (np.diff(self._clock(self.time)[order]) != 0)[inside].any():
            self.time = self.times = None  # It dates whole samples.
        if self.time and self.keys and not (is_named_time(self.time) or self.continuous):
            wraps = (np.diff(self.time.values[order])[inside] < 0).any()
            is_whole = self.asked.samples or self.has_sample_name or is_constant(self.labels, key)
            if wraps and is_whole and not self._repeats(self._key(self.time.codes)):
                self.time = self.times = None  # Sorting by it would scramble the rows.
        if self.time is None and not isinstance(order, slice):
            for column in self.free:
                if column.kind == "number" and column not in self.keys:
                    found = as_clock(column.values[order], inside)
                    if not found and is_shuffled_clock(column.values, key):
                        self.time = column
                        return

    def _clock(self, column: Column) -> Array:
        return column.values if column.is_numeric else column.text.codes


def is_named_time(time: Column) -> bool:
    """Return whether a column is a time by more than the pattern of its values."""
    return time.hint == "time" or time.kind == "date"


def ticks(values: Array, inside: Array, direction: str = "rises") -> bool:
    found = as_clock(values, inside)
    return bool(found and found.strength == "clear" and found.reason.startswith(direction))


def _is_contiguous(codes: Array) -> bool:
    return bool((codes[1:] >= codes[:-1]).all())
