"""Sorts runs into rows (methods) and columns (tasks and networks), with seeds together."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeVar

from ..plugin.options import as_typed
from ..plugin.ownership import DEFAULT_METHODS, METHOD_KINDS
from .records import Record

Facts = Mapping[str, Any]
T = TypeVar("T")

_NO_DIFFERENCE = ("backend", "device", "cuda_graph", "plugins")
_DIGEST_CHARACTERS = 8


class Summary(NamedTuple):
    mean: float
    deviation: float | None
    """The sample standard deviation, which one seed does not have."""
    seeds: int


class Row(NamedTuple):
    method: str
    variant: str
    """How it differs from the other rows of its method."""

    def __str__(self) -> str:
        return f"{self.method} ({self.variant})" if self.variant else self.method


class Column(NamedTuple):
    task: str
    steps: int | None
    variant: str
    """How it differs, but for its steps, from the other columns of its task."""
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


@dataclass
class Group:
    """Runs that differ only in seed, backend and device. No seed is there twice."""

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


class Comparison:
    def __init__(self, records: Sequence[Record], problems: list[str]) -> None:
        """`problems` gains a line for each run that repeats another's seed."""
        columns = _columns(records)
        self.cells: dict[Column, dict[Row, Group]] = {
            column: {} for column in sorted(set(columns), key=_column_order)
        }
        self.rows: list[Row] = []
        placed = sorted(zip(columns, records, strict=True), key=lambda p: _method_order(p[1]))
        for method, runs in _grouped(placed, lambda pair: method_name(pair[1])).items():
            by_column = _grouped(runs, lambda pair: pair[0])
            variants = {c: _variants([r for _, r in own]) for c, own in by_column.items()}
            differing = {key for own in variants.values() for key in _differing(own)}
            rows = {}
            for column, own in variants.items():
                for facts, members in own:
                    row = Row(method, _told(facts, differing))
                    rows[row] = _natural(facts, differing)
                    self.cells[column][row] = Group(_each_seed_once(members, problems))
            self.rows += sorted(rows, key=rows.__getitem__)

    def sign(self, column: Column) -> int:
        """What makes a lower number the better one."""
        groups = self.cells[column].values()
        return -1 if any(r.prefers_higher for group in groups for r in group.records) else 1

    def best(self, column: Column, count: int) -> dict[Row, Group]:
        """The rows with the best validation scores, the best first."""
        sign, cells = self.sign(column), self.cells[column].items()
        return dict(sorted(cells, key=lambda cell: sign * cell[1].mean("valid"))[:count])

    @cached_property
    def ranks(self) -> dict[Column, dict[Row, float]]:
        """By mean test score, from 1, in the columns with a contest. Ties share their places."""
        ranks = {}
        for column, cells in self.cells.items():
            sign = self.sign(column)
            # Rounded, so that the order of a sum breaks no tie.
            scores = {row: round(sign * group.mean("test"), 9) for row, group in cells.items()}
            places = _grouped(enumerate(sorted(scores.values()), 1), lambda pair: pair[1])
            shared = {score: (tied[0][0] + tied[-1][0]) / 2 for score, tied in places.items()}
            if len(scores) > 1:
                ranks[column] = {row: shared[score] for row, score in scores.items()}
        return ranks


def leading_kind(record: Record) -> str | None:
    """The first kind of which the run has another method than the default."""
    methods = record.methods
    return next(
        (k for k in METHOD_KINDS if methods.get(k) not in (None, DEFAULT_METHODS.get(k))), None
    )


def method_name(record: Record) -> str:
    names = [n for k, n in record.methods.items() if k == "neuron" or n != DEFAULT_METHODS.get(k)]
    name = " + ".join(names or record.methods.values())
    return f"{name} [{record.label}]" if record.label else name


def task_name(record: Record) -> str:
    """The name of the data set, where one task reads many."""
    config = record.config
    return str(config.options.get(config.task, {}).get("dataset") or config.task)


def settings_of(record: Record) -> dict[str, Any]:
    """All that is not the task's and may change a score, but for the seed and the code."""
    config = record.config
    keys = {k: v for k, v in (config.model_extra or {}).items() if k not in _NO_DIFFERENCE}
    options = {
        f"{owner}.{key}": value
        for owner, own in config.options.items()
        if owner != config.task
        for key, value in own.items()
    }
    return keys | options | record.methods


