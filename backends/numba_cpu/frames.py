"""One layer's part of a plan: its kernels, their arguments and its place in the workspace."""

import weakref
from collections.abc import Mapping, Sequence
from types import ModuleType

import torch
from torch import Tensor
from torch.nn import functional

import neurobench_temporal as ntb
from neurobench_temporal import compiler
from neurobench_temporal.compiler import Buffer, Field, Product, Program

from . import commands, products
from .compilation import load_generated
from .plan import Allocator, Command, Offset
from .products import PANEL, padded
from .render import Slot, render

_kernels: weakref.WeakKeyDictionary[Program, tuple[ModuleType, list[Slot]]]
_kernels = weakref.WeakKeyDictionary()


def exchange(buffer: Offset, width: int, tensor: Tensor | None) -> list[int]:
    """The arguments of a command that copies rows to or from a tensor [T, B, N] or [B, N]."""
    if tensor is None:
        return [buffer, width, 0, 0, 0, 0]
    return [buffer, width, tensor.data_ptr(), *(0, *tensor.stride())[-3:]]


def _row(tensors: Mapping[str, Tensor | None], field: Field) -> Tensor | None:
    tensor = tensors.get(field.name)
    return None if tensor is None else field.of(tensor)


def pad_rows(tensor: Tensor) -> Tensor:
    width = tensor.shape[-1]
    if width != padded(width):
        tensor = functional.pad(tensor, (0, padded(width) - width))
    return tensor.contiguous()


def panels(matrix: Tensor) -> Tensor:
    if spare := -matrix.shape[1] % PANEL:
        matrix = functional.pad(matrix, (0, spare))
    return matrix.unflatten(1, (-1, PANEL)).transpose(0, 1).contiguous()


class BoundLayer:
    """A layer's kernels with the values of one call. It owns what their addresses point to."""

    def __init__(self, call: ntb.LayerCall) -> None:
        self.call = call
        self.program = program = compiler.compile_layer(call.layer, torch.device("cpu"))
        if program not in _kernels:
            rendered = render(program)
            _kernels[program] = (load_generated(rendered.source), rendered.frame)
        self.kernels, self.slots = _kernels[program]
        self.tensors = compiler.layer_tensors(call.layer)
        self.binding = program.bind(self.tensors)
        self.constants = torch.tensor(program.constants, dtype=torch.float32)
        self.vectors = pad_rows(self.binding.vectors)
        signals = {name: value.detach() for name, value in call.signals.items()}
        self.signals = {f: pad_rows(_row(signals, f)) for f in program.signals}  # type: ignore[arg-type]
        self._packed: dict[int, Tensor] = {}

    def inputs(self) -> list[Tensor]:
        """All that may need a gradient, in the order of `Frame.gradients`."""
        return [*self.tensors.values(), *self.call.state.values(), *self.call.signals.values()]

    def matrix(self, number: int) -> Tensor:
        if number not in self._packed:
            self._packed[number] = panels(self.binding.matrices[number])
        return self._packed[number]


