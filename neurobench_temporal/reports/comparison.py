"""Arranges runs in rows (methods) and columns (tasks and networks), grouping their seeds."""

import bisect
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeVar

from ..base.digits import unit_of
from ..plugin.options import as_typed
from ..plugin.ownership import DEFAULT_METHODS, METHOD_KINDS
from ..runs.config.later_keys import LATER_KEYS
from ..runs.store.results import REFERENCES
from .records import IGNORED_KEYS, Record

Facts = Mapping[str, Any]
"""The settings and digests that tell one row, or one column, from another."""
T = TypeVar("T")

_DIGEST_CHARACTERS = 8
_NEAR_CHANCE = 0.02


class Summary(NamedTuple):
    mean: float
    deviation: float | None
    """The sample standard deviation, or None for a single seed."""
    seeds: int


class Row(NamedTuple):
    method: str
    variant: str
    """The settings in which this row differs from the other rows of its method."""

    def __str__(self) -> str:
        return f"{self.method} ({self.variant})" if self.variant else self.method


class Column(NamedTuple):
    task: str
    steps: int | None
    variant: str
    """What distinguishes this column from the others of its task, apart from `steps`."""
    metric: str
    recurrent: bool

    def __str__(self) -> str:
        return f"{self.title}, {self.network}"

    @property
    def title(self) -> str:
        details = ", ".join(filter(None, [f"T = {self.steps}" if self.steps else "", self.variant]))
        return f"{self.task} ({details})" if details else self.task

    @property
    def network(self) -> str:
        return "recurrent" if self.recurrent else "feedforward"

    @property
    def either_network(self) -> "Column":
        """The key that the feedforward and the recurrent column of a task share."""
        return self._replace(recurrent=False)


@dataclass(eq=False)
class Group:
    """Runs that differ only in seed, backend and device. Each seed occurs once."""

    records: list[Record]

    @property
    def first(self) -> Record:
        return self.records[0]

    def summary(self, path: str) -> Summary | None:
        values = [v for record in self.records if (v := record.number(path)) is not None]
        if not values:
            return None
        deviation = statistics.stdev(values) if len(values) > 1 else None
        return Summary(statistics.fmean(values), deviation, len(values))

    def mean(self, path: str) -> float:
        return statistics.fmean(getattr(record, path) for record in self.records)

    @cached_property
    def budget(self) -> dict[str, float | None]:
        """The epochs that training was allowed, and the parameters."""
        first = self.first
        return {"epochs": first.number("config.epochs"), "parameters": first.parameters}

    @property
    def rounded_test(self) -> float:
        """The mean test score, rounded so that floating-point error breaks no tie."""
        return float(f"{self.mean('test'):.11g}")

    def references(self, metric: str) -> dict[str, float]:
        """Return the mean score of each of `REFERENCES` that all these runs have."""
        found = {name: [r.reference(name, metric) for r in self.records] for name in REFERENCES}
        known = {name: [v for v in values if v is not None] for name, values in found.items()}
        return {name: statistics.fmean(v) for name, v in known.items() if v == found[name]}


class Contender(NamedTuple):
    """One cell, among those of the feedforward and recurrent networks on the same data."""

    row: Row
    column: Column
    group: Group

    def __str__(self) -> str:
        return f"{self.row}, recurrent" if self.column.recurrent else str(self.row)


