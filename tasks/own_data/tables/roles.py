"""Gives each column of a training file its role, from its values and with its name as a hint."""

import re
from collections.abc import Sequence

import numpy as np

import neurobench_temporal as ntb

from ..layout import split_name
from .column import Column, thinned
from .evidence import (
    Finding,
    as_class_code,
    as_clock,
    as_function,
    as_sum,
    determines,
    is_shuffled_clock,
)
from .groups import find_group
from .labels import BY_PLACE, Labels, find_label, read_labels, settle_objective
from .options import is_row_number, read_options, span
from .plan import Plan
from .sequences import Rows, arrange, is_per_step, label_changes, name_of, single_rows
from .series import by_channel, examined, is_apart, numbered
from .shape import ShapeFinder
from .table import Table

_OTHER_PARTS = {
    "train": ("entrenamiento", "entraînement", "训练", "训练集"),
    "valid": ("validierung", "validación", "验证", "验证集"),
    "test": ("prueba", "测试", "测试集"),
}
_DRESSED_NUMBER = re.compile(r"[-+−($€£<>~]*\s?\d[\d.,'’\s]*[-)%]?\s?[^\d\s]{0,4}\d?")


def part_of(word: str) -> str:
    """Return train, valid or test if a word means that, or ""."""
    rest, part = split_name(word)
    other = (part for part, words in _OTHER_PARTS.items() if word.lower() in words)
    return part if part and not rest else next(other, "")


