"""A task from PyTorch-style data sets."""

import functools
import hashlib
import math
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Sized
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import torch
from torch import Tensor

from ..base.errors import UserError
from ..base.sources import CORE_DIGEST, digest
from ..contracts.task import Task
from ..data.batches import Data
from ..data.schema import UNLABELLED, Target
from ..plugin.component import code_digest, option
from . import leaks
from .cache import CachedSamples, Entry, survey
from .drawing import Share, TooFewUnits, cut_to_size, draw_units, draw_unread
from .events import remarks, tallied
from .folds import SplittingTask
from .pool import PARTS, TEST, TRAIN, VALID, Indices, Members, Pool, listed
from .samples import PICTURE_AXES, Samples
from .scaling import fit_scaling, scaled
from .scan import Scan, check_shapes, classes_of, pool_of, step_shape, value_count
from .split import StreamedSplit, seeded

_HELD_OUT = {TEST: Share(0.2), VALID: Share(0.1, 5_000)}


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
    groups: Collection[Any] | None = None
    """Who or what each sample of `train` comes from. A group is then held out whole."""
    unaugmented: Any = None
    """The samples of `train` without its random transforms, to hold parts out of."""
    sources: Collection[Path] = ()
    """All files that the items come from. If given, items are made once and cached on disk."""
    caveat: str = ""
    """Why a score on these data cannot be compared with a published one, if it cannot."""


class DatasetTask(SplittingTask):
    """Base of tasks made from PyTorch-style data sets. A subclass defines `datasets`.

    An item's inputs are a sequence [T], [T, F] or [T, C, H, W], a picture (PIL or [C, H, W]), or
    tonic's events. Its label is a whole number or a word, or numbers for another `objective`. A
    bad item raises `UserError`.
    """

    classes: ClassVar[int | None] = None
    """If given, labels count from 0 and stay below it. If not, each distinct label is a class."""
    objective: ClassVar[Literal["classify", "multi-label", "regress"]] = "classify"
    """For several labels an item has a 0 or 1 for each, and to regress one or more real values."""
    fixed_splits: ClassVar[bool] = False
    """True for a benchmark's splits, which copies and missing classes neither change nor stop."""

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
        with seeded(0):
            with tallied() as binned:
                sets = self.datasets(data_dir)
            if not isinstance(sets, Datasets):
                raise UserError(f"{self.name}: datasets must return ntb.Datasets(train, test).")
            return _Loading(self, sets).data(binned)


