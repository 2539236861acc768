"""A task from a reader of users' files."""

import math
import threading
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

import pydantic

from ..base.errors import UserError
from ..contracts.path_task import PathTask
from ..contracts.task import Task
from ..data.batches import Data
from ..data.recordings import Reading, Recordings
from ..data.schema import ObjectiveName, Schema
from ..plugin.component import option
from .cutting import Windowing, WindowLabel, cut_to_predict
from .folds import SplittingTask
from .pipeline import WINDOWS, build_data
from .prior import Prior
from .splitting import SplitBy, Splitting

Names = str | int | tuple[str | int, ...]
"""A list, or text with commas between the names."""
_UPDATES = 600
_FEWEST_EPOCHS, _MOST_EPOCHS = 20, 500
_BATCHES_PER_EPOCH = 32
_SMALLEST_BATCH, _LARGEST_BATCH = 16, 256
_KEPT_READINGS, _KEPT_SPLITS = 4, 2
_SOUND_ENCODER = "log-mel"
_AFTER_READING = frozenset(
    {"dataset", "window", "stride", "horizon", "window_label", "split", "split_by", "test_groups"}
    | {"train_size", "valid_size", "test_size", "data_seed"}
)


@dataclass
class _Read:
    """Recordings, the state of the files that they came from, and the latest data made of them."""

    recordings: Recordings
    versions: list[Any]
    data: dict[str, Data] = field(default_factory=dict)


_kept: dict[Any, _Read] = {}
"""Every run of a command asks for the same files, several times."""
_lock = threading.RLock()


