"""The autograd Function that runs a layer's stages. Nothing here synchronises with the GPU."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import neurobench_temporal as ntb
from neurobench_temporal import compiler
from neurobench_temporal.compiler import (
    Buffer,
    Field,
    Outer,
    Place,
    Product,
    Program,
    first_order_only,
)

from ..kernel_arguments import Kind, signal_stride
from .device_code import ARRIVALS_APART
from .stages import Compiled, Launch, Stage
from .time_loop import CARRIED


def run_layer(
    program: Program, compiled: Compiled, call: ntb.LayerCall, x: Tensor
) -> tuple[Tensor, ntb.State]:
    """Run one layer over x [T, B, features]. Return its output and its final state."""
    own = compiler.kernel_call(program, call, len(x))
    bound = _Bound(program, compiled, own, x)
    inputs = [*bound.tensors.values(), *own.state.values(), *own.signals.values(), *bound.taps]
    spikes, *final = _Layer.apply(bound, x, *inputs)
    state = ntb.State(zip(compiler.output_names(own), final, strict=True))
    return spikes, compiler.with_history(call, spikes, state)


class _Bound:
    """A compiled layer with the values of one call."""

    def __init__(
        self, program: Program, compiled: Compiled, call: ntb.LayerCall, x: Tensor
    ) -> None:
        self.program, self.compiled, self.call = program, compiled, call
        self.steps, self.batch = x.shape[:2]
        self.tensors = compiler.layer_tensors(call.layer)
        self.taps = [] if call.taps is None else [call.taps.contiguous()]
        self.binding = program.bind(self.tensors)
        self.signals = {
            f: f.of(call.signals[f.name].detach()).contiguous() for f in program.signals
        }


class _Memory:
    """The tensors of one direction of one call. A buffer is allocated when it is first used."""

    def __init__(self, bound: _Bound, buffers: Mapping[Buffer, Tensor]) -> None:
        self.bound, self.buffers = bound, dict(buffers)
        self.like = bound.compiled.constants
        self.sums = self.like.new_empty(0)
        self.signal_gradients: dict[Field, Tensor] = {}
        self.outers: dict[int, Tensor] = {}
        self.tap_gradients: list[Tensor] = []

    def buffer(self, buffer: Buffer) -> Tensor:
        if buffer not in self.buffers:
            bound = self.bound
            steps = bound.steps + (buffer.role in CARRIED) if buffer in bound.compiled.kept else 2
            self.buffers[buffer] = self.like.new_empty(steps, bound.batch, buffer.width)
        return self.buffers[buffer]

    def row(self, buffer: Buffer, step: int) -> Tensor:
        rows = self.buffer(buffer)
        return rows[step % len(rows)]

    def gather(self, buffers: Mapping[Field, Buffer], step: int) -> dict[str, Tensor]:
        """Return copies of the state variables at `step`, or of their gradients."""
        rows = compiler.join_branches({f: self.row(b, step) for f, b in buffers.items()})
        return {name: row.clone() for name, row in rows.items()}

    def run(self, stages: Sequence[Stage]) -> None:
        for stage in stages:
            if isinstance(stage, Product):
                matrix = self.bound.binding.matrices[stage.matrix]
                torch.mm(self._all_steps(stage.left), matrix, out=self._all_steps(stage.out))
            elif isinstance(stage, Outer):
                left, right = self._all_steps(stage.left), self._all_steps(stage.right)
                self.outers[stage.total] = left.T @ right
            else:
                self._launch(stage)

    def _all_steps(self, place: Place) -> Tensor:
        return self.buffer(place.buffer)[place.ahead :][: self.bound.steps].flatten(0, 1)

    def _launch(self, launch: Launch) -> None:
        rendered, blocks = launch.plan(self.bound.batch)
        values = [_ARGUMENTS[kind](self, key) for kind, key in rendered.arguments]
        words = [value.data_ptr() if isinstance(value, Tensor) else value for value in values]
        self.bound.compiled.driver.launch(rendered.kernel, blocks, words, self.like.device)

    def ring(self) -> Tensor:
        lags, width = self.bound.taps[0].shape
        return self.like.new_empty(lags, self.bound.batch, width)

    def arrival_counters(self) -> Tensor:
        # The blocks of a kernel that waits need a multiprocessor each, which bounds their number.
        blocks = self.bound.compiled.limits.multiprocessors
        return self.like.new_zeros(blocks * ARRIVALS_APART, dtype=torch.int32)


_ARGUMENTS: dict[Kind, Callable[[_Memory, Any], Tensor | int]] = {
    Kind.BUFFER: _Memory.buffer,
    Kind.CONSTANTS: lambda memory, _: memory.bound.compiled.constants,
    Kind.VECTOR: lambda memory, _: memory.bound.binding.vectors,
    Kind.MATRIX: lambda memory, number: memory.bound.binding.matrices[number].contiguous(),
    Kind.SIGNAL: lambda memory, field: memory.bound.signals[field],
    Kind.SIGNAL_GRADIENT: lambda memory, field: memory.signal_gradients.get(field, 0),
    Kind.SUM: lambda memory, _: memory.sums,
    Kind.TAPS: lambda memory, _: memory.bound.taps[0],
    Kind.TAP_GRADIENT: lambda memory, _: memory.tap_gradients[0],
    Kind.RING: lambda memory, _: memory.ring(),
    Kind.LAGS: lambda memory, _: len(memory.bound.taps[0]),
    Kind.START: lambda memory, _: memory.bound.call.start,
    Kind.STEP_STRIDE: lambda memory, field: signal_stride(memory.bound.signals[field], 0),
    Kind.SAMPLE_STRIDE: lambda memory, field: signal_stride(memory.bound.signals[field], 1),
    Kind.STEPS: lambda memory, _: memory.bound.steps,
    Kind.BATCH: lambda memory, _: memory.bound.batch,
    Kind.ARRIVALS: lambda memory, _: memory.arrival_counters(),
}
"""How to get the value of each kind of argument, given its key."""


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, bound: _Bound, x: Tensor, *others: Tensor) -> Any:
        program, state = bound.program, bound.call.state
        memory = _Memory(bound, {b: f.of(x).contiguous() for f, b in program.inputs.items()})
        for field, buffer in program.states.items():
            memory.row(buffer, 0).copy_(field.of(state[field.name]))
        memory.run(bound.compiled.forward)

        lasting = {b: rows for b, rows in memory.buffers.items() if b.lasting and b.kept}
        ctx.bound, ctx.buffers = bound, list(lasting)
        ctx.set_materialize_grads(False)
        # The inputs too, for `first_order_only` and so that autograd notices in-place changes.
        ctx.save_for_backward(*lasting.values(), *(t for t in (x, *others) if t.requires_grad))
        final = map(memory.gather(program.states, bound.steps).get, state)
        rows = {f: memory.buffer(b)[1:] for f, b in program.recorded.items()}
        recorded = map(compiler.join_branches(rows).get, bound.call.layer.recorded)
        return memory.buffer(program.output.buffer)[1:], *final, *recorded

    @staticmethod
    @first_order_only
    def backward(
        ctx: Any, saved: Sequence[Tensor], gradient: Tensor | None, *final: Tensor | None
    ) -> Any:
        bound: _Bound = ctx.bound
        program, call, wants_input = bound.program, bound.call, ctx.needs_input_grad[1]
        memory = _Memory(bound, dict(zip(ctx.buffers, saved, strict=False)))
        if gradient is None:
            memory.buffer(program.output_gradient).zero_()
        else:
            memory.buffers[program.output_gradient] = gradient.contiguous()
        incoming = dict(zip(call.state, final, strict=False))
        recorded = dict(zip(call.layer.recorded, final[len(call.state) :], strict=True))
        for field, buffer in program.recorded_gradients.items():
            whole, given = memory.buffer(buffer), recorded[field.name]
            whole.zero_() if given is None else whole.copy_(field.of(given))
        for field, buffer in program.state_gradients.items():
            row, given = memory.row(buffer, bound.steps), incoming[field.name]
            row.zero_() if given is None else row.copy_(field.of(given))
        memory.sums = memory.like.new_zeros(program.sum_count, bound.batch, program.widest)
        memory.tap_gradients = [memory.ring().zero_() for _ in bound.taps]
        memory.signal_gradients = {
            field: memory.like.new_empty(bound.steps, bound.batch, field.width)
            for field in program.differentiable_signals
            if call.signals[field.name].requires_grad
        }
        with torch.autocast(memory.like.device.type, enabled=False):
            memory.run([s for s in bound.compiled.backward if wants_input or not s.optional])
            outers = [memory.outers[number] for number in range(len(memory.outers))]
            found = bound.binding.gradients(memory.sums.sum(1), outers)

        x_gradient = None
        if wants_input:
            rows = {f: memory.buffer(b) for f, b in program.input_gradients.items()}
            x_gradient = compiler.join_branches(rows)["x"]
        learned = {
            f: b for f, b in program.state_gradients.items() if call.state[f.name].requires_grad
        }
        states = map(memory.gather(learned, 0).get, call.state)
        joined = compiler.join_branches(memory.signal_gradients)
        signals = [
            joined[name].sum_to_size(value.shape) if name in joined else None
            for name, value in call.signals.items()
        ]
        taps = [gradient.sum(1) for gradient in memory.tap_gradients]
        return None, x_gradient, *map(found.get, bound.tensors), *states, *signals, *taps
