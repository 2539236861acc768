"""Scales a network's widths to the parameter count of the task's baseline."""

import bisect
import dataclasses
import functools

import torch

from ...contracts.task import Task
from ...data.batches import Data
from .assembly import build_network
from .settings import Settings


def matched_widths(
    settings: Settings, baseline: Settings, task: Task, data: Data
) -> tuple[int, ...]:
    """Scale the baseline's widths by one factor, to come closest to its parameter count."""

    def count(of: Settings, hidden: tuple[int, ...]) -> int:
        keys = of.keys.model_copy(update={"hidden": hidden, "device": "cpu"})
        with torch.random.fork_rng(devices=[]):
            return build_network(dataclasses.replace(of, keys=keys), task, data).parameter_count()

    shape = baseline.keys.hidden
    target = count(baseline, shape)

    def widths(widest: int) -> tuple[int, ...]:
        return tuple(max(1, round(width * widest / max(shape))) for width in shape)

    @functools.cache
    def excess(widest: int) -> int:
        return count(settings, widths(widest)) - target

    enough = max(shape)
    while excess(enough) < 0:
        enough *= 2
    first_enough = bisect.bisect_left(range(enough), 0, lo=1, key=excess)
    return widths(min(max(1, first_enough - 1), first_enough, key=lambda w: abs(excess(w))))