@dataclass(eq=False)
class Comparison:
    """Runs grouped as `cells[column][row]`, with the rows in order."""

    cells: dict[Column, dict[Row, Group]]
    rows: list[Row]
    baselines: Collection[Group] = ()
    """The cells that the others of their task are tested against."""

    @classmethod
    def of(cls, records: Sequence[Record], problems: list[str]) -> Self:
        """Arrange these runs. Those that repeat a seed are listed in `problems`."""
        columns = _columns(records)
        arranged = cls({column: {} for column in sorted(set(columns), key=_column_order)}, [])
        placed = sorted(zip(columns, records, strict=True), key=lambda p: _method_order(p[1]))
        for method, runs in _grouped(placed, lambda pair: method_name(pair[1])).items():
            by_column = _grouped(runs, lambda pair: pair[0])
            variants = {c: _variants([r for _, r in own]) for c, own in by_column.items()}
            differing = {key for own in variants.values() for key in _differing_keys(own)}
            rows = {}
            for column, own in variants.items():
                for facts, members in own:
                    row = Row(method, _label(facts, differing))
                    rows[row] = _row_order(facts, differing)
                    arranged.cells[column][row] = Group(_each_seed_once(members, problems))
            arranged.rows += sorted(rows, key=rows.__getitem__)
        return arranged

    @cached_property
    def highlighted(self) -> set[Row]:
        """The rows of the user's own runs, if they stand among shipped ones."""
        cells = [cell for own in self.cells.values() for cell in own.items()]
        own = {row for row, group in cells if not group.first.is_shipped}
        return own if len(own) < len(self.rows) else set()

    def baseline(self, cell: Contender) -> Contender | None:
        """Return what a cell is tested against: with the same kind of network, if there is one."""
        found = self._baselines[cell.column.either_network]
        return min(found, key=lambda other: other.column != cell.column, default=None)

    @cached_property
    def _baselines(self) -> dict[Column, list[Contender]]:
        tasks = self.tasks.items()
        return {task: [c for c in cells if c.group in self.baselines] for task, cells in tasks}

    @cached_property
    def tasks(self) -> dict[Column, list[Contender]]:
        """The cells of each task in the order of the rows, by `Column.either_network`."""
        places = {row: place for place, row in enumerate(self.rows)}
        cells = [Contender(row, c, g) for c, own in self.cells.items() for row, g in own.items()]
        tasks = _grouped(cells, lambda cell: cell.column.either_network)
        return {task: sorted(own, key=lambda c: places[c.row]) for task, own in tasks.items()}

    def sign(self, column: Column) -> int:
        """Return the factor, 1 or -1, that makes a lower score the better one in this column."""
        groups = (cell.group for cell in self.tasks[column.either_network])
        return -1 if any(r.prefers_higher for group in groups for r in group.records) else 1

    def unit(self, column: Column) -> str:
        return unit_of(column.metric, self.tasks[column.either_network][0].group.first.unit)

    def references(self, column: Column) -> dict[str, float]:
        """Return the scores of chance and the like on this column's data, where a run has them."""
        return self._references[column.either_network]

    @cached_property
    def _references(self) -> dict[Column, dict[str, float]]:
        return {
            task: {k: v for cell in cells for k, v in cell.group.references(task.metric).items()}
            for task, cells in self.tasks.items()
        }

    def is_at_chance(self, cell: Contender) -> bool:
        """Return whether the mean test score is worse than chance, or too near to tell from it.

        Near is within 2 % of chance. For a percentage it is within 2 points, or two standard
        errors of guessing on the test split if that is more, but at most half of the way to 100.
        """
        if (chance := self.references(cell.column).get("chance")) is None:
            return False
        near = _NEAR_CHANCE * abs(chance)
        if self.unit(cell.column) == "%":
            targets = sum(run.test_targets for run in cell.group.first.runs) or math.inf
            near = max(100 * _NEAR_CHANCE, 2 * math.sqrt(abs(chance * (100 - chance)) / targets))
            near = min(near, (100 - chance) / 2)
        return self.sign(cell.column) * (chance - cell.group.mean("test")) <= near

    def precedence(self, cell: Contender) -> tuple[bool, float]:
        """Return a sort key: highlighted rows first, then the best on validation."""
        return cell.row not in self.highlighted, self.sign(cell.column) * cell.group.mean("valid")

    def best(self, column: Column, count: int) -> dict[Row, Group]:
        """Return the first `count` rows by `precedence`."""
        cells = (Contender(row, column, group) for row, group in self.cells[column].items())
        return {cell.row: cell.group for cell in sorted(cells, key=self.precedence)[:count]}

    @cached_property
    def ranks(self) -> dict[Column, dict[Row, float]]:
        """Ranks by mean test score, from 1, in columns of several rows. Ties are averaged.

        Rows at chance tie for the last places, and a column of such rows alone has no ranks.
        """
        ranks = {}
        for column, cells in self.cells.items():
            sign = self.sign(column)
            scores = {
                row: math.inf
                if self.is_at_chance(Contender(row, column, group))
                else sign * group.rounded_test
                for row, group in cells.items()
            }
            if len(order := sorted(scores.values())) > 1 and order[0] < math.inf:
                ranks[column] = {
                    row: (bisect.bisect_left(order, score) + 1 + bisect.bisect(order, score)) / 2
                    for row, score in scores.items()
                }
        return ranks


def leading_kind(record: Record) -> str | None:
    """Return the first kind in which the run's method is not the default one, or None."""
    methods = record.methods
    return next(
        (k for k in METHOD_KINDS if methods.get(k) not in (None, DEFAULT_METHODS.get(k))), None
    )


def method_name(record: Record) -> str:
    names = [n for k, n in record.methods.items() if k == "neuron" or n != DEFAULT_METHODS.get(k)]
    name = " + ".join(names or record.methods.values())
    return f"{name} [{record.label}]" if record.label else name


def task_name(record: Record) -> str:
    """Return the data set's name if the task can read many, or else the task's name."""
    config = record.config
    return str(config.options.get(config.task, {}).get("dataset") or config.task)


def settings_of(record: Record) -> dict[str, Any]:
    """Return the settings that may change a score, except the seed and the task's options."""
    config = record.config
    keys = {k: v for k, v in (config.model_extra or {}).items() if k not in IGNORED_KEYS}
    keys |= {key: value for key, value in LATER_KEYS.items() if key not in keys}
    if start := (record.model_extra or {}).get("init_from"):  # Other weights may lie at one path.
        keys["init_digest"] = start["digest"][:_DIGEST_CHARACTERS]
    options = {
        f"{owner}.{key}": value
        for owner, own in config.options.items()
        if owner != config.task
        for key, value in own.items()
    }
    return keys | options | record.methods


