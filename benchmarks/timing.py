"""What the benchmarks share: a run's own trainer, and alternating timing."""

import ctypes
import platform
import statistics
import time
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from neurobench_temporal.runs.grid import expand
from neurobench_temporal.runs.runner import prepare
from neurobench_temporal.runs.timing import advance
from neurobench_temporal.runs.training import Trainer

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def favour_pytorch() -> None:
    """Spare a PyTorch loop the two costs that settings can remove: denormals and page faults."""
    torch.set_flush_denormal(True)
    if platform.libc_ver()[0] == "glibc":
        for parameter in (_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD):
            ctypes.CDLL(None).mallopt(parameter, 2**31 - 1)


def trainer_for(task: str, plugins: list[str], **settings: Any) -> Trainer:
    """The data, network and optimiser that `ntb run` would start with."""
    return prepare(expand([task], plugins, settings).cells[0], None)


def median_milliseconds(
    sides: Mapping[str, Iterator[Any]], rounds: int, steps_per_round: int
) -> dict[str, float]:
    """Warm each side up, then let them take turns."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for steps in sides.values():
        advance(steps, steps_per_round)
    for _ in range(rounds):
        for name, steps in sides.items():
            for _ in range(steps_per_round):
                started = time.perf_counter()
                next(steps)
                seconds[name].append(time.perf_counter() - started)
    return {name: 1000 * statistics.median(values) for name, values in seconds.items()}