class Roles:
    """Settles a table's `plan`, with the `reasons` for what the user did not say."""

    def __init__(self, table: Table, reading: ntb.Reading) -> None:
        self.table, self.reading = table, reading
        if len(table) == 1:
            raise ntb.UserError(f"{table.path} has one row, which is too little to learn from.")
        self.asked = read_options(table, reading)
        self.plan = Plan([column.name for column in table.columns], table.has_header)
        self.plan.objective = reading.objective
        self.is_forecast = reading.objective == "forecast"
        self.continuous = reading.windowed or self.is_forecast
        self.reasons: dict[str, str] = {}
        named = self.asked.named()
        self.free = dict.fromkeys(column for column in table.columns if column not in named)
        self.split: list[Column] = []
        self.labels: Labels | None = None
        self.rows: Rows = single_rows(table)
        self.keys: list[Column] = []
        self.attributes: list[Column] = []
        """The columns that describe whole samples, one of which may be the group."""

        self._take_plain_columns()
        if not self.is_forecast:
            self._take_labels()
        if not self._take_sounds():
            self._take_shape()
        self._take_group()

    def _take(self, column: Column, reason: str) -> None:
        if column in self.free:
            del self.free[column]
            self.reasons[column.name] = reason

    def _take_plain_columns(self) -> None:
        calendar = [c for c in examined(list(self.free)) if c.hint == "calendar" and c.is_whole]
        for column in calendar if self.continuous and len(calendar) > 1 else ():
            self._take(column, "is part of a date")
        for column in examined(list(self.free)):
            if is_row_number(self.table, column):
                self._take(column, "row numbers")
            elif column.hint == "fold":
                self._take(column, "names folds")
            elif not self.split and self._names_parts(column):
                self._take(column, "holds train, valid or test")
                self.split, self.plan.split = [column], column.name

    def _names_parts(self, column: Column) -> bool:
        if column.hint == "split":
            return True
        if column.kind != "word" or column.hint or len(column.text.words) > 20:
            return False
        parts = [part_of(word) for word in column.text.at(thinned(np.arange(len(self.table))))]
        return all(parts) or (len(set(parts) - {""}) > 1 and 10 * parts.count("") < len(parts))

    def _take_labels(self) -> None:
        columns = self.asked.labels
        if not columns:
            is_real = self.plan.objective == "regress"
            label, reason = find_label(self.table, examined(list(self.free)), is_real)
            self._take(label, reason)
            columns = [label]
        self.plan.labels = [column.name for column in columns]
        settle_objective(self.table, columns, self.plan)
        self.labels = read_labels(self.table, columns, self.plan)
        if not self.labels.present.any():
            raise ntb.UserError(f"{self.table.path}: {columns[0]} holds no labels. Fill it in.")

    def _take_sounds(self) -> bool:
        found = [c for c in examined(self.asked.inputs or list(self.free)) if c.kind == "sound"]
        if not found:
            return False
        if not self.asked.inputs and len(found) == 1 and found[0].is_steady:
            return False  # It names the recording that a row's numbers were taken from.
        if len(self.asked.inputs or found) > 1:
            raise ntb.UserError(
                f"{self.table.path}: a table that lists sounds has one input column. Choose it "
                f"with --set input_columns={found[0].flag}."
            )
        self._take(found[0], "lists sound files")
        self.plan.rows, self.plan.inputs = "sounds", {found[0].name: [found[0].name]}
        self.plan.per_step, self.keys = False, self.asked.samples or found
        self._leave_out(list(self.free), "describes the sound")
        return True

    def _take_shape(self) -> None:
        table, plan, asked = self.table, self.plan, self.asked
        continuous = self.continuous
        shape = ShapeFinder(
            table, asked, list(self.free), self.labels, self.split, continuous
        ).find()
        if shape is None:
            plan.rows, plan.per_step = "samples", False
            self._take_steps()
            return
        self.keys, plan.cut = shape.keys, shape.cut
        times = shape.times.values if shape.times and shape.time else None
        self.rows = arrange(table, [*self.split, *shape.keys], times, shape.cut)
        for column in shape.keys:
            self._take(column, "by its name" if column.hint else "names stretches of rows")
        plan.samples = [column.name for column in shape.keys]
        if shape.time and shape.times:
            self._take(shape.time, "holds dates" if shape.time.kind == "date" else "is a clock")
            plan.time, plan.day_first = shape.time.name, shape.times.day_first
        if self.labels:
            plan.per_step = is_per_step(self.labels, self.rows, continuous)
            if plan.per_step and not self.reading.objective:
                self._refuse_doubtful_step_labels(self.labels, continuous)
        self._take_channels()

    def _refuse_doubtful_step_labels(self, labels: Labels, continuous: bool) -> None:
        """Refuse a label that may be a switch, or whose few changes are more likely slips."""
        label = self.table.by_name[self.plan.labels[0]]
        if self.reasons.get(label.name) == BY_PLACE and not (continuous and label.is_steady):
            raise ntb.UserError(
                f"{self.table.path}: {label} changes within samples, so it could be a signal or "
                f"a label at each step. Name the label, as in --set label_column={label.flag}."
            )
        here, there = label_changes(labels, self.rows)
        samples = len(self.rows.starts)
        if continuous:
            is_lone = np.bincount(labels.codes) == 1
            slips = is_lone[labels.codes[here]] | is_lone[labels.codes[there]]
            here, there = here[slips], there[slips]
        elif samples < 4 or len(here) > max(2, samples / 25):
            return
        if labels.words is None or not len(here):
            return
        which = f"sample {name_of(self.keys, here[:1])[0]!r}" if self.keys else "the recording"
        raise ntb.UserError(
            f"{self.table.place(here[0])}: {which} has the label {labels.at(here)[0, 0]!r} here "
            f"and {labels.at(there)[0, 0]!r} on line {self.table.lines[there[0]]}, which looks "
            "like a slip. Correct it, or learn a label at each step with --set objective=classify."
        )

    def _leave_out(self, columns: Sequence[Column], reason: str) -> None:
        """Ignore columns that describe whole samples."""
        for column in columns:
            classes = self.labels.codes if self.labels else None
            if column.kind == "missing":
                self._take(column, "is empty")
            elif column.runs == 1:
                self._take(column, "has one value")
            elif classes is not None and _is_class_code(column, classes):
                self._take(column, "recodes the label")
            else:
                self._take(column, reason)
                self.attributes.append(column)

    def _take_channels(self) -> None:
        """Choose the inputs of a table with a row for each step."""
        stems = {column: own for own in numbered(list(self.free)).values() for column in own}
        fixed = [c for c in self.free if not self.rows.varies(c).any()]
        # A silent channel is still a channel.
        silent = [c for c in fixed if c.is_numeric and c.runs == 1 and not c.hint]
        silent = [c for c in silent if c.values[0] == 0 or set(stems.get(c, ())) - set(fixed)]
        self._leave_out([c for c in fixed if c not in silent], "is constant within each sample")
        inputs = self._inputs(self._numeric(), ())
        if self.is_forecast:
            self.plan.labels = [column.name for column in self.asked.labels or inputs]
            self.plan.per_step = True
            if not self.asked.inputs:
                inputs = _in_order({*inputs, *self.asked.labels})
        self._require(inputs)
        self.plan.inputs = {column.name: [column.name] for column in inputs}

    def _take_steps(self) -> None:
        """Choose the inputs of a table with a row for each sample."""
        if self.is_forecast and self.asked.labels:
            self.free |= dict.fromkeys(self.asked.labels)
        self.keys = self.asked.samples or [c for c in examined(list(self.free)) if _is_id(c)][:1]
        self.plan.samples = [column.name for column in self.keys]
        hinted = [c for c in examined(list(self.free)) if c.hint not in ("", "label", "target")]
        self._leave_out(hinted, "describes the sample, by its name")
        steps = [c for c in self.free if c.is_numeric or c.kind == "missing"]
        if series := numbered(steps):
            steps = _in_order({column for own in series.values() for column in own})
        members = set(steps)
        others = [column for column in self.free if column not in members]
        if not series:
            self._refuse_dressed_numbers(others)
        self._leave_out(others, "is no step of the sequence")
        inputs = self._inputs(steps, steps)
        self._require(inputs)
        self.plan.inputs = by_channel(self.table, inputs)

    def _numeric(self) -> list[Column]:
        """Leave out the columns of words and dates, and return the others."""
        others = [column for column in self.free if not column.is_numeric]
        self._refuse_dressed_numbers(others)
        for column in others:
            self._take(column, f"holds {column.kind}s")
        return list(self.free)

    def _refuse_dressed_numbers(self, columns: Sequence[Column]) -> None:
        """Refuse numbers with units or grouping, which would be left out as words."""
        for column in () if self.asked.inputs else columns:
            words = thinned(column.text.words) if column.kind == "word" else ()
            if 2 * sum(bool(_DRESSED_NUMBER.fullmatch(word)) for word in words) > len(words):
                self.table.require_numbers([column])

    def _inputs(self, columns: Sequence[Column], steps: Sequence[Column]) -> list[Column]:
        """Return those of `columns` that are signals. `steps` are those that form a series."""
        if self.asked.inputs:
            for column in columns:
                self._take(column, "is not in input_columns")
                if not self.rows.varies(column).any() and is_apart(column, self.asked.inputs):
                    self.attributes.append(column)
            return _in_order(set(self.asked.inputs))
        self.table.require_numbers(columns)
        doubts = {}
        for column in examined(columns) if steps else columns:
            found = self._judge(column, steps)
            if steps and self._describes_samples(column, steps, found):
                self._leave_out([column], "is no step of the sequence")
            elif found:
                doubts[column] = found
        if len(doubts) == len(steps) > 1 and (numbered(steps) or not self.table.has_header):
            return list(steps)  # Made-up sequences without noise: no step stands out.
        doubts = {c: found for c, found in doubts.items() if not steps or found.strength != "weak"}
        kept = [c for c in columns if c in self.free and c not in doubts]
        is_single = len(numbered(steps)) <= 1
        for column, found in doubts.items():
            is_outer = not kept or not kept[0].number < column.number < kept[-1].number
            is_step = column in steps and not (is_single and is_outer)
            if found.strength != "clear" or (is_step and not is_apart(column, steps)):
                without = f", or leave it out with --set input_columns={span(kept)}" if kept else ""
                raise ntb.UserError(
                    f"{self.table.path}: {column} {found.reason}, so it may be no signal, and a "
                    "network could learn the label from it. If it is one, use --set "
                    f"input_columns={span([*kept, *doubts])}{without}."
                )
            self._take(column, found.reason)
        return kept

    def _describes_samples(
        self, column: Column, steps: Sequence[Column], found: Finding | None
    ) -> bool:
        """Return whether a column among the steps holds codes or numbers of samples instead."""
        if not (column.is_whole and is_apart(column, steps)):
            return False
        if found and found.strength == "clear" and not column.is_steady:
            return False
        is_outer = column in (*steps[:4], *steps[-4:])
        is_code = is_outer and 4 * column.distinct <= len(self.table) and not column.title
        is_blocks = column.is_steady and column.is_contiguous and column.distinct > 2
        return is_code or is_blocks or is_shuffled_clock(column.values, np.zeros(len(self.table)))

    def _judge(self, column: Column, steps: Sequence[Column]) -> Finding | None:
        """Return the strongest sign that a column of numbers is no signal."""
        if column.runs == 1:
            return None
        values, labels = column.values, self.labels
        inside = np.ones(len(values) - 1, bool) if steps else self.rows.inside
        found = [as_clock(values[self.rows.order], inside)]
        if labels and (steps or self.plan.per_step):
            if self.plan.objective == "regress":
                found += [as_function(values, target) for target in labels.values.T]
                found.append(as_sum(values, labels.values))
            else:
                found.append(as_class_code(column, labels.codes, np.flatnonzero(labels.present)))
        if steps and is_apart(column, steps):
            found.append(Finding("is unlike the other steps", "doubtful"))
        if not steps and column.is_whole and not isinstance(self.rows.order, slice):
            in_file = as_clock(values, np.ones_like(inside))  # Numbered after a shuffle.
            found.append(in_file if in_file and in_file.strength == "clear" else None)
        if (
            not steps
            and column.is_steady
            and 2 < column.distinct == column.runs <= len(values) / 10
        ):
            found.append(Finding("never returns to a value, as an identifier does", "doubtful"))
        ranked = ("clear", "doubtful", "weak")
        return min(filter(None, found), key=lambda own: ranked.index(own.strength), default=None)

    def _require(self, inputs: Sequence[Column]) -> None:
        if inputs:
            return
        roles = self.plan.roles()
        left = [c for c in self.table.columns if c.is_numeric and roles[c.name] == "ignored"]
        why = f": {left[0]} {self.reasons.get(left[0].name, 'has another role')}" if left else ""
        remedy = f"If it is a signal, use --set input_columns={span(left)}." if left else ""
        raise ntb.UserError(
            f"{self.table.path} has no column of numbers that is a signal{why}. "
            f"{remedy or self.table.listing()}"
        )

    def _take_group(self) -> None:
        if self.asked.group or self.asked.no_group:
            self.plan.group = "".join(column.name for column in self.asked.group)
            return
        candidates = [*self.keys, *self.attributes]
        labels = None if self.plan.per_step else self.labels
        if found := find_group(self.table, candidates, self.rows, labels, not self.is_forecast):
            self.plan.group, self.reasons[found[0].name] = found[0].name, found[1]


def _in_order(columns: set[Column]) -> list[Column]:
    return sorted(columns, key=lambda column: column.number)


def _is_id(column: Column) -> bool:
    return column.hint == "sample" and column.distinct == len(column.codes)


def _is_class_code(column: Column, classes: np.typing.NDArray[np.int64]) -> bool:
    return 2 * classes.max() < len(classes) and determines(classes, column.codes)
