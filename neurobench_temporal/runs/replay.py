"""Replays a training step as a CUDA graph, since a small model spends its time on launches.

A graph repeats the GPU's work and none of Python's. So a step is recorded only after it has been
seen neither to wait for the GPU nor to draw random numbers elsewhere, and again in every epoch,
when the learning rate and the methods' schedules may have moved.
"""

import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from ..data import Batch

WARM_UP_STEPS = 3
_LARGEST_MEMORY_SHARE = 0.25


class CudaRecorder:
    """All that touches CUDA."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)

    def rehearse(self, work: Callable[[], Tensor]) -> tuple[Tensor, bool]:
        """Do the work on the recording stream. Also return whether a graph would suit it."""
        with self._own_stream(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("warn")
            try:
                result = work()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
        waited = any("called a synchronizing" in str(warning.message) for warning in caught)
        # A graph keeps the step's memory to itself, and a large step gains nothing.
        room = _LARGEST_MEMORY_SHARE * torch.cuda.get_device_properties(self.device).total_memory
        return result, not waited and torch.cuda.max_memory_allocated(self.device) < room

    def record(self, work: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """A function that does the work. Recording does not."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.device), torch.cuda.graph(graph, stream=self.stream):
            result = work()

        def replay() -> Tensor:
            graph.replay()
            return result.clone()

        return replay

    @contextmanager
    def _own_stream(self) -> Iterator[None]:
        self.stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(self.stream):
            yield
        torch.cuda.current_stream(self.device).wait_stream(self.stream)


class Replayed:
    """`step(batch)`, from a recording for batches of the first one's shape."""

    def __init__(self, step: Callable[[Batch], Tensor], recorder: CudaRecorder) -> None:
        self.step, self.recorder = step, recorder
        self.fixed: Batch | None = None
        self.rehearsals, self.suitable = 0, True
        self.replay: Callable[[], Tensor] | None = None

    def __call__(self, batch: Batch) -> Tensor:
        if self.fixed is None:
            self.fixed = Batch(batch.inputs.clone(), batch.targets.clone())
        fixed = self.fixed
        fits = batch.lengths is None and batch.inputs.shape == fixed.inputs.shape
        if not (fits and self.suitable):
            return self.step(batch)
        fixed.inputs.copy_(batch.inputs)
        fixed.targets.copy_(batch.targets)
        if self.rehearsals < WARM_UP_STEPS:
            before = _host_randomness()
            loss, suits = self.recorder.rehearse(lambda: self.step(fixed))
            # The first step may compile kernels and try them, which waits.
            self.suitable = not self.rehearsals or (suits and before == _host_randomness())
            self.rehearsals += 1
            return loss
        self.replay = self.replay or self.recorder.record(lambda: self.step(fixed))
        return self.replay()


def _host_randomness() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))
