"""Trains one trial of a search, without the test split."""

import dataclasses
from typing import Protocol

import torch

from ...base.devices import forked_random
from ...base.errors import RunError
from ...base.files import PathLike
from ..config.assembly import check_fit
from ..config.settings import Settings
from ..train.compression import pruning_epochs
from ..train.progress import Progress, ProgressLine
from ..train.runner import prepare

COMPLETE, PRUNED, DIVERGED = "complete", "pruned", "diverged"


class Pruner(Protocol):
    """Receives each epoch's score, and stops trials that lag behind."""

    def should_continue(self, epoch: int, best_valid: float) -> bool: ...


@torch.enable_grad()
def run_trial(
    settings: Settings, data_dir: PathLike | None, line: ProgressLine, pruner: Pruner
) -> str:
    """Train until finished or pruned, and return how the trial ended."""
    with forked_random():
        trainer, keys, progress = prepare(settings, data_dir), settings.keys, Progress(line)
        # The trainer scores a test split after each epoch. It must not have the real one.
        data = trainer.data = dataclasses.replace(trainer.data, test=trainer.data.valid)
        check_fit(trainer.network, data, keys.batch_size)
        sparse_after = pruning_epochs(keys)
        with progress.training(0, keys.epochs, data.train.batch_count(keys.batch_size)):
            while not trainer.is_finished:
                try:
                    trainer.run_epoch(progress)
                except RunError:
                    return DIVERGED
                goes_on = pruner.should_continue(len(trainer.history), trainer.best["valid"])
                # Until the network has the run's sparsity, its score is not the trial's.
                if not (goes_on or trainer.is_finished or len(trainer.history) <= sparse_after):
                    return PRUNED
    return COMPLETE