class Frame:
    """A bound layer, placed in the workspace of one plan."""

    def __init__(
        self, bound: BoundLayer, totals: Allocator | None, wants_input_gradient: bool
    ) -> None:
        self.bound, self.program = bound, bound.program
        self.wants_input_gradient = wants_input_gradient
        self.size = self.program.output.buffer.width
        self.input_lead = 0
        self.places: dict[Slot, Offset] = {}
        self.state_gradients: dict[str, Tensor] = {}
        self.trains = totals is not None
        if totals is None:
            return
        self.sum_row = padded(self.program.widest)
        self.sums = totals.take(self.program.sum_count * self.sum_row)
        for number in range(self.program.sum_count):
            self.places["sum", number] = self.sums.plus(number * self.sum_row)
        for number, (height, width) in enumerate(self.program.outer_shapes):
            self.places["outer", number] = totals.take(height * padded(width))
        for field in self.program.differentiable_signals:
            self.places["signal_gradient", field] = totals.take(bound.signals[field].numel())

    def place(self, buffer: Buffer) -> Offset:
        return self.places["buffer", buffer]

    def stand_on(self, below: "Frame") -> None:
        """Read the output of the layer below, and write its gradient, where that layer has them."""
        (field,) = self.program.inputs
        own, other = self.program, below.program
        self.places["buffer", own.inputs[field]] = below.place(other.output.buffer)
        self.places["buffer", own.input_gradients[field]] = below.place(other.output_gradient)
        self.input_lead = padded(below.size)

    def allocate(self, memory: Allocator, window: int, samples: int, *, lasting: bool) -> None:
        for buffer in self.program.buffers:
            if buffer.lasting == lasting and ("buffer", buffer) not in self.places:
                steps = window + 1 if buffer.kept else 2
                self.places["buffer", buffer] = memory.take(steps * samples * padded(buffer.width))

    def exchanges(
        self, buffers: Mapping[Field, Buffer], tensors: Mapping[str, Tensor]
    ) -> list[list[int]]:
        return [exchange(self.place(b), b.width, _row(tensors, f)) for f, b in buffers.items()]

    def forward(self, window: int) -> list[Command]:
        states = self.program.states
        rows = zip(self.exchanges(states, self.bound.call.state), states.values(), strict=True)
        loads: list[Command] = [
            (commands.read_state, [*row, window if b.kept else window & 1]) for row, b in rows
        ]
        return [*loads, (self.bound.kernels.forward, self._arguments(self.program.forward))]

    def write_state(self, final: Mapping[str, Tensor]) -> list[Command]:
        states = self.program.states
        rows = zip(self.exchanges(states, final), states.values(), strict=True)
        return [(commands.write_state, [*row, buffer.kept]) for row, buffer in rows]

    def backward(self, steps: int, final_gradients: Mapping[str, Tensor | None]) -> list[Command]:
        state = self.bound.call.state
        self.state_gradients = {
            n: v.new_empty(v.shape) for n, v in state.items() if v.requires_grad
        }
        loads: list[Command] = []
        stores: list[Command] = []
        for field, buffer in self.program.state_gradients.items():
            incoming = exchange(self.place(buffer), buffer.width, _row(final_gradients, field))
            loads.append((commands.read_state_gradient, [*incoming, steps, buffer.kept]))
            if (row := _row(self.state_gradients, field)) is not None:
                outgoing = exchange(self.place(buffer), buffer.width, row)
                stores.append((commands.write_state_gradient, outgoing))
        kernel = (self.bound.kernels.backward, self._arguments(self.program.backward))
        return [*loads, kernel, *stores]

    def gradients(self, totals: Tensor) -> Sequence[Tensor | None]:
        """The gradients of `bound.inputs()`, from the totals of all threads."""

        def block(start: int, *shape: int) -> Tensor:
            return totals[start : start + torch.Size(shape).numel()].view(shape)

        outers = [
            block(self.places["outer", number], height, padded(width))[:, :width]
            for number, (height, width) in enumerate(self.program.outer_shapes)
        ]
        sums = block(self.sums, self.program.sum_count, self.sum_row)
        found = self.bound.binding.gradients(sums, outers)
        call, signals = self.bound.call, dict[str, Tensor]()
        for field in self.program.differentiable_signals:
            if field.name not in signals:
                signals[field.name] = totals.new_zeros(call.signals[field.name].shape)
            total = block(self.places["signal_gradient", field], *self.bound.signals[field].shape)
            _row(signals, field).copy_(total[..., : field.width])  # type: ignore[union-attr]
        return [
            *map(found.get, self.bound.tensors),
            *map(self.state_gradients.get, call.state),
            *map(signals.get, call.signals),
        ]

    def _arguments(self, loop: compiler.Loop) -> list[int]:
        used = {
            step.matrix
            for step in loop.passes
            if isinstance(step, Product) and (self.wants_input_gradient or not step.optional)
        }
        return [self._argument(slot, used) for slot in self.bound.slots]

    def _argument(self, slot: Slot, used_matrices: set[int]) -> int:
        bound = self.bound
        match slot:
            case ("buffer" | "sum" | "outer" | "signal_gradient", _):
                return self.places.get(slot, 0)
            case ("inner" | "columns", (_, _, size)):
                return size
            case ("layer_row" | "out_row" | "left_row" | "right_row", (_, _, size)):
                return padded(size)
            case ("matrix", number):
                return bound.matrix(number).data_ptr() if number in used_matrices else 0
            case ("vector", number):
                return (
                    bound.vectors.data_ptr()
                    + number * bound.vectors.stride(0) * bound.vectors.itemsize
                )
            case ("signal", field):
                return bound.signals[field].data_ptr()
            case ("per_step" | "per_sample" as kind, field):
                signal, axis = bound.signals[field], kind == "per_sample"
                return signal.stride(int(axis)) if signal.shape[axis] > 1 else 0
        return {
            "constants": bound.constants.data_ptr(),
            "multiply": products.multiply.address,
            "add_outer": products.add_outer.address,
            "start": bound.call.start,
            "input_lead": self.input_lead,
            "wants_input_gradient": self.wants_input_gradient,
        }[slot[0]]
