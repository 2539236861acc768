"""How a table is read: settled once from the training file, and stored for later files."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import neurobench_temporal as ntb

from .column import Column
from .names import folded, stem_and_number
from .table import Table

Cut = Literal["", "restarts", "jumps"]
"""Where samples end besides: nowhere, where a name or the time starts again, or at gaps too."""


@dataclass
class Plan:
    """Columns are given by name, and all values are such as JSON can hold."""

    columns: list[str]
    has_header: bool
    rows: Literal["steps", "samples", "sounds"] = "steps"
    inputs: dict[str, list[str]] = field(default_factory=dict)
    """The column of each channel, or those of its steps where a row is a sample."""
    labels: list[str] = field(default_factory=list)
    samples: list[str] = field(default_factory=list)
    time: str = ""
    day_first: bool | None = None
    cut: Cut = ""
    group: str = ""
    split: str = ""
    objective: Literal["classify", "multi-label", "regress", "forecast"] | None = None
    per_step: bool | None = None
    listed: list[str] = field(default_factory=list)
    """The labels, where a cell lists several."""
    padded: bool = False
    """Whether rows that are samples have unequal lengths."""

    def roles(self) -> dict[str, str]:
        inputs = [name for own in self.inputs.values() for name in own]
        roles = dict.fromkeys(self.columns, "ignored")
        for role, names in (
            ("sample", self.samples),
            ("split", [self.split]),
            ("group", [self.group]),
            ("time", [self.time]),
            ("label", self.labels),
            ("input", inputs),
        ):
            roles |= dict.fromkeys(filter(None, names), role)
        return roles

    def layout(self) -> dict[str, object]:
        return {"table": vars(self)}


def stored_plan(schema: ntb.Schema) -> Plan:
    """Return a training file's plan. Data from another format become a row for each step."""
    if "table" in schema.layout:
        return Plan(**schema.layout["table"])
    inputs = {name: [name] for name in schema.channels}
    return Plan(list(inputs), True, "sounds" if schema.sample_rate else "steps", inputs)


class Found:
    """The columns of a file that stand for the names in a plan."""

    def __init__(self, table: Table, plan: Plan) -> None:
        self.table, self.plan = table, plan
        self._by_position = None if table.has_header and plan.has_header else self._positions()

    def one(self, name: str) -> Column | None:
        if self._by_position is None:
            return self.table.named(name) if name else None
        return self._by_position.get(name)

    def present(self, names: Sequence[str]) -> list[Column]:
        return [column for name in names if (column := self.one(name))]

    def inputs(self) -> list[list[Column]]:
        """Return each channel's columns. Refuse a file that lacks one."""
        if self.plan.rows == "sounds":
            return [[self._sounds()]]
        channels = []
        for names in self.plan.inputs.values():
            own = self.present(names)
            missing = [name for name in names if not self.one(name)]
            is_shorter = self.plan.padded and own and missing == names[len(own) :]
            if missing and not is_shorter:
                raise ntb.UserError(
                    f"{self.table.path} lacks the column {missing[0]!r}, which is an input in the "
                    f"training data. {self.table.listing()}"
                )
            channels.append(own + self._later_steps(names))
        if len({len(own) for own in channels}) > 1:
            raise ntb.UserError(f"{self.table.path}: give all channels the same number of steps.")
        return channels

    def _sounds(self) -> Column:
        named = self.present([name for own in self.plan.inputs.values() for name in own])
        found = named or [column for column in self.table.columns if column.kind == "sound"]
        if len(found) != 1:
            raise ntb.UserError(
                f"{self.table.path}: expected one column of sound files. {self.table.listing()}"
            )
        return found[0]

    def _later_steps(self, names: Sequence[str]) -> list[Column]:
        """Return the columns that go on where the steps of the training file's rows ended."""
        last = stem_and_number(folded(names[-1]))
        if not (self.plan.padded and last):
            return []
        taken = {self.one(name) for name in self.plan.columns}
        new = [(stem_and_number(folded(c.name)), c) for c in self.table.columns if c not in taken]
        later = [(own, c) for own, c in new if own and own[0] == last[0] and own[1] > last[1]]
        return [column for _, column in sorted(later, key=lambda pair: pair[0])]

    def _positions(self) -> dict[str, Column]:
        """Match columns by position: all of them, all but the labels, or only the inputs."""
        plan, columns = self.plan, self.table.columns
        inputs = {name for own in plan.inputs.values() for name in own}
        if self.table.has_header and all(map(self.table.named, inputs)):
            return {name: c for name in plan.columns if (c := self.table.named(name))}
        is_ragged = plan.padded and not plan.has_header and plan.columns[-1] in inputs
        leading = [c for c, name in zip(columns, plan.columns, strict=False) if name in plan.labels]
        if is_ragged and leading and leading[0].is_discrete:
            return dict(zip(plan.columns, columns, strict=False))
        unlabelled = [name for name in plan.columns if name in inputs or name not in plan.labels]
        for names in (plan.columns, unlabelled, [name for name in plan.columns if name in inputs]):
            if len(names) == len(columns):
                return dict(zip(names, columns, strict=True))
        raise ntb.UserError(
            f"{self.table.path} has {len(columns)} columns, and the training file has "
            f"{len(plan.columns)}. Unless both have a header, they need the same columns in the "
            "same order; only the label may be left out."
        )