class _Loading:
    """Makes a task's data from its data sets, whose samples are numbered one after another."""

    def __init__(self, task: DatasetTask, sets: Datasets) -> None:
        self.task, self.sets, self.wanted = task, sets, task._wanted(_HELD_OUT)
        self.given = {part: own for part in PARTS if (own := getattr(sets, part)) is not None}
        for part, dataset in self.given.items():
            if not (isinstance(dataset, Sized) and hasattr(dataset, "__getitem__")):
                raise UserError(f"{task.name}: the {part} set cannot be indexed. Make it a list.")
            if not len(dataset):
                raise UserError(f"{task.name}: the {part} set is empty.")
        self.counts = {part: len(dataset) for part, dataset in self.given.items()}
        for name in ("groups", "unaugmented"):
            if (own := getattr(sets, name)) is not None and len(own) != self.counts[TRAIN]:
                raise UserError(
                    f"{task.name}: {name} has {len(own):,} entries. Expected one for each of the "
                    f"{self.counts[TRAIN]:,} samples of the train set."
                )
        self.drawn = [p for p in (VALID, TEST) if p not in self.given or (task.fold and p == TEST)]
        self.frames_digest = _frames_digest(task, sets.sources) if sets.sources else ""

    def data(self, tally: Counter[str]) -> Data:
        """Return the data. `tally` counts the events that have been binned so far."""
        task, (members, scans) = self.task, self._choose()
        entries = {
            part: [scans[part].survey.entries[n] for n in _positions(scans[part], members[part])]
            for part in PARTS
        }
        parts = leaks.describe_parts(self.pool, members, self.drawn)
        for scan in {id(scan): scan for scan in scans.values()}.values():
            tally.update(scan.survey.tally)
        warnings = list(remarks(tally))
        if not task.fixed_splits:
            leaks.refuse_copied_test(members, parts)
            warnings += leaks.warnings_about(self.pool, members, parts)
        target, target_of = self._target(entries[TRAIN])
        train, valid, test = (
            self._split(part, scans[part], members[part], target, target_of) for part in PARTS
        )
        first = entries[TRAIN][0]
        step, is_picture = step_shape(first), len(first.shape) == PICTURE_AXES
        longest = max(entry.shape[0] for own in entries.values() for entry in own)
        caveat = "The run uses a subset of the samples."
        if task.fold and TEST in self.given:
            caveat = leaks.FOLDS_CAVEAT
        elif sum(map(len, members.values())) >= len(self.pool):
            caveat = ""
        by = "sample" if self.pool.groups is None else "group"
        return Data(
            train,
            valid,
            test,
            features=math.prod(step),
            classes=target.outputs if target else len(self.pool.class_names),
            steps=task.steps if is_picture else longest,
            frame=(step[0], step[1], step[2]) if len(step) == PICTURE_AXES else None,
            caveat=f"{self.sets.caveat} {caveat}".strip(),
            class_names=() if task.classes else self.pool.class_names,
            target=target,
            summary={"split_by": by, "fold": task.fold and list(task.fold), "parts": parts},
            warnings=tuple(warnings),
        )

    def _choose(self) -> tuple[Members, dict[str, Scan]]:
        """Draw the parts. Samples beyond them are read only if a blind draw will not do."""
        task, members, scans = self.task, {}, {}
        if self.sets.groups is None and self.sets.unaugmented is None and not task.fold:
            members = draw_unread(self.counts, self.wanted)
            scans = {part: self._scan(members[part], part in self.drawn) for part in PARTS}
            self._take_in(scans.values())
            if task.fixed_splits or self._is_sound(members):
                return members, scans
        ends = np.cumsum(list(self.counts.values()))
        given = dict.fromkeys(PARTS, ends[:0])
        given |= zip(self.counts, np.split(np.arange(ends[-1]), ends[:-1]), strict=True)
        whole = {p: self._scan(given[p], p == TRAIN and bool(self.drawn)) for p in self.counts}
        self._take_in(whole.values())
        if problem := leaks.unlearnable(self.pool, given):
            raise UserError(f"{self._samples(np.array(problem[:1]), False).where(0)}: {problem[1]}")
        if members:  # A class may be missing only from the subset that train_size asks for.
            rest = np.setdiff1d(given[TRAIN], np.concatenate([members[VALID], members[TEST]]))
            if self._is_sound(members | {TRAIN: rest}):
                return members, scans
        scans = {part: whole[TRAIN if part in self.drawn else part] for part in PARTS}
        if self.sets.unaugmented is not None:
            scans[TRAIN] = self._scan(given[TRAIN], is_held_out=False)
        return self._draw_units(), scans

    def _draw_units(self) -> Members:
        pool = self.pool
        units = np.arange(len(pool)) if pool.groups is None else pool.groups
        try:
            members = draw_units(pool, units, self.wanted)
        except TooFewUnits as error:
            if pool.groups is None:
                raise
            raise UserError(
                f"{self.task.name} has too few groups ({listed(pool.group_names)}) to hold one out "
                f"for the {error.part} part. Training keeps one with each class. Give that set."
            ) from None
        return cut_to_size(pool, leaks.without_copies(pool, members, self.drawn), self.wanted)

    def _is_sound(self, members: Members) -> bool:
        """Whether training has every class, and no part that we drew holds a copy of another's."""
        for part in self.drawn:
            others = np.concatenate([members[p] for p in (TRAIN, *self.drawn) if p != part])
            if self.pool.are_copies(members[part], others).any():
                return False
        return not leaks.unlearnable(self.pool, members)

    def _take_in(self, found: Collection[Scan]) -> None:
        scans, task = list(found), self.task
        check_shapes(scans)
        is_classes = task.objective == "classify"
        self.class_of, names = (
            classes_of(scans, task.classes, task.name) if is_classes else ({}, ())
        )
        self.pool: Pool = pool_of(scans, self.counts, self.class_of, names, self.sets.groups)

    def _samples(self, numbers: Indices, is_held_out: bool) -> Samples:
        task, start = self.task, 0
        for part, count in self.counts.items():  # noqa: B007
            if numbers[0] < start + count:
                break
            start += count
        is_plain = is_held_out and self.sets.unaugmented is not None
        return Samples(
            self.sets.unaugmented if is_plain else self.given[part],
            (numbers - start).tolist(),
            f"{task.name}'s {'unaugmented' if is_plain else part} set",
            task.steps,
            task.per_step,
            has_values=task.objective != "classify",
            is_held_out=is_held_out and not task.fixed_splits,
        )

    def _scan(self, numbers: Indices, is_held_out: bool) -> Scan:
        samples = self._samples(numbers, is_held_out)
        if not self.frames_digest:
            return Scan(numbers, samples, samples, survey(samples))
        key = repr((self.frames_digest, samples.name, is_held_out, samples.indices))
        cached = CachedSamples(samples, hashlib.sha256(key.encode()).hexdigest()[:32])
        return Scan(numbers, samples, cached, cached.survey)

    def _target(self, train: list[Entry]) -> tuple[Target | None, Callable[[Any], Tensor]]:
        """Return what is predicted if it is no class, and the map from a label to its target."""
        task, class_of = self.task, {UNLABELLED: UNLABELLED} | self.class_of
        if task.objective == "classify":
            return None, lambda label: torch.tensor(
                [class_of[own] for own in label] if task.per_step else class_of[label]
            )
        width = value_count(train[0])
        values = np.concatenate([np.reshape(entry.label, (-1, width)) for entry in train])
        if np.isnan(values).all(0).any():
            raise UserError(f"{task.name}: a target is NaN in every training sample.")
        if task.objective == "multi-label" and not np.isin(values[~np.isnan(values)], (0, 1)).all():
            raise UserError(f"{task.name}: expected 0 or 1 for each of several labels.")
        scaling = fit_scaling(values, keep_binary=False) if task.objective == "regress" else None
        names = tuple(f"target_{n + 1}" for n in range(width))
        target = Target(task.objective, names, task.per_step, scaling=scaling)
        return target, lambda label: torch.from_numpy(scaled(np.array(label), scaling))

    def _split(
        self,
        part: str,
        scan: Scan,
        members: Indices,
        target: Target | None,
        target_of: Callable[[Any], Tensor],
    ) -> StreamedSplit:
        task, positions, content = self.task, _positions(scan, members), scan.survey.digest
        if len(members) < len(scan.numbers):
            content = digest(content, positions)
        # The survey hashes labels as written, which settles their classes if these are in order.
        labels = sorted(self.class_of, key=lambda label: (isinstance(label, str), label))
        if target or [self.class_of[label] for label in labels] != list(range(len(labels))):
            content = digest(content, self.pool.class_names, repr(target))
        transform = functools.partial(task.transform, training=part == TRAIN)
        return StreamedSplit(
            scan.store, positions, content, target_of, task.per_step, transform, task.steps
        )


def _positions(scan: Scan, members: Indices) -> list[int]:
    return np.searchsorted(scan.numbers, members).tolist()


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