def _code_digests(record: Record) -> dict[str, str]:
    code = {"code": record.source or "unknown"}
    if task := record.plugin_sources.get(record.config.task):
        code["task_code"] = task
    return {key: digest[:_DIGEST_CHARACTERS] for key, digest in code.items()}


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Any, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _hashable(facts: Facts) -> frozenset[tuple[str, str]]:
    return frozenset((key, as_typed(value)) for key, value in facts.items())


def _group_by_facts(
    records: Iterable[Record], facts_of: Callable[[Record], Facts]
) -> list[tuple[Facts, list[Record]]]:
    groups = _grouped(records, lambda record: _hashable(facts_of(record)))
    return [(facts_of(members[0]), members) for members in groups.values()]


def _differing_keys(variants: Sequence[tuple[Facts, Any]]) -> set[str]:
    first, *others = (_hashable(facts) for facts, _ in variants)
    return {key for other in others for key, _ in first ^ other}


def _label(facts: Facts, keys: set[str]) -> str:
    return ", ".join(f"{key}={as_typed(value)}" for key, value in facts.items() if key in keys)


def _row_order(facts: Facts, keys: set[str]) -> list[tuple[Any, ...]]:
    """Return a sort key that orders numbers by value, in lists too, so that 9 comes before 10."""
    return [
        (key, 0, item) if isinstance(item, int | float) else (key, 1, as_typed(item))
        for key, value in facts.items()
        if key in keys
        for item in (value if isinstance(value, list | tuple) else [value])
    ]


def _columns(records: Sequence[Record]) -> list[Column]:
    """Return each record's column. Runs share one only if their data and task options match."""
    found = {}
    for name, runs in _grouped(records, task_name).items():
        variants = _group_by_facts(runs, _task_facts)
        keys = _differing_keys(variants) - {"steps", "metric"}
        # A title names the data's hash or the `steps` option only if it would be ambiguous without.
        for optional in ("data", "task.steps"):
            titles = Counter(
                (facts["steps"], facts["metric"], _label(facts, keys - {optional}))
                for facts, _ in variants
            )
            if max(titles.values()) == 1:
                keys.discard(optional)
        for facts, members in variants:
            variant = _label(facts, keys)
            for r in members:
                found[id(r)] = Column(name, r.data.steps, variant, r.metric, r.config.recurrent)
    return [found[id(record)] for record in records]


def _task_facts(record: Record) -> Facts:
    config = record.config
    options = dict(config.options.get(config.task, {}))
    if options.pop("dataset", None):
        options.pop("path", None)  # The hash identifies the data, wherever the file lies.
    return {
        "task": config.task,
        "task.steps": options.pop("steps", None),
        **options,
        **({"folds": config.folds} if config.folds > 1 else {}),
        **({"fold": config.fold} if config.fold else {}),
        **({"shuffle_steps": True} if config.shuffle_steps else {}),
        "steps": record.data.steps,
        "metric": record.metric,
        "data": record.data.hash[:_DIGEST_CHARACTERS],
    }


def _variants(records: Sequence[Record]) -> list[tuple[Facts, list[Record]]]:
    """Split one method's runs in one column into the groups that may be averaged."""
    variants = []
    for facts, members in _group_by_facts(records, lambda r: settings_of(r) | _code_digests(r)):
        if members[0].source or not _code_was_edited(members):
            variants.append((facts, members))
        else:  # The code changed, and these runs do not record which version each one used.
            variants += [
                (dict(facts, run=run), own) for run, own in _grouped(members, _run_hash).items()
            ]
    return variants


def _run_hash(record: Record) -> str:
    """Return the hash that ends the run's folder name, or the origin if it has no folder."""
    return record.folder.name.rpartition("-")[2] if record.folder else record.origin


def _code_was_edited(records: Sequence[Record]) -> bool:
    """Return whether runs with equal settings differ in hash and score: a sign of edited code."""
    repeats = _grouped(records, lambda record: record.config.model_dump_json())
    return any(
        len({_run_hash(r) for r in runs}) > 1 and len({(r.valid, r.test) for r in runs}) > 1
        for runs in repeats.values()
    )


def _each_seed_once(records: Sequence[Record], problems: list[str]) -> list[Record]:
    """Keep one run for each seed, chosen by path and never by score."""
    kept: dict[int, Record] = {}
    for record in sorted(records, key=lambda r: (r.config.seed, r.folder is None, r.origin)):
        seed = record.config.seed
        if (first := kept.setdefault(seed, record)) is not record:
            problems.append(f"{record.origin} repeats seed {seed} of {first.origin}.")
    return list(kept.values())


def _column_order(column: Column) -> tuple[Any, ...]:
    return column.task, column.steps or 0, column.variant, column.metric, column.recurrent


def _method_order(record: Record) -> tuple[bool, int, str]:
    """Return a sort key: the user's runs first, and the default methods before each kind's."""
    kind = leading_kind(record)
    return record.is_shipped, METHOD_KINDS.index(kind) if kind else -1, method_name(record)
