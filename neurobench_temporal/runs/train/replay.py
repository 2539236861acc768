"""Replays a step as a CUDA graph, since a small model spends its time on launches.

A graph repeats the GPU's work and none of Python's. So a step is recorded only after it has been
seen neither to wait for the GPU nor to draw random numbers elsewhere, and again in every epoch,
when the learning rate and the methods' schedules may have moved. If a recording fails all the same,
the run goes on without graphs.
"""

import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...base.torch_private import tree_leaves, tree_map_only
from ...contracts.state import State, detached
from ...data.batches import Batch
from ...plugin.registry import logger

WARM_UP_STEPS = 3
_LARGEST_MEMORY_SHARE = 0.25

Step = Callable[[Batch, Any], tuple[Tensor, Any]]
"""From a batch and the state before it, a result and the state after it."""


class CudaRecorder:
    """Warms up, records and replays work as a CUDA graph."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.stream = device, torch.cuda.Stream(device)
        self.has_failed = False

    def warm_up(self, work: Callable[[], Tensor]) -> tuple[Tensor, bool]:
        """Do the work on the recording stream. Return its result, and whether to record it."""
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
        is_small = torch.cuda.max_memory_allocated(self.device) < room
        return result, is_small and not (waited or self.has_failed)

    def record(self, work: Callable[[], Tensor]) -> Callable[[], Tensor] | None:
        """Record the work without doing it. Return a function that replays it, or None."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.device(self.device):
            generator = torch.cuda.default_generators[torch.cuda.current_device()]
            before = generator.clone_state()
            try:
                # `torch.cuda.graph` does not leave its stream if the capture cannot be ended.
                with torch.cuda.stream(self.stream), torch.cuda.graph(graph, stream=self.stream):
                    result = work()
            except Exception as error:
                generator.graphsafe_set_state(before)  # Else it would stay in capture mode.
                self.has_failed = True
                cause = str(error.__context__ or error).strip().partition("\n")[0]
                logger.warning(
                    "The run goes on without CUDA graphs, as recording failed: %s", cause
                )
                return None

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
    """Runs `step` on batch after batch, replaying a graph for those of the first one's shape.

    `discard` drops what a step may have left half done when its recording fails.
    """

    def __init__(
        self,
        step: Step,
        recorder: CudaRecorder | None,
        continuous: bool,
        discard: Callable[[], None] = lambda: None,
    ) -> None:
        self.step, self.recorder, self.continuous = step, recorder, continuous
        self.discard = discard
        self.state: Any = None
        self.fixed: Batch | None = None
        self.warm_ups = 0
        self.replay: Callable[[], Tensor] | None = None

    def __call__(self, batch: Batch) -> Tensor:
        if self.recorder is None:
            return self._advance(batch)
        if self.fixed is None:
            self.fixed = Batch(batch.inputs.clone(), batch.targets.clone())
        fixed, recorder = self.fixed, self.recorder
        if batch.lengths is not None or batch.inputs.shape != fixed.inputs.shape:
            return self._advance(batch)
        fixed.inputs.copy_(batch.inputs)
        fixed.targets.copy_(batch.targets)
        if self.warm_ups < WARM_UP_STEPS:
            before = host_randomness()
            result, suits = recorder.warm_up(lambda: self._advance(fixed))
            # The first step may compile kernels and try them, which waits.
            if self.warm_ups and not (suits and before == host_randomness()):
                self.recorder = None
            self.warm_ups += 1
            return result
        state = self.state
        self.replay = self.replay or recorder.record(lambda: self._advance(fixed))
        if self.replay is not None:
            return self.replay()
        # The GPU has done none of that step, so the tensors that it made hold no values.
        self.state, self.recorder = state, None
        self.discard()
        return self._advance(batch)

    def _advance(self, batch: Batch) -> Tensor:
        result, state = self.step(batch, self.state)
        if self.continuous:
            self._keep(detached(state, next_window=True), batch.inputs.device)
        return result

    def _keep(self, state: Any, device: torch.device) -> None:
        """Store the carried state in place, since a graph reads it from fixed addresses."""
        if self.recorder is not None:
            state = tree_map_only((Tensor, State), _copied, state)
        if self.recorder is None or not self.warm_ups:
            self.state = state
            return
        old, new = _parts(self.state), _parts(state)
        is_steady = len(old) == len(new) and all(
            isinstance(a, Tensor) and (a.shape, a.dtype, a.device) == (b.shape, b.dtype, device)
            for a, b in zip(old, new, strict=True)
        )
        if not is_steady:
            self.state, self.recorder = state, None
            return
        for kept, value in zip(old, new, strict=True):
            kept.copy_(value)


def _copied(part: Any) -> Any:
    if isinstance(part, State):
        return State({name: value.clone() for name, value in part.items()})
    return part.clone()


def _parts(state: Any) -> list[Any]:
    plain = tree_map_only(State, dict, state)
    return [part for part in tree_leaves(plain) if part is not None]


def host_randomness() -> list[bytes]:
    """The random states of Python, of NumPy, and of PyTorch on the CPU."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()
    return [pickle.dumps(state) for state in states]
