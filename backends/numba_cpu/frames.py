"""One layer's part of a plan: its kernels, their arguments and its buffers in the workspace."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import neurobench_temporal as ntb
from neurobench_temporal import compiler
from neurobench_temporal.compiler import Buffer, Field, Product, Program

from ..kernel_arguments import Kind, signal_stride
from . import across_neurons, commands, gated, narrowed, products, ring, vector_math
from .commands import Transfer
from .compilation import Native, load_generated
from .operands import Lifetime, lifetime_of
from .plan import Allocator, Command, Offset, Paged
from .products import PANEL, padded
from .render import render
from .simd import LANES

_FLOAT_BITS = 32


class _Kernels:
    """A program's compiled functions, and what stays the same in all their calls."""

    def __init__(self, program: Program) -> None:
        source, self.arguments = render(program)
        used = (key for kind, key in self.arguments if kind is Kind.BUFFER)
        self.buffers = {buffer: lifetime_of(buffer) for buffer in (*program.buffers, *used)}
        self.has_gate = any(kind is Kind.HAS_GATES for kind, _ in self.arguments)
        self.gated = {
            (step.matrix, step.gradient_of): (step.left.buffer.width, step.out.buffer.width)
            for step in program.backward.passes
            if isinstance(step, Product) and step.gradient_of and step.matrix not in program.ones
            if step.left.buffer.width >= gated.SHORTEST_DOT
        }
        """For each product that could gain from gates, by its matrix and gates: the shape."""
        self.functions = load_generated(source)
        self.constants = torch.tensor(program.constants, dtype=torch.float32)


_kernels = weakref.WeakKeyDictionary[Program, _Kernels]()


def _row(tensors: Mapping[str, Tensor | None], field: Field) -> Tensor | None:
    tensor = tensors.get(field.name)
    return None if tensor is None else field.of(tensor)


def pad_rows(tensor: Tensor) -> Tensor:
    width = tensor.shape[-1]
    if width != padded(width):
        tensor = functional.pad(tensor, (0, padded(width) - width))
    return tensor.contiguous()


def _in_blocks(rows: Tensor, width: int) -> Tensor:
    """Return rows [n, padded columns] as [column block, n, width]."""
    return rows.view(len(rows), -1, width).transpose(0, 1).contiguous()


def panels(matrix: Tensor) -> Tensor:
    """Return a matrix [in, out] as [panel, in, PANEL], the layout that `multiply` reads."""
    if spare := -matrix.shape[1] % PANEL:
        matrix = functional.pad(matrix, (0, spare))
    return _in_blocks(matrix, PANEL)


def transfer(
    buffer: Offset,
    width: int,
    tensor: Tensor | None,
    *,
    kept: bool = True,
    ahead: int = 0,
    window: int = 0,
    page: int = 0,
) -> Transfer:
    """Describe a copy between a buffer and a tensor [T, B, N] or [B, N]."""
    address, strides = (0, (0, 0)) if tensor is None else (tensor.data_ptr(), tensor.stride())
    per_step, per_sample, per_column = (0, *strides)[-3:]
    return Transfer(
        buffer, width, kept, address, per_step, per_sample, per_column, ahead, window, page
    )


class BoundLayer:
    """A layer's kernels and the values of one call. It keeps alive the tensors that they read."""

    def __init__(self, program: Program, call: ntb.LayerCall, steps: int) -> None:
        self.program = program
        self.call = call = compiler.kernel_call(program, call, steps)
        self.taps = [] if call.taps is None else [call.taps]
        self.blocked_taps = [_in_blocks(pad_rows(taps.detach()), LANES) for taps in self.taps]
        self.kernels = _kernels.get(program) or _kernels.setdefault(program, _Kernels(program))
        self.tensors = compiler.layer_tensors(call.layer)
        self.binding = program.bind(self.tensors)
        vectors = pad_rows(self.binding.vectors)
        self.vectors = _in_blocks(vectors, LANES) if len(vectors) else vectors
        signals = {name: value.detach() for name, value in call.signals.items()}
        self.signals = {f: pad_rows(_row(signals, f)) for f in program.signals}  # type: ignore[arg-type]
        self._packed: dict[int, Tensor] = {}
        self._transposed: dict[int, Tensor] = {}

    def inputs(self) -> list[Tensor]:
        """Return the tensors that may need a gradient, in the order of `Frame.gradients`."""
        call = self.call
        return [*self.tensors.values(), *call.state.values(), *call.signals.values(), *self.taps]

    def matrix(self, number: int) -> Tensor:
        if number not in self._packed:
            self._packed[number] = panels(self.binding.matrices[number])
        return self._packed[number]

    def transposed(self, number: int) -> Tensor:
        if number not in self._transposed:
            self._transposed[number] = pad_rows(self.binding.matrices[number].T)
        return self._transposed[number]


