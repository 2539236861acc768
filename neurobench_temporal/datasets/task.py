"""A task from PyTorch-style data sets."""

import functools
import hashlib
import math
from abc import abstractmethod
from collections.abc import Collection, Mapping, Sized
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from ..base.errors import UserError
from ..base.sources import CORE_DIGEST
from ..contracts.task import Task
from ..data.batches import Data
from ..plugin.component import code_digest, option
from . import events
from .cache import CachedSamples, Entry, Survey, survey
from .samples import PICTURE_AXES, Samples
from .split import StreamedSplit, seeded

_HELD_OUT = {"test": (0.2, math.inf), "valid": (0.1, 5_000)}
"""For a missing split: the share of the training set that it takes, and its largest size."""


@dataclass(frozen=True)
class Datasets:
    """The data sets that `DatasetTask.datasets` returns.

    Each has a length and items `(inputs, label)`. A missing `test` or `valid` is held out of
    `train`: a fifth for testing, and a tenth of the rest, at most 5,000, for validation.
    """

    train: Any
    test: Any = None
    _: KW_ONLY
    valid: Any = None
    sources: Collection[Path] = ()
    """All files that the items come from. If given, items are made once and cached on disk."""
    caveat: str = ""
    """Why a score on these data cannot be compared with a published one, if it cannot."""


class DatasetTask(Task):
    """Base of tasks made from PyTorch-style data sets. A subclass defines `datasets`.

    An item's inputs are a sequence [T], [T, F] or [T, C, H, W], a picture (PIL or [C, H, W]), or
    tonic's events. Its label is a whole number or a word. A bad item raises `UserError`.
    """

    classes: ClassVar[int | None] = None
    """If given, labels count from 0 and stay below it. If not, each distinct label is a class."""

    steps: int = option(20, "Steps that a picture is shown or events are cut into", gt=0, le=10_000)
    train_size: int | None = option(None, "Training samples; by default all", gt=0)
    valid_size: int | None = option(None, "Validation samples; by default all, or a tenth", gt=0)
    test_size: int | None = option(None, "Test samples; by default all", gt=0)
    data_seed: int = option(0, "Seed of what is held out, and of subsets", ge=0)

    @abstractmethod
    def datasets(self, data_dir: Path) -> Datasets:
        """Return `ntb.Datasets(train, test)`, which must depend on the task's options alone."""

    def transform(self, inputs: Tensor, training: bool) -> Tensor:
        """Scale or augment one sample, keeping its shape. Runs at each use, after the cache."""
        return inputs

    def load(self, data_dir: Path) -> Data:
        with seeded(0), events.tallied() as binned:
            sets = self.datasets(data_dir)
            if not isinstance(sets, Datasets):
                raise UserError(f"{self.name}: datasets must return ntb.Datasets(train, test).")
            chosen, is_whole = _draw_splits(self, sets)
            stores, surveys = _survey_splits(self, chosen, sets.sources)
        first = surveys["train"].entries[0]
        for name, samples in chosen.items():
            _check_entries(self, samples, surveys[name].entries, first)
        entries = [entry for found in surveys.values() for entry in found.entries]
        class_of = _number_classes(self, entries)
        train, valid, test = (
            StreamedSplit(
                stores[name],
                surveys[name].digest,
                class_of,
                functools.partial(self.transform, training=name == "train"),
                self.steps,
            )
            for name in ("train", "valid", "test")
        )
        is_picture = len(first.shape) == PICTURE_AXES
        step = _step_shape(first)
        subset = "" if is_whole else "The run uses a subset of the samples."
        return Data(
            train,
            valid,
            test,
            features=math.prod(step),
            classes=len(class_of),
            steps=self.steps if is_picture else max(entry.shape[0] for entry in entries),
            frame=(step[0], step[1], step[2]) if len(step) == PICTURE_AXES else None,
            caveat=f"{sets.caveat} {subset}".strip(),
            warnings=tuple(events.remarks(binned)),
        )


