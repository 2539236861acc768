"""What a run takes from its data's targets before it trains: its metric and its class weights."""

from collections.abc import Iterator

import torch
from torch import Tensor

from ...base.devices import forked_random
from ...base.errors import UserError, unknown
from ...contracts.objective import Metric
from ...contracts.task import Task
from ...data.batches import Data, Split, padding_mask
from ..config.keys import OWN_METRIC, RunKeys


def chosen_metric(task: Task, keys: RunKeys) -> Metric:
    """Return the metric that `select_by` names."""
    offered = task.offered_metrics()
    name = task.metric if keys.select_by == OWN_METRIC else keys.select_by
    if name not in offered:
        raise UserError(f"select_by: {unknown('metric', name, offered)}")
    return offered[name]


def balance_classes(task: Task, data: Data, keys: RunKeys) -> None:
    """Weigh the task's loss by the classes of the training split, if `class_weights` says so."""
    if keys.class_weights == "none":
        return
    if task.defines("loss"):
        raise UserError(f"{task.name} has a loss of its own, so class_weights does not apply.")
    targets = all_targets(task, data.train, keys.batch_size)
    task.target_objective = task.target_objective.balanced(targets)


def require_labels(task: Task, data: Data, batch_size: int) -> None:
    """Refuse data with a split in which nothing is labelled."""
    for name, split in {
        "training": data.train,
        "validation": data.valid,
        "test": data.test,
    }.items():
        with forked_random():
            batches = _batch_targets(task, split, batch_size)
            if not any(task.target_objective.labelled(targets).any() for targets in batches):
                raise UserError(f"Nothing in the {name} split has a label. Each split needs some.")


def all_targets(task: Task, split: Split, batch_size: int, most: int | None = None) -> Tensor:
    """Return a split's n targets on the CPU, without padding, as a loss takes them.

    With `most`, batches are drawn in a fixed random order until they hold that many values.
    """
    order, parts, count = torch.Generator().manual_seed(0) if most else None, [], 0
    with forked_random():  # A split may augment its samples.
        for targets in _batch_targets(task, split, batch_size, order):
            parts.append(targets)
            count += targets.numel()
            if most and count >= most:
                break
    return torch.cat(parts).cpu()


def _batch_targets(
    task: Task, split: Split, batch_size: int, order: torch.Generator | None = None
) -> Iterator[Tensor]:
    for _, targets, lengths in split.batches(batch_size, order):
        if task.per_step:
            mask = padding_mask(lengths, len(targets))
            targets = targets.flatten(0, 1) if mask is None else targets[mask]
        yield targets