class ReaderTask(PathTask, SplittingTask):
    """Base of tasks that read a file format. A subclass defines `claims` and `recordings`.

    The core then numbers the classes, cuts windows, draws splits that do not leak, scales and pads,
    all by the options below. docs/own-data.md describes them.
    """

    training: ClassVar[Mapping[str, Any]] = {
        "lr": 0.03,
        "schedule": "cosine",
        "grad_clip": 1.0,
        "hidden": (128, 128),
        "readout": "mean",
    }

    objective: Literal["auto", ObjectiveName] = option(
        "auto",
        "What is predicted; by default what the file holds, or with horizon a forecast",
        legacy="classify",
    )
    label_column: Names = option("", "The label or targets: names, numbers from 1, first or last")
    input_columns: Names = option("", "The inputs; by default the columns that hold signals")
    sample_columns: Names = option("", "The columns that together tell the recordings apart")
    time_column: str | int = option("", "The column that orders a recording's rows")
    group_column: str | int = option("", "The column of subjects, each of which stays in one part")
    window: int | None = option(None, "Steps of a sample; by default a whole recording", gt=0)
    stride: int | None = option(
        None, "Steps between windows' starts; by default window, or 1 for a forecast", gt=0
    )
    horizon: int | None = option(None, "Steps that a forecast predicts after a window", gt=0)
    window_label: WindowLabel = option(
        "auto", "Where labels vary: windows of a constant label, the last step's, or each step's"
    )
    split_by: SplitBy = option(
        "auto", "What the parts that are held out consist of", legacy="recording"
    )
    split: tuple[Annotated[float, pydantic.Field(gt=0)], ...] = option(
        (), "The shares of train, valid and test, or by time their steps"
    )
    test_groups: Names = option("", "The groups that make the test part")
    train_size: int | None = option(None, "Training samples; by default all", gt=0)
    valid_size: int | None = option(
        None, "Validation samples; by default their file's, or a fifth of the rest", gt=0
    )
    test_size: int | None = option(
        None, "Test samples; by default their file's, or a fifth of all", gt=0
    )
    data_seed: int = option(0, "Seed of the split, which the run's seed leaves alone", ge=0)

    @abstractmethod
    def recordings(self, path: Path, reading: Reading) -> Recordings:
        """Read the file or folder as `reading` asks. Raises `UserError` for a bad file."""

    def sources(self, path: Path) -> Iterable[Path]:
        """Return the files that `recordings` reads. It is called again once one has changed."""
        return sorted(path.rglob("*")) if path.is_dir() else [path]

    def read(self, path: Path, schema: Schema) -> Recordings:
        reading = replace(self._reading(), schema=schema)
        windowing = Windowing(**schema.layout.get(WINDOWS, {}))
        return cut_to_predict(self.recordings(path, reading), windowing)

    prior = Prior()
    """The data behind the run's first weights. A run sets it from `init_from`."""

    def methods_for_data(self) -> Sequence[str]:
        data = self._data()
        assert data.target is not None and data.schema is not None
        if data.target.per_step or data.target.horizon:
            return ["fir" if data.target.horizon else "chrono"]
        is_spikes = data.scaling is None
        return ["adlif" if is_spikes or data.schema.sample_rate else "bank"]

    def training_for_data(self) -> Mapping[str, Any]:
        data = self._data()
        count, is_sound = len(data.train), data.schema and data.schema.sample_rate
        wanted = min(max(count // _BATCHES_PER_EPOCH, _SMALLEST_BATCH), _LARGEST_BATCH)
        batches = math.ceil(count / wanted)
        return {
            # Batches of equal size: a last batch of one or two samples would upset a batch norm.
            "batch_size": math.ceil(count / batches),
            "epochs": min(max(math.ceil(_UPDATES / batches), _FEWEST_EPOCHS), _MOST_EPOCHS),
            **({"encoder": _SOUND_ENCODER} if is_sound else {}),
        }

    def load(self, data_dir: Path) -> Data:
        return self._data()

    def _reading(self) -> Reading:
        implied: ObjectiveName | None = "forecast" if self.horizon else None
        return Reading(
            implied if self.objective == "auto" else self.objective,
            _names(self.label_column),
            _names(self.input_columns),
            _names(self.sample_columns),
            str(self.time_column).strip(),
            str(self.group_column).strip(),
            windowed=bool(self.window),
        )

    def _data(self) -> Data:
        if not self.path:
            raise UserError(f"{self.name} reads your own data: name them with --task PATH.")
        windowing = Windowing(self.window, self.stride, self.horizon, self.window_label)
        groups = _names(self.test_groups)
        splitting = Splitting(self.split_by, self.split, groups, bool(self.group_column))
        plan = windowing, splitting, self._wanted(splitting.shares()), self.prior
        with _lock:
            read = self._read(Path(self.path))
            if repr(plan) not in read.data:
                try:
                    data = build_data(read.recordings, *plan)
                except UserError as error:
                    names_a_file = str(Path(self.path).parent) in str(error)
                    raise error if names_a_file else UserError(f"{self.path}: {error}") from None
                _keep(read.data, repr(plan), data, _KEPT_SPLITS)
            return read.data[repr(plan)]

    def _read(self, path: Path) -> _Read:
        reading = self._reading()
        names = self.options.model_fields.keys() - Task.options.model_fields - _AFTER_READING
        key = type(self), reading, repr([getattr(self, name) for name in sorted(names)])
        versions, read = _versions(self.sources(path)), _kept.get(key)
        if read is None or read.versions != versions + _versions(read.recordings.sources):
            found = self.recordings(path, reading)
            if found.targets is None or not len(found.places):
                raise UserError(f"{path} has no labels to learn. Add them, or set a horizon.")
            read = _Read(found, versions + _versions(found.sources))
            _keep(_kept, key, read, _KEPT_READINGS)
        return read


def _names(value: Names) -> tuple[str, ...]:
    given = value if isinstance(value, tuple) else str(value).split(",")
    return tuple(filter(None, (str(name).strip() for name in given)))


def _versions(files: Iterable[Path]) -> list[Any]:
    # Copying tools can restore a file's modification time, but not its change time.
    found = [(file, file.stat()) for file in files if file.exists()]
    return [(file, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in found]


def _keep(cache: dict[Any, Any], key: Any, value: Any, most: int) -> None:
    cache[key] = value
    if len(cache) > most:
        del cache[next(iter(cache))]
