"""Cross-validation: a run for each fold."""

import dataclasses

from ...base.errors import UserError
from ...contracts.task import Task
from ...datasets.drawing import Fold
from ...datasets.folds import SplittingTask
from .settings import Settings


def check_folds(settings: Settings) -> None:
    keys, task = settings.keys, settings.task.component
    if keys.fold > (keys.folds if keys.folds > 1 else 0):
        raise UserError(f"fold = {keys.fold} needs at least that many folds, and two or more.")
    if keys.folds > 1 and not issubclass(task, SplittingTask):
        raise UserError(
            f"{task.name} makes its own splits, so folds does not apply. It is for your own "
            "files, and for an ntb.DatasetTask."
        )
    if keys.folds > 1 and settings.task.options.get("test_size"):
        raise UserError("folds tests on every sample once. Leave out test_size.")


def choose_fold(task: Task, settings: Settings) -> None:
    """Tell the task which fold it is to load."""
    keys = settings.keys
    if isinstance(task, SplittingTask) and keys.folds > 1:
        if not keys.fold:
            raise UserError("Only `ntb run` trains all folds. Choose one, as in --set fold=1.")
        task.fold = Fold(keys.fold, keys.folds)


def runs_of(settings: Settings) -> list[Settings]:
    """Return a run for each fold if the settings ask for all folds, or else just these settings."""
    keys = settings.keys
    if keys.fold or keys.folds == 1:
        return [settings]
    origins = {**settings.origins, "fold": "folds"}
    return [
        dataclasses.replace(
            settings, keys=keys.model_copy(update={"fold": n}), origins=origins, published=None
        )
        for n in range(1, keys.folds + 1)
    ]