def _draw_splits(task: DatasetTask, sets: Datasets) -> tuple[dict[str, Samples], bool]:
    """Return each split's samples, and whether the splits use every sample."""
    given = {n: s for n in ("train", "valid", "test") if (s := getattr(sets, n)) is not None}
    left = {}
    for name, dataset in given.items():
        if not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
            raise UserError(f"{task.name}: the {name} set cannot be indexed. Make it a list.")
        left[name] = np.random.default_rng(task.data_seed).permutation(len(dataset))
    chosen = {}
    for name in ("test", "valid", "train"):
        source = name if name in given else "train"
        available = len(left[source])
        share, most = (1, math.inf) if name in given else _HELD_OUT[name]
        asked = getattr(task, f"{name}_size")
        count = asked or max(1, int(min(most, share * available)))
        if count > available:
            raise UserError(
                f"{task.name} has {available:,} samples left for the {name} split"
                + (f", and {name}_size is {asked:,}." if asked else ".")
            )
        taken, left[source] = np.split(left[source], [count])
        chosen[name] = Samples(
            given[source],
            sorted(taken.tolist()),
            f"{task.name}'s {source} set",
            task.steps,
            task.per_step,
        )
    return chosen, not any(map(len, left.values()))


def _survey_splits(
    task: DatasetTask, chosen: Mapping[str, Samples], sources: Collection[Path]
) -> tuple[Mapping[str, Samples | CachedSamples], dict[str, Survey]]:
    if not sources:
        return chosen, {name: survey(samples) for name, samples in chosen.items()}
    digest, cached = _frames_digest(task, sources), {}
    for name, samples in chosen.items():
        key = hashlib.sha256(repr((digest, name, samples.indices)).encode()).hexdigest()
        cached[name] = CachedSamples(samples, key[:32])
    return cached, {name: store.survey for name, store in cached.items()}


def _frames_digest(task: DatasetTask, sources: Collection[Path]) -> str:
    """Return a digest of what determines the items: the source files, options and code."""
    files = []
    for path in sorted({Path(source).absolute() for source in sources}):
        if not path.is_file():
            raise UserError(f"{task.name} names {path} as a source, and that is no file.")
        status = path.stat()
        # Copying tools can restore a file's modification time, but not its change time.
        files.append((str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    names = task.options.model_fields.keys() - Task.options.model_fields
    options = {name: getattr(task, name) for name in sorted(names)}
    code = CORE_DIGEST, code_digest(type(task))
    return hashlib.sha256(repr((task.name, files, options, code)).encode()).hexdigest()


def _check_entries(task: DatasetTask, samples: Samples, entries: list[Entry], first: Entry) -> None:
    for n, entry in enumerate(entries):
        if len(entry.shape) != len(first.shape) or _step_shape(entry) != _step_shape(first):
            raise UserError(
                f"{samples.where(n)} has the shape {entry.shape}, and another has "
                f"{first.shape}. Samples may differ only in their number of steps."
            )
        for label in _labels(task, entry) if task.classes else ():
            if label not in range(task.classes or 0):
                raise UserError(
                    f"{samples.where(n)} has the label {label!r}, "
                    f"and the {task.classes} classes count from 0."
                )


def _number_classes(task: DatasetTask, entries: list[Entry]) -> dict[Any, int]:
    found = {label for entry in entries for label in _labels(task, entry)}
    if not task.classes and len(found) < 2:
        raise UserError(f"Every sample of {task.name} has the label {found.pop()!r}.")
    labels = sorted(found, key=lambda label: (isinstance(label, str), label))
    return {label: n for n, label in enumerate(range(task.classes) if task.classes else labels)}


def _labels(task: DatasetTask, entry: Entry) -> Collection[Any]:
    return set(entry.label) if task.per_step else [entry.label]


def _step_shape(entry: Entry) -> list[int]:
    return entry.shape if len(entry.shape) == PICTURE_AXES else entry.shape[1:]
