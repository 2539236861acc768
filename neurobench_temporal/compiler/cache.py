"""Keeps each layer's program for as long as every value that its step reads stays the same."""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from ..base.devices import isolated
from ..base.snapshot import Opaque
from ..base.tape import recorder
from ..base.torch_private import layer_tensors
from ..contracts.backend import Backend
from ..layers.agreement import FAILED_TRIAL, trial
from ..layers.layer import SpikingLayer
from ..layers.placement import unplaced
from .ir import Unsupported
from .program import Program
from .purity import Impure, Reads, Watcher, require_same
from .trace import TRACE_BATCH, ExampleStep

_KEPT_PER_LAYER = 4
_OTHER_BATCH = 2
_DRAWS = "draws"
_verdicts: dict[Any, str | None] = {}
"""The outcome of each kernel's trial. Layers with the same kernel share one."""


class _PureStep:
    """A step that has been found pure, and its program. Valid until `snapshot` has changed."""

    def __init__(self, layer: SpikingLayer, like: Tensor) -> None:
        self.layer, self.like, self.reads = layer, like, Reads()
        self.example = ExampleStep(layer, like, self.reads, TRACE_BATCH)
        self.operations = self.example.observe()
        without_gradients = self.example.observe(gradients=False)
        require_same(without_gradients, self.operations, "on a second call, without gradients")
        self.batches = {TRACE_BATCH}
        self.verdicts: dict[Backend, str | None] = {}
        self._observe_batch(_OTHER_BATCH)

    def require_batch(self, batch: int) -> None:
        """Raise `Impure` unless the step does the same for a batch of this size."""
        if self.reads.shapes and batch not in self.batches:
            self._observe_batch(batch)

    def _observe_batch(self, batch: int) -> None:
        found = ExampleStep(self.layer, self.like, self.reads, batch).observe()
        require_same(found, self.operations, "at another batch size")
        self.batches.add(batch)
        module = unplaced(self.layer)
        try:
            self.snapshot = self.reads.snapshot(module)
        except Opaque as error:
            raise Impure(f"it uses {error}, whose state cannot be read") from None
        self.snapshot.add_structure(module)
        with isolated(self.like.device), Watcher(module, self.reads, strict=False):
            self.layer.plan(2, batch + 1, None, self.like)
            changed = self.snapshot.changed()
        if changed:
            raise Impure(f"`initial_state` or `signals` changes {changed} at every call")

    @functools.cached_property
    def program(self) -> Program | str:
        """The program, or why there is none."""
        try:
            trace = self.example.trace()
            self.graph = tuple(node.target for node in trace.module.graph.nodes)
            program = Program(trace, self.layer.spec.size, self.like.device)
        except Unsupported as error:
            return f"{error} ({self._line()})" if error.operation is not None else str(error)
        if program.draws:
            self.layer.programs[_DRAWS] = True
        return program

    def _line(self) -> str:
        """Where the operation without a kernel is. Following lines is slow, so it traces again."""
        try:
            Program(self.example.trace(with_lines=True), self.layer.spec.size, self.like.device)
        except Unsupported as error:
            if line := getattr(error.operation, "stack_trace", None):
                return line
        code = inspect.unwrap(self.layer.neuron.step).__code__
        return f"{code.co_filename}, line {code.co_firstlineno}"


def _pure_step(
    layer: SpikingLayer, device: torch.device, dtype: torch.dtype, batch: int | None = None
) -> _PureStep:
    kept = layer.programs.setdefault((layer.input_place, device, dtype), [])
    step = next((step for step in kept if not step.snapshot.changed()), None)
    if step is not None and (batch is None or batch in step.batches or not step.reads.shapes):
        if recording := recorder.get():
            recording.guards.append(step.snapshot)
        _put_first(step, kept)
        return step
    # An impure step changes values as it runs, so its verdict is kept by the layer's switches.
    modules = list(unplaced(layer).modules())
    switches = [value for m in modules for value in vars(m).values() if isinstance(value, bool)]
    impure = (layer.input_place, batch, *map(type, modules), *switches)
    if impure in layer.programs:
        raise Impure(layer.programs[impure])
    try:
        if step is None:
            with torch.inference_mode(False):
                step = _observed(layer, torch.empty(0, device=device, dtype=dtype), batch)
        _put_first(step, kept)
        step.require_batch(batch or TRACE_BATCH)
    except Impure as error:
        layer.programs[impure] = str(error)
        raise
    return step


def _put_first(step: _PureStep, kept: list[_PureStep]) -> None:
    if kept[:1] != [step]:
        kept[:] = [step, *(other for other in kept if other is not step)][:_KEPT_PER_LAYER]


def _observed(layer: SpikingLayer, like: Tensor, batch: int | None) -> _PureStep:
    try:
        return _PureStep(layer, like)
    except Unsupported:
        raise
    except Exception as error:
        if any(map(vars, layer_tensors(layer).values())):
            raise Impure(f"its step fails without its tensors' own attributes: {error}") from None
        # A step that fails on the caller's batch too is wrong, and the plain loop is no way out.
        ExampleStep(layer, like, Reads(), batch or TRACE_BATCH).observe()
        raise Impure(
            f"its step fails on another batch size, or without gradients: {error}"
        ) from None


def _program(step: _PureStep) -> Program:
    if isinstance(step.program, str):
        raise Unsupported(step.program)
    return step.program


def compile_layer(layer: SpikingLayer, device: torch.device) -> Program:
    """Return the program of a layer's step, or raise `Unsupported` with the line that prevents it.

    The step is traced again when any value that it reads has changed.
    """
    return _program(_pure_step(layer, device, torch.float32))


def planned_program(layer: SpikingLayer, device: torch.device) -> Program:
    """Return the program that `kernel_refusal` has just accepted, without checking it again."""
    return _program(layer.programs[layer.input_place, device, torch.float32][0])


def has_drawn(layer: SpikingLayer) -> bool:
    """Whether any step that has been compiled for this layer draws random numbers."""
    return _DRAWS in layer.programs


def kernel_refusal(
    backend: Backend, layer: SpikingLayer, x: Tensor, *, tried: bool = True
) -> str | None:
    """Say why a backend that renders programs cannot run this layer on x [T, B, ...], or None.

    The step must compile, must not depend on the batch size, and, if `tried`, its kernel must
    pass one trial against the plain loop. An empty `x` only asks whether the step compiles.
    """
    try:
        step = _pure_step(layer, x.device, torch.float32, x.shape[1] if x.numel() else None)
        _program(step)
        if not (tried and x.numel()):
            return None
        if backend not in step.verdicts:
            kernel = (backend, backend.source(layer), step.graph)
            if kernel not in _verdicts:
                _verdicts[kernel] = _trial(layer, backend, x)
            step.verdicts[backend] = _verdicts[kernel]
    except Unsupported as error:
        return str(error)
    return step.verdicts[backend]


def _trial(layer: SpikingLayer, backend: Backend, x: Tensor) -> str | None:
    try:
        fault = trial(layer, backend, x.device, max(TRACE_BATCH, x.shape[1]))
    except Exception as error:
        fault = f"{type(error).__name__}: {error}"
    return fault and f"{FAILED_TRIAL}: {fault}"


def impurity(layer: SpikingLayer, like: Tensor) -> str | None:
    """Say what a layer's step does besides computing on its arguments, or return None."""
    try:
        _pure_step(layer, like.device, like.dtype)
    except Exception as error:  # Running the layer will raise the step's own error.
        return str(error)
    return None
