"""The time and memory that a run's steps take."""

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
    """Each `next` is one step of `ntb run`: batch, forward, backward, checks and update."""
    order = torch.Generator().manual_seed(0)
    while True:
        yield from trainer.train_steps(order)


def inference_steps(trainer: Trainer) -> Iterator[None]:
    """Each `next` predicts a batch of the size that training has, and waits for the result."""
    network, state = trainer.network.eval(), None
    while True:
        for batch in trainer.data.train.batches(trainer.keys.batch_size):
            with torch.no_grad():
                logits, _, state = network.predict(batch.to(trainer.device), state)
            state = detached(state, next_window=True) if network.task.continuous else None
            logits[0].cpu()
            yield


def advance(steps: Iterator[Any], count: int) -> float:
    """Take some steps, and return the seconds that each took."""
    started = time.perf_counter()
    for _ in itertools.islice(steps, count):
        pass
    return (time.perf_counter() - started) / max(1, count)


def measure_apart(
    settings: Settings, data_dir: PathLike | None, seconds: float, updates: int
) -> dict[str, Any] | Exception:
    """In a new process, whose peak memory is then the run's."""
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
    training, together = training_steps(trainer), trainer.steps_ahead
    advance(training, together)
    first = time.perf_counter() - started
    advance(training, -(-updates // together) * together)
    train = _median(training, together, seconds)
    advance(inference := inference_steps(trainer), 1)
    layers = trainer.network.spiking_layers()
    return {
        "config": settings.config(),
        "backends": {name: layer.backend_used for name, layer in layers.items()},
        "device": str(trainer.device),
        "threads": torch.get_num_threads(),
        "first_step_seconds": first,
        "train_ms": 1000 * train,
        "inference_ms": 1000 * _median(inference, 1, seconds / 2),
        "peak_mb": peak_bytes(trainer.device) / 1e6,
    }


def _median(steps: Iterator[Any], together: int, seconds: float) -> float:
    times: list[float] = []
    while len(times) < _FEWEST_ROUNDS or sum(times) * together < seconds:
        times.append(advance(steps, together))
    return statistics.median(times)


def peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    if sys.platform == "linux":  # There, `ru_maxrss` starts from the parent's.
        status = Path("/proc/self/status").read_text().partition("VmHWM:")[2]
        return 1024 * int(status.split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