class Frame:
    """A bound layer with its offsets in the workspace. It trains if `totals` is given."""

    def __init__(
        self, bound: BoundLayer, totals: Allocator | None, wants_input_gradient: bool
    ) -> None:
        self.bound, self.program = bound, bound.program
        self.wants_input_gradient = wants_input_gradient
        self.size = self.program.output.buffer.width
        self.input_lead = 0
        self.buffers: dict[Buffer, Offset] = {}
        self.outers: dict[int, Offset] = {}
        self.signal_gradients: dict[Field, Offset] = {}
        self.state_gradients: dict[str, Tensor] = {}
        self.gates: dict[str, Offset] = {}
        self.trains = totals is not None
        self.sums, self.sum_row = Offset(0), padded(self.program.widest)
        self.ring = self.tap_gradient = self.scratch = Offset(0)
        self.passed = Offset(0)
        """The buffer with the layer's output after any dropout."""
        if totals is None:
            return
        for taps in bound.blocked_taps:
            self.tap_gradient = totals.take(taps.numel())
        self.sums = totals.take(self.program.sum_count * self.sum_row)
        for number, shape in enumerate(self.program.outer_shapes):
            self.outers[number] = totals.take(products.outer_floats(*shape))
        for field in self.program.differentiable_signals:
            self.signal_gradients[field] = totals.take(bound.signals[field].numel())

    def connect_to(self, below: "Frame", lifetime: Lifetime) -> None:
        """Take as input what the layer below passes on, and share the buffer of its gradient."""
        (field,) = self.program.inputs
        self.input_lead = padded(below.size)
        if lifetime == "page":
            self.buffers[self.program.inputs[field]] = below.passed
        else:
            self.buffers[self.program.input_gradients[field]] = below.output_gradient

    def gate_by(self, source: "Frame", memory: Allocator, rows: int) -> None:
        """Skip the gradients that cannot matter to the spikes of this frame or the one below."""
        name = "spikes" if source is self else "input"
        is_wanted = self.trains and any(own == name for _, own in self.bound.kernels.gated)
        if is_wanted and source.bound.kernels.has_gate:
            if "spikes" not in source.gates:
                source.gates["spikes"] = memory.take(rows * padded(source.size) // _FLOAT_BITS)
            self.gates[name] = source.gates["spikes"]

    def is_gated(self, product: tuple[int, str]) -> bool:
        return product in self.bound.kernels.gated and product[1] in self.gates

    @property
    def output(self) -> Offset:
        return self.buffers[self.program.output.buffer]

    @property
    def output_gradient(self) -> Offset:
        return self.buffers[self.program.output_gradient]

    def allocate(self, memory: Allocator, window: int, samples: int, lifetime: Lifetime) -> None:
        for taps in self.bound.blocked_taps if lifetime == "sweep" else ():
            self.ring = memory.take(samples * taps.numel())
        if lifetime == "kernel" and self.gates:
            sizes = (narrowed.scratch_floats(*shape) for shape in self.bound.kernels.gated.values())
            self.scratch = memory.take(max(sizes, default=0))
        for buffer, own in self.bound.kernels.buffers.items():
            if own == lifetime and buffer not in self.buffers:
                steps = window + 1 if buffer.kept else 2
                self.buffers[buffer] = memory.take(steps * samples * padded(buffer.width))

    def transfers(
        self,
        command: Native,
        buffers: Mapping[Field, Buffer],
        tensors: Mapping[str, Tensor | None],
        **fields: int,
    ) -> list[Command]:
        """Return `command` once for each buffer, with the tensor that has its field's name."""
        found: list[Command] = []
        for field, buffer in buffers.items():
            place, tensor = self.buffers[buffer], _row(tensors, field)
            found.append(
                (command, transfer(place, buffer.width, tensor, kept=buffer.kept, **fields))
            )
        return found

    def forward(self, window: int, page: int) -> list[Command]:
        found: list[Command] = []
        for field, buffer in self.program.states.items():
            back = page if isinstance(self.buffers[buffer], Paged) else 0
            given = {field: buffer}, self.bound.call.state
            found += self.transfers(commands.read_state, *given, window=window, page=back)
        kernel = self.bound.kernels.functions.forward
        return [*found, (kernel, self._arguments(self.program.forward))]

    def write_state(self, final: Mapping[str, Tensor]) -> list[Command]:
        return self.transfers(commands.write_state, self.program.states, final)

    def backward(self, page: int, final_gradients: Mapping[str, Tensor | None]) -> list[Command]:
        state, read = self.bound.call.state, commands.read_state_gradient
        self.state_gradients = {
            n: v.new_empty(v.shape) for n, v in state.items() if v.requires_grad
        }
        buffers = self.program.state_gradients
        wanted = {f: buffer for f, buffer in buffers.items() if f.name in self.state_gradients}
        return [
            *self.transfers(read, buffers, final_gradients, page=page),
            (self.bound.kernels.functions.backward, self._arguments(self.program.backward)),
            *self.transfers(commands.write_state_gradient, wanted, self.state_gradients),
        ]

    def gradients(self, totals: Tensor) -> Sequence[Tensor | None]:
        """Return the gradients of `bound.inputs()`, from the summed accumulators of all threads."""

        def block(start: int, *shape: int) -> Tensor:
            return totals[start : start + math.prod(shape)].view(shape)

        outers = [
            products.outer_total(totals, self.outers[number], *shape)
            for number, shape in enumerate(self.program.outer_shapes)
        ]
        count = self.program.sum_count
        shape, strides = (count, self.sum_row // LANES, LANES), (LANES, count * LANES, 1)
        sums = totals.as_strided(shape, strides, self.sums).flatten(1)
        found = self.bound.binding.gradients(sums, outers)
        call, signals = self.bound.call, dict[str, Tensor]()
        for field in self.program.differentiable_signals:
            if field.name not in signals:
                signals[field.name] = totals.new_zeros(call.signals[field.name].shape)
            total = block(self.signal_gradients[field], *self.bound.signals[field].shape)
            _row(signals, field).copy_(total[..., : field.width])  # type: ignore[union-attr]
        return [
            *map(found.get, self.bound.tensors),
            *map(self.state_gradients.get, call.state),
            *map(signals.get, call.signals),
            *(
                block(self.tap_gradient, *taps.shape).transpose(0, 1).flatten(1)[:, : self.size]
                for taps in self.bound.blocked_taps
            ),
        ]

    def _arguments(self, loop: compiler.Loop) -> list[int]:
        used = {
            step.matrix
            for step in loop.passes
            if isinstance(step, Product) and (self.wants_input_gradient or not step.optional)
        }
        # A matrix is packed when its address is asked for, so unused ones keep a null pointer.
        return [
            0 if kind is Kind.MATRIX and key not in used else _VALUES[kind](self, key)
            for kind, key in self.bound.kernels.arguments
        ]


_VALUES: dict[Kind, Callable[[Frame, Any], int]] = {
    Kind.VECTOR: lambda frame, _: frame.bound.vectors.data_ptr(),
    Kind.MATRIX: lambda frame, number: frame.bound.matrix(number).data_ptr(),
    Kind.SIGNAL: lambda frame, field: frame.bound.signals[field].data_ptr(),
    Kind.STEP_STRIDE: lambda frame, field: signal_stride(frame.bound.signals[field], 0),
    Kind.SAMPLE_STRIDE: lambda frame, field: signal_stride(frame.bound.signals[field], 1),
    Kind.TAPS: lambda frame, _: frame.bound.blocked_taps[0].data_ptr(),
    Kind.LAGS: lambda frame, _: len(frame.bound.taps[0]),
    Kind.START: lambda frame, _: frame.bound.call.start,
    Kind.BUFFER: lambda frame, buffer: frame.buffers[buffer],
    Kind.CONSTANTS: lambda frame, _: frame.bound.kernels.constants.data_ptr(),
    Kind.SIGNAL_GRADIENT: lambda frame, field: frame.signal_gradients.get(field, 0),
    Kind.SUM: lambda frame, _: frame.sums,
    Kind.OUTER: lambda frame, number: frame.outers.get(number, 0),
    Kind.TAP_GRADIENT: lambda frame, _: frame.tap_gradient,
    Kind.RING: lambda frame, _: frame.ring,
    Kind.DELAY: lambda *_: ring.delay.address,
    Kind.FUNCTION: lambda _, op: vector_math.in_place(op).address,
    Kind.GATES: lambda frame, name: frame.gates.get(name, 0),
    Kind.HAS_GATES: lambda frame, _: "spikes" in frame.gates,
    Kind.MULTIPLY_GATED: lambda frame, key: frame.is_gated(key) and gated.multiply_gated.address,
    Kind.TRANSPOSED: lambda frame, key: (
        frame.is_gated(key) and frame.bound.transposed(key[0]).data_ptr()
    ),
    Kind.SCRATCH: lambda frame, _: frame.scratch,
    Kind.RANK: lambda *_: across_neurons.rank.address,
    Kind.TIMES_ONES: lambda *_: across_neurons.times_ones.address,
    Kind.WIDTH: lambda _, key: key[-1],
    Kind.PADDED_WIDTH: lambda _, key: padded(key[-1]),
    Kind.INPUT_LEAD: lambda frame, _: frame.input_lead,
    Kind.WANTS_INPUT_GRADIENT: lambda frame, _: frame.wants_input_gradient,
    Kind.MULTIPLY: lambda _, key: products.multiplier(*key[1:]).address,
    Kind.ADD_OUTER: lambda *_: products.add_outer.address,
}
"""How to get the value of each kind of argument, given its key."""
