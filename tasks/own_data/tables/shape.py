"""Decides whether a table has a row for each sample or for each step."""

from dataclasses import dataclass, field

import numpy as np

import neurobench_temporal as ntb

from ..samples import Array
from .column import Column
from .evidence import (
    count,
    flows_down,
    is_shuffled_clock,
)
from .keys import KeyFinder, is_named_time, ticks
from .labels import is_constant
from .options import span
from .plan import Cut
from .sequences import arrange, by_key
from .times import Times, jumps, read_times

_MANY_STEPS = 24
_EACH_ROW = "If each row is a whole sequence, use --set sample_columns=row."


@dataclass
class Shape:
    """A table with a row for each step."""

    keys: list[Column] = field(default_factory=list)
    time: Column | None = None
    times: Times | None = None
    cut: Cut = ""


class ShapeFinder(KeyFinder):
    """Holds the keys and the time against the table, and refuses what has two readings."""

    def find(self) -> Shape | None:
        """Return how steps form sequences, or None if each row is a sample."""
        named = self.asked.samples or self.has_sample_name
        told_apart = [self.labels.codes] if self.labels and self.names_steps else []
        if self.asked.each_row or (named and not self._repeats(self._key(*told_apart))):
            return None
        self.time = self._find_time()
        if not self.asked.samples:
            self._add_unnamed_keys()
        self._verify_time()
        if not self._rows_are_steps():
            return None
        if not (self.asked.time or self.asked.no_time):
            self._refuse_doubtful_time()
        if self.time:
            self.times = self.times or read_times(self.table, self.time)
        cut = "jumps" if self.continuous else "" if self.asked.samples else self._cut()
        return Shape(self.keys, self.time, self.times, cut)

    def _rows_are_steps(self) -> bool:
        time, keys = self.time, self.keys
        if self.asked.samples or self.asked.time:
            self._require_samples()
            return True
        values = [c for c in self.values if c is not time and c not in keys]
        is_named = bool(time and is_named_time(time))
        is_real = bool(time and (is_named or not time.is_whole or _step(time) != 1))
        is_local = bool(time and time.is_numeric and (np.diff(time.values) < 0).any())
        is_local = is_local and (is_named or bool(time and ticks(time.values, self._inside())))
        is_nameless = bool(self.series) or not self.table.has_header
        has_one_label = is_constant(self.labels, self._key())
        if self.has_sample_name and (time or not self.names_steps or len(values) < 8):
            return True
        if self.names_steps and not (keys and is_real and is_local):
            if self.has_sample_name:
                raise self._either_way()
            return False
        flows = flows_down(values, self._inside()) or (not is_nameless and self._label_alternates())
        is_many = is_nameless and len(values) >= _MANY_STEPS
        if is_many and not (flows or is_named or (is_real and is_local)):
            if self.table.has_header and self.continuous:
                return True
            if not (keys and is_local and has_one_label):
                return False
        if self.continuous:
            return True
        if is_real or flows or (is_local and not is_nameless):
            self._require_samples()
            return True
        if not [c for c in keys if c.hint not in ("group", "session")] and not is_local:
            return False
        if is_nameless and not (has_one_label and keys):
            if is_local and (keys or self._restarts() is not None):
                raise self._either_way()
            return False
        if is_nameless:
            raise self._either_way()
        return True

    def _label_alternates(self) -> bool:
        """Return whether the classes take turns in long stretches, as in a continuous log."""
        codes = self.labels.codes if self.labels else np.zeros(1, int)
        return 2 * count(codes) <= int(np.count_nonzero(np.diff(codes))) + 1 <= len(codes) / 10

    def _refuse_doubtful_time(self) -> None:
        """Refuse a time that the values do not bear out, or whose direction is not known."""
        time, key = self.time, self._key()
        order, inside, _ = by_key(key)
        doubt = ""
        if time is None:
            ticking = (c for c in self.free if c.kind == "number" and not c.is_steady)
            time = next((c for c in ticking if ticks(c.values[order], inside, "falls")), None)
            doubt = "falls in equal steps, as the time does if the newest row is first"
        elif time.is_numeric and is_named_time(time):
            steps = np.diff(time.values[order])[inside]
            is_ordered = min(np.mean(steps < 0), np.mean(steps > 0)) <= 1 / 3
            is_mixed = bool(self.keys) and not any(c.is_steady for c in self.keys)
            if not (is_ordered or is_mixed or is_shuffled_clock(time.values, key)):
                doubt = "is named like a time, but goes up and down"
        elif time.is_whole and not (self.has_sample_name or self.asked.samples):
            is_transposed = is_constant(self.labels, time.codes) and self._repeats(time.codes)
            is_transposed = is_transposed and bool(self.labels and self.labels.words is not None)
            if self.keys and is_transposed and not is_constant(self.labels, key):
                raise ntb.UserError(
                    f"{self.table.path}: the label follows {time}, which could name the samples "
                    f"or count their steps. Choose with --set sample_columns={time.flag} or "
                    f"--set sample_columns={span(self.keys)}."
                )
        if time and doubt:
            raise ntb.UserError(
                f"{self.table.path}: {time} {doubt}. Sort the rows by it with --set "
                f"time_column={time.flag}, or keep their order with --set time_column=none."
            )

    def _require_samples(self) -> None:
        """Refuse steps that nothing divides into sequences."""
        if self.continuous or self.keys or self._restarts() is not None:
            return
        cause = f"{self.time} is a clock" if self.time else "the rows continue one another"
        raise ntb.UserError(
            f"{self.table.path}: {cause}, so each row seems to be one step. Add a column `sample` "
            "that says which sequence a row belongs to, name such columns with --set "
            f"sample_columns=A,B, or cut the recording up with --set window=STEPS. {_EACH_ROW}"
        )

    def _either_way(self) -> ntb.UserError:
        steps = f"sample_columns={span(self.keys)}" if self.keys else ""
        steps = steps or f"time_column={self.time.flag if self.time else 'NAME'}"
        return ntb.UserError(
            f"{self.table.path}: a row could be one step of several channels, or a whole "
            f"sequence. If it is a step, use --set {steps}. {_EACH_ROW}"
        )

    def _restarts(self) -> Array | None:
        """Number the stretches in which no name or time starts again, if they are samples."""
        key = self._key()
        if self.time:
            self.times = self.times or read_times(self.table, self.time)
        times = self.times.values if self.times and self.time else None
        rows = arrange(self.table, [*self.split, *self.keys], times, "restarts")
        pieces = np.cumsum(np.r_[0, ~rows.inside])
        if count(pieces) == count(key) or not self._repeats(pieces):
            return None
        if not is_constant(self.labels, pieces):
            return None
        classes = [self.labels.codes] if self.labels else []
        if count(self._key(*classes)) == count(pieces):
            return pieces  # Each class numbers its samples afresh.
        if self.has_sample_name or times is None:
            return None
        is_tied = self._repeats(self._key(self.time.codes)) if self.time else False
        return pieces if is_tied else None

    def _cut(self) -> Cut:
        """Return how sequences end, and refuse names that may not be those of single sequences."""
        if self._restarts() is not None:
            return "restarts"
        key, flag = self._key(), f"--set sample_columns={span(self.keys)}"
        order, inside, _ = by_key(key)
        steps = np.diff(self.times.values[order]) if self.times and self.time else None
        if not isinstance(order, slice):
            is_steady = np.mean(np.diff(key) == 0) >= 0.5
            returns = inside & (np.diff(order) != 1)
            if steps is not None:
                returns &= is_steady & (steps > 0) & jumps(np.where(inside, steps, 0))
            elif not is_steady and is_constant(self.labels, key):
                returns[:] = False
            if returns.any():
                before, row = order[returns.argmax() :][:2]
                raise ntb.UserError(
                    f"{self.table.place(row)} returns to the sample that ended on line "
                    f"{self.table.lines[before]}. If they are one sequence, say so with {flag}. "
                    "If not, add the column that tells them apart to that option."
                )
        is_broken = steps is None or jumps(np.where(inside, steps, 0)).any()
        if is_broken and not self.has_sample_name and not is_constant(self.labels, key):
            raise ntb.UserError(
                f"{self.table.path}: the label changes within the rows of one {self.keys[-1]}. "
                "Cut them into samples with --set window=STEPS, or learn a label at each step "
                f"with {flag}. {_EACH_ROW}"
            )
        return ""


def _step(column: Column) -> float:
    return float(np.median(np.diff(column.values[:1000])))
