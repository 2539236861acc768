"""Reads and validates the results that a report compares, from folders, files or mappings."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import pydantic
from pydantic import FiniteFloat, NonNegativeInt

from ..base.checkpoints import check_format
from ..base.errors import UserError
from ..runs.store.results import REFERENCES, RESULT_FILE, finished_runs

Source = str | os.PathLike[str] | Mapping[str, Any]
"""A folder with runs, a file with one `result.json` object a line, or one such object."""
RawResult = tuple[Mapping[str, Any], str, Path | None]
"""A result's content, where it came from, and its folder."""
IGNORED_KEYS = ("backend", "device", "cuda_graph", "plugins")
"""Runs that differ only in these are the same run."""


class Config(pydantic.BaseModel, extra="allow"):
    task: str
    seed: int
    recurrent: bool = False
    folds: int = 1
    fold: int = 0
    shuffle_steps: bool = False
    options: dict[str, dict[str, Any]] = {}


class Energy(pydantic.BaseModel, extra="allow"):
    nj_per_step: FiniteFloat | None = None
    uncounted: list[str] = []


class DataFacts(pydantic.BaseModel):
    hash: str = ""
    steps: int | None = None
    sizes: dict[str, int] = {}
    caveat: str = ""


class Published(pydantic.BaseModel):
    study: str
    table: str
    value: FiniteFloat
    statistic: str = "test"
    inferred: bool = False
    caveat: str = ""
    remarks: list[str] = []


class MetricKind(pydantic.BaseModel):
    higher_is_better: bool
    unit: str = ""


class Confusion(pydantic.BaseModel):
    rows: list[str] = pydantic.Field(min_length=1)
    columns: list[str] = pydantic.Field(min_length=1)
    counts: list[list[NonNegativeInt]]

    @pydantic.model_validator(mode="after")
    def _is_a_table(self) -> Self:
        _require_shape(self.counts, len(self.rows), len(self.columns))
        return self


class TruthGrid(pydantic.BaseModel):
    name: str
    range: tuple[FiniteFloat, FiniteFloat]
    counts: list[list[NonNegativeInt]] = pydantic.Field(min_length=1)

    @pydantic.model_validator(mode="after")
    def _is_square(self) -> Self:
        _require_shape(self.counts, len(self.counts), len(self.counts))
        return self


def _require_shape(counts: list[list[int]], rows: int, columns: int) -> None:
    if [len(row) for row in counts] != [columns] * rows:
        raise ValueError(f"expected {rows} rows of {columns} counts")


class Record(pydantic.BaseModel, extra="allow"):
    """The content of `result.json`. Entries that a record may omit have defaults."""

    config: Config
    methods: dict[str, str] = pydantic.Field(min_length=1)
    metric: str
    valid: FiniteFloat
    test: FiniteFloat
    test_best: FiniteFloat | None = None
    higher_is_better: bool | None = None
    unit: str | None = None
    chance: FiniteFloat | None = None
    metrics: dict[str, FiniteFloat | None] = {}
    chance_metrics: dict[str, FiniteFloat] = {}
    last_value_metrics: dict[str, FiniteFloat] = {}
    metric_kinds: dict[str, MetricKind] = {}
    confusion: Confusion | None = None
    against_truth: list[TruthGrid] = []
    parameters: int | None = None
    backends: dict[str, str | None] = {}
    energy: Energy = Energy()
    data: DataFacts = DataFacts()
    published: Published | None = None
    warnings: list[str] = []
    source: str = ""
    plugin_sources: dict[str, str] = {}
    label: str = ""
    """If set, the record gets a row of its own, named `methods [label]`."""
    is_shipped: bool = False
    """True for a result that comes with an installed study."""
    origin: str
    """The folder, or the file and line, that the record came from."""
    folder: Path | None
    fold_records: list["Record"] = []
    """The runs of a cross-validation, if this record is their mean."""

    @property
    def runs(self) -> list["Record"]:
        return self.fold_records or [self]

    def number(self, path: str) -> float | None:
        """Return the number at a dotted path such as `energy.nj_per_step`, or None."""
        value: Any = self
        for key in path.split("."):
            value = value.get(key) if isinstance(value, dict) else getattr(value, key, None)
        return value if isinstance(value, int | float) else None

    @property
    def test_targets(self) -> int:
        """How many predictions the test score rests on, or 0 if the run does not say."""
        counted = sum(self.confusion.counts[0]) if self.confusion else 0
        if self.confusion and self.confusion.rows == self.confusion.columns:
            counted = sum(map(sum, self.confusion.counts))
        return counted or self.data.sizes.get("test", 0)

    @property
    def run_name(self) -> str:
        """What tells this run from the others that are averaged with it."""
        config = self.config
        folds = f", fold {config.fold}" if config.fold else ", all folds" * (config.folds > 1)
        return f"seed {config.seed}{folds}"

    def reference(self, name: str, metric: str) -> float | None:
        """Return the test score of one of `REFERENCES`, such as "chance", if the run has it."""
        if (name, metric) == ("chance", self.metric):
            return self.chance
        return getattr(self, REFERENCES[name]).get(metric)

    @property
    def prefers_higher(self) -> bool:
        if self.higher_is_better is not None:
            return self.higher_is_better
        return self.metric == "accuracy" or (self.test_best or self.test) > self.test


def read_records(sources: Iterable[Source], problems: list[str]) -> list[Record]:
    """Return the valid records of `sources`, and add a line to `problems` for each other one."""
    records = []
    for content, origin, folder in _raw_results(list(sources), problems):
        try:
            records.append(Record.model_validate({**content, "origin": origin, "folder": folder}))
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            where = ".".join(map(str, first["loc"]))
            problems.append(f"{origin} has no usable result: {where}: {first['msg']}.")
    return records


def _each_run(content: Mapping[str, Any], origin: str) -> Iterator[RawResult]:
    """Yield a result, or those of its folds if it is the mean of a cross-validation."""
    folds = content.get("folds")
    is_mean = isinstance(folds, list) and all(isinstance(fold, Mapping) for fold in folds)
    for run in folds if is_mean and folds else [content]:
        folder = getattr(run, "folder", None)
        yield run, str(folder or origin), folder


def _raw_results(sources: list[Source], problems: list[str]) -> Iterator[RawResult]:
    folders = []
    for number, source in enumerate(sources, 1):
        if isinstance(source, Mapping):
            yield from _each_run(source, f"record {number}")
        elif (path := Path(source)).is_dir():
            folders.append(path)
        elif path.name == RESULT_FILE:
            folders.append(path.parent)
        else:
            yield from _json_lines(path, problems)
    for result in finished_runs(folders, problems):
        yield result, str(result.folder), result.folder


def _json_lines(path: Path, problems: list[str]) -> Iterator[RawResult]:
    try:
        lines = path.read_text(encoding="utf-8-sig").split("\n")
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"Cannot read {path}: {getattr(error, 'strerror', 'it is not UTF-8 text')}. "
            "Pass the `--out` folder of your runs, or a file with the lines of `ntb run --json`."
        ) from None
    for number, line in enumerate(lines, 1):
        origin = f"{path}, line {number}"
        try:
            if line.strip():
                check_format(content := json.loads(line), origin)
                yield from _each_run(content, origin)
        except json.JSONDecodeError as error:
            problems.append(f"{origin} is not one JSON object on one line: {error.msg}.")
        except UserError as error:
            problems.append(str(error))
