"""Measures the time and peak memory of a run's training and inference steps."""

import functools
import itertools
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch

from ...base.files import PathLike
from ...contracts.state import detached
from ..config.assembly import check_fit
from ..config.settings import Settings
from ..train.runner import prepare
from ..train.training import Trainer
from ..workers.pool import open_slots, run_in_pool

_FEWEST_ROUNDS = 3


def training_steps(trainer: Trainer) -> Iterator[float]:
    """Yield after each training step of `ntb run`: batch, forward, backward, checks, update."""
    order = torch.Generator().manual_seed(0)
    while True:
        yield from trainer.train_steps(order)


def inference_steps(trainer: Trainer) -> Iterator[None]:
    """Yield after predicting each training batch, once the device has finished it."""
    network, state = trainer.network.eval(), None
    while True:
        for batch in trainer.data.train.batches(trainer.keys.batch_size):
            with torch.no_grad():
                batch, carries = batch.to(trainer.device), network.task.continuous
                logits, _, state = network.predict(batch, state, carries=carries)
            state = detached(state, next_window=True) if network.task.continuous else None
            logits[0].cpu()
            yield


def advance(steps: Iterator[Any], count: int) -> float:
    """Take `count` steps, and return the mean seconds per step."""
    started = time.perf_counter()
    for _ in itertools.islice(steps, count):
        pass
    return (time.perf_counter() - started) / max(1, count)


def measure_apart(
    settings: Settings, data_dir: PathLike | None, seconds: float, updates: int
) -> dict[str, Any] | Exception:
    """Time a run in a new process, so that the peak memory is that run's alone."""
    work = functools.partial(_measure, settings, data_dir, seconds, updates)
    with open_slots([settings.keys.device], jobs=1) as slots:
        ((_, found),) = run_in_pool(lambda _, call: call(work), 1, slots, lambda *_: None)
    return found


def _measure(
    settings: Settings, data_dir: PathLike | None, seconds: float, updates: int
) -> dict[str, Any]:
    started = time.perf_counter()
    trainer = prepare(settings, data_dir)
    check_fit(trainer.network, trainer.data, settings.keys.batch_size)
    training, per_round = training_steps(trainer), trainer.steps_ahead
    advance(training, per_round)
    first = time.perf_counter() - started
    advance(training, -(-updates // per_round) * per_round)
    train = _median_seconds(training, per_round, seconds)
    advance(inference := inference_steps(trainer), 1)
    layers = trainer.network.spiking_layers()
    return {
        "config": settings.config(),
        "backends": {name: layer.backend_used for name, layer in layers.items()},
        "device": str(trainer.device),
        "threads": torch.get_num_threads(),
        "first_step_seconds": first,
        "train_ms": 1000 * train,
        "inference_ms": 1000 * _median_seconds(inference, 1, seconds / 2),
        "peak_mb": peak_bytes(trainer.device) / 1e6,
    }


def _median_seconds(steps: Iterator[Any], per_round: int, seconds: float) -> float:
    times: list[float] = []
    while len(times) < _FEWEST_ROUNDS or sum(times) * per_round < seconds:
        times.append(advance(steps, per_round))
    return statistics.median(times)


def peak_bytes(device: torch.device) -> int:
    """Return this process's peak memory on a device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # There, `ru_maxrss` starts from the parent's.
        status = Path("/proc/self/status").read_text().partition("VmHWM:")[2]
        return 1024 * int(status.split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
