"""How long runs will take, from timing a few batches of each."""

import contextvars
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torch

from ...base.devices import forked_random
from ...base.files import PathLike
from ...data.batches import Batch, Split
from ...data.downloads import MissingData, may_download
from ..config.assembly import check_fit
from ..config.grid import run_key
from ..config.settings import Settings
from ..store.files import FileAccess
from ..store.folder import RunFolder
from ..train.progress import Progress, ProgressLine, Screen
from ..train.runner import prepare
from ..workers.pool import Call, Slot, run_in_pool

_TIMED_BATCHES = 3
_LONGEST_REPLAYED_SECONDS, _TO_REPLAY = 0.015, 5


def estimate(
    cells: Sequence[Settings],
    out: Path,
    data_dir: PathLike | None,
    slots: Sequence[Slot],
    screen: Screen,
    download: bool,
) -> list[float | Exception]:
    """Return the seconds of training that each cell has left, or the error that stops it.

    Once a task's data prove to be missing, its other cells get that error without being tried.
    """
    by_seed: dict[str, list[Settings]] = {}
    for cell in cells:
        unseeded = dataclasses.replace(cell, keys=cell.keys.model_copy(update={"seed": 0}))
        by_seed.setdefault(run_key(unseeded), []).append(cell)
    groups = list(by_seed.values())
    missing: dict[str, MissingData] = {}

    def time_one(number: int, call: Call) -> list[float]:
        task = groups[number][0].task.component.name
        if task in missing:
            raise missing[task]
        work = functools.partial(_seconds_left, groups[number], out, data_dir)
        try:
            return call(functools.partial(_allowing_downloads, download, work), FileAccess())
        except MissingData as error:
            missing[task] = error
            raise

    found: dict[str, float | Exception] = {}
    ended = run_in_pool(time_one, len(groups), slots, lambda _, text: screen.say(text))
    with screen, closing(ProgressLine(screen)) as tally, closing(ended):
        for done, (number, outcome) in enumerate(ended, 1):
            tally.show(done, len(groups), f"timed {done} of {len(groups)}")
            for position, cell in enumerate(groups[number]):
                found[run_key(cell)] = (
                    outcome if isinstance(outcome, Exception) else outcome[position]
                )
    return [found[run_key(cell)] for cell in cells]


def _allowing_downloads(allowed: bool, work: Callable[..., Any], *arguments: Any) -> Any:
    """Call `work` with `may_download` set. A worker does not inherit context variables."""
    context = contextvars.copy_context()
    context.run(may_download.set, allowed)
    return context.run(work, *arguments)


@torch.enable_grad()
def _seconds_left(
    seeds: Sequence[Settings], out: Path, data_dir: PathLike | None, files: FileAccess
) -> list[float]:
    with forked_random():
        trainer = prepare(seeds[0], data_dir)
        data, size = trainer.data, trainer.keys.batch_size
        description = data.describe()
        folders = [RunFolder(out, settings, description, files) for settings in seeds]
        if all(folder.result() for folder in folders):
            return [0.0] * len(seeds)
        check_fit(trainer.network, data, size)
        progress, scored = Progress(quiet=True), _FirstBatches(data.valid, 1)

        def short_epoch(batches: int) -> tuple[float, float]:
            """Return the seconds that a training step takes, and that evaluating a batch takes."""
            train = _FirstBatches(data.train, batches)
            trainer.data = dataclasses.replace(data, train=train, valid=scored, test=scored)
            trainer.history.clear()
            with progress.training(0, 1, batches):
                row = trainer.run_epoch(progress)
            step = row["seconds_per_step"]
            return step, max(0, row["seconds"] - step * train.batch_count(size)) / 2

        short_epoch(1)  # A warm-up, which compiles the kernels.
        per_step, per_scoring = short_epoch(_TIMED_BATCHES)
        if (trainer.recorder or trainer.tapes) and per_step < _LONGEST_REPLAYED_SECONDS:
            # A few batches end before a replay takes over, which may be ten times faster.
            per_step, _ = short_epoch(_TIMED_BATCHES * max(trainer.steps_ahead, _TO_REPLAY))
    scorings = data.valid.batch_count(size) + data.test.batch_count(size)
    per_epoch = per_step * data.train.batch_count(size) + per_scoring * scorings
    return [per_epoch * (trainer.keys.epochs - folder.epochs_done()) for folder in folders]


@dataclasses.dataclass
class _FirstBatches(Split):
    """The first batches of a split."""

    whole: Split
    count: int

    def __len__(self) -> int:
        return len(self.whole)

    def batches(self, size: int, shuffle: torch.Generator | None = None) -> Iterator[Batch]:
        return itertools.islice(self.whole.batches(size, shuffle), self.count)

    def batch_count(self, size: int) -> int:
        return min(self.count, self.whole.batch_count(size))

    def digest(self) -> str:
        return f"{self.count} of {self.whole.digest()}"
