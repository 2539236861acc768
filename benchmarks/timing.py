"""Shared by the benchmarks: building a trainer, and timing implementations in alternation."""

import ctypes
import platform
import statistics
import time
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import psutil
import torch

from neurobench_temporal.plugin.registry import PluginRef
from neurobench_temporal.runs.config.grid import expand
from neurobench_temporal.runs.studies.timing import advance
from neurobench_temporal.runs.train.runner import prepare
from neurobench_temporal.runs.train.training import Trainer

# glibc's M_TRIM_THRESHOLD, M_MMAP_MAX and M_ARENA_MAX: all threads reuse freed memory.
_KEEP_MEMORY = {-1: -1, -4: 0, -8: 1}
_HEAP_BYTES = 10 << 30
_TURN_SECONDS, _LONG_STEP_SECONDS = 0.15, 1.0
FAR_BEHIND = 1.25


class Session(NamedTuple):
    """The options of `matrix.py` that reach a measurement."""

    rounds: int
    peers: tuple[str, ...]
    smoke: bool


class Row(NamedTuple):
    """What one comparison found."""

    values: dict[str, float]
    """For "ntb" and for each side that it is compared with. Less is better."""
    unit: str
    note: str = ""
    trained: bool = False


def favour_pytorch() -> None:
    """Spare the peers the two costs that settings can remove: denormals and page faults."""
    torch.set_flush_denormal(True)
    if platform.libc_ver()[0] == "glibc":
        for parameter, value in _KEEP_MEMORY.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def page_in_heap() -> None:
    """`favour_pytorch`, with the pages of a large heap already in place.

    Else a small allocation splits the block that JAX has freed, and its next step pays for a new
    one with page faults, which makes it three times as slow.
    """
    favour_pytorch()
    torch.ones(min(_HEAP_BYTES, psutil.virtual_memory().available // 2), dtype=torch.uint8)


def trainer_for(task: PluginRef, plugins: list[str], **settings: Any) -> Trainer:
    """Return the data, network and optimiser that `ntb run` would start with."""
    return prepare(expand([task], plugins, settings).cells[0], None)


def median_milliseconds(
    sides: Mapping[str, Iterator[Any]], rounds: int, *, race: bool = False
) -> dict[str, float]:
    """Warm up, alternate for `rounds`, and return each side's median time for a step.

    In a `race` of the first side against peers, a peer that is far behind the fastest peer drops
    out, and one whose steps are long has two rounds.
    """
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    for steps in sides.values():
        advance(steps, 1)
    ours, *peers = sides
    for done in range(1, rounds + 1):
        for name in (ours, *peers):
            end = time.perf_counter() + _TURN_SECONDS
            while time.perf_counter() < end:
                seconds[name].append(advance(sides[name], 1))
        if race:
            best = {name: min(seconds[name]) for name in peers}
            peers = [name for name in peers if best[name] < FAR_BEHIND * min(best.values())]
            peers = [name for name in peers if done < 2 or best[name] < _LONG_STEP_SECONDS]
    return {name: 1000 * statistics.median(values) for name, values in seconds.items()}