def _code_of(record: Record) -> dict[str, str]:
    code = {"code": record.source or "unknown"}
    if task := record.plugin_sources.get(record.config.task):
        code["task_code"] = task
    return {key: digest[:_DIGEST_CHARACTERS] for key, digest in code.items()}


def _grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> dict[Any, list[T]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return groups


def _typed(facts: Facts) -> frozenset[tuple[str, str]]:
    return frozenset((key, as_typed(value)) for key, value in facts.items())


def _alike(described: Iterable[tuple[Facts, Record]]) -> list[tuple[Facts, list[Record]]]:
    groups = _grouped(described, lambda pair: _typed(pair[0]))
    return [(pairs[0][0], [record for _, record in pairs]) for pairs in groups.values()]


def _differing(variants: Sequence[tuple[Facts, Any]]) -> set[str]:
    first, *others = (_typed(facts) for facts, _ in variants)
    return {key for other in others for key, _ in first ^ other}


def _told(facts: Facts, keys: set[str]) -> str:
    return ", ".join(f"{key}={as_typed(value)}" for key, value in facts.items() if key in keys)


def _natural(facts: Facts, keys: set[str]) -> list[tuple[Any, ...]]:
    """An order in which 9 comes before 10."""
    values = ((key, value) for key, value in facts.items() if key in keys)
    return [(k, 0, v) if isinstance(v, int | float) else (k, 1, as_typed(v)) for k, v in values]


def _columns(records: Sequence[Record]) -> list[Column]:
    """Each record's column. Runs share one only if they had the same data and task options."""
    found = {}
    for name, runs in _grouped(records, task_name).items():
        variants = _alike((_task_facts(record), record) for record in runs)
        keys = _differing(variants) - {"steps", "metric"}
        # The hash and the length speak only where the options, which are plainer, do not.
        for quiet in ("data", "task.steps"):
            rest = Counter(
                (facts["steps"], facts["metric"], _told(facts, keys - {quiet}))
                for facts, _ in variants
            )
            if max(rest.values()) == 1:
                keys.discard(quiet)
        for facts, members in variants:
            variant = _told(facts, keys)
            for r in members:
                found[id(r)] = Column(name, r.data.steps, variant, r.metric, r.config.recurrent)
    return [found[id(record)] for record in records]


def _task_facts(record: Record) -> Facts:
    options = dict(record.config.options.get(record.config.task, {}))
    if options.pop("dataset", None):
        options.pop("path", None)  # The hash tells whether they are the same data.
    return {
        "task": record.config.task,
        "task.steps": options.pop("steps", None),
        **options,
        "steps": record.data.steps,
        "metric": record.metric,
        "data": record.data.hash[:_DIGEST_CHARACTERS],
    }


def _variants(records: Sequence[Record]) -> list[tuple[Facts, list[Record]]]:
    variants = []
    for facts, members in _alike((settings_of(r) | _code_of(r), r) for r in records):
        if members[0].source or not _shows_an_edit(members):
            variants.append((facts, members))
        else:  # Which seeds ran on which code was not stored, so none may be averaged.
            variants += _alike(({**facts, "run": _run_name(r)}, r) for r in members)
    return variants


def _run_name(record: Record) -> str:
    """The hash that ends a folder's name."""
    return record.folder.name.rpartition("-")[2] if record.folder else record.origin


def _shows_an_edit(records: Sequence[Record]) -> bool:
    """Whether the same settings, seed, backend and device gave runs of different identities."""
    repeats = _grouped(records, lambda record: record.config.model_dump_json())
    return any(
        len({_run_name(r) for r in runs}) > 1 and len({(r.valid, r.test) for r in runs}) > 1
        for runs in repeats.values()
    )


def _each_seed_once(records: Sequence[Record], problems: list[str]) -> list[Record]:
    """Which of two runs counts never depends on their scores."""
    kept: dict[int, Record] = {}
    for record in sorted(records, key=lambda r: (r.config.seed, r.folder is None, r.origin)):
        seed = record.config.seed
        if (first := kept.setdefault(seed, record)) is not record:
            problems.append(f"{record.origin} repeats seed {seed} of {first.origin}.")
    return list(kept.values())


def _column_order(column: Column) -> tuple[Any, ...]:
    return column.task, column.steps or 0, column.variant, column.metric, column.recurrent


def _method_order(record: Record) -> tuple[int, str]:
    """The default methods first, then kind by kind."""
    kind = leading_kind(record)
    return METHOD_KINDS.index(kind) if kind else -1, method_name(record)
