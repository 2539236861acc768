"""Builds one plan for the forward and backward passes of all layers of a stack."""

import functools
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

import neurobench_temporal as ntb
from neurobench_temporal.compiler import Product, planned_program

from ..kernel_arguments import signal_stride
from . import commands, readout
from .frames import BoundLayer, Frame
from .operands import Lifetime
from .plan import Allocator, Command, Offset, Paged, Section, execute, share_count
from .products import DENSE_ROWS, DEPTH, padded
from .step_decoder import DecoderFrame

_FIRST_LEVEL_WEIGHTS, _SECOND_LEVEL_WEIGHTS = 1 << 13, 1 << 17  # As many as those caches hold.
_COPIED_AT_ONCE = 1 << 17
_WINDOW_ROWS = 512


def bind_stack(stack: ntb.Stack) -> list[BoundLayer]:
    cpu, steps = stack.x.device, len(stack.x)
    return [BoundLayer(planned_program(call.layer, cpu), call, steps) for call in stack.calls]


def differentiable(
    x: Tensor, layers: Sequence[BoundLayer], decoder: ntb.StepDecoder | None = None
) -> list[Tensor]:
    """Return the tensors that may need a gradient, in the order of `Sweep.run`."""
    return [x, *(tensor for layer in layers for tensor in layer.inputs()), *(decoder or ())]


class Sweep:
    """The workspace and the commands for one run over x [T, B, features]."""

    def __init__(
        self,
        layers: Sequence[BoundLayer],
        x: Tensor,
        *,
        trains: bool,
        own_totals: int = 0,
        lengths: Tensor | None = None,
        dropped: Mapping[int, ntb.Dropped] = MappingProxyType({}),
        decoder: ntb.StepDecoder | None = None,
    ) -> None:
        """Lay out the workspace, whose first `own_totals` floats are the caller's accumulators."""
        self.x, self.inputs = x, functools.partial(differentiable, x, layers, decoder)
        self.steps, self.batch = x.shape[:2]
        self.lengths = None if lengths is None else lengths.long().contiguous()
        self.x_gradient = self.new_sequence(*x.shape[2:]) if trains and x.requires_grad else None
        self.dropped = {
            number: (keep.contiguous(), x.new_full((1,), scale))
            for number, (keep, scale) in dropped.items()
        }

        memory = Allocator()
        memory.take(own_totals)
        totals = memory if trains else None
        self.frames = [
            Frame(layer, totals, n > 0 or self.x_gradient is not None)
            for n, layer in enumerate(layers)
        ]
        self.decoder = None if decoder is None else DecoderFrame(decoder, totals)
        self.total_floats = memory.end
        # Unless a gradient runs back through time, a window of steps is all that needs keeping.
        parts: list[Any] = [*(layer.program for layer in layers), *filter(None, [self.decoder])]
        keeps_all = trains and any(part.crosses_time for part in parts)
        self.samples = self._tile_samples(layers, self.steps if keeps_all else DEPTH)
        self.window = min(self.steps, max(1, _WINDOW_ROWS // self.samples))
        self.window = self.window if keeps_all else min(self.window, DEPTH)
        pages = -(-self.steps // self.window) if keeps_all else 1

        first_page = Allocator(memory.end, Paged)
        self._allocate(first_page, "page")
        self.page = first_page.end - memory.end if pages > 1 else 0
        """The floats between what two windows keep for the backward pass, or 0 if they share."""
        memory.end = first_page.end + (pages - 1) * self.page
        self._allocate(memory, "sweep")
        # One layer runs at a time, so all use the same memory for what no other kernel reads.
        self.floats = memory.end
        for frame in self.frames:
            scratch = Allocator(memory.end)
            frame.allocate(scratch, self.window, self.samples, "kernel")
            self.floats = max(self.floats, scratch.end)

    def new_sequence(self, *row: int) -> Tensor:
        """Return a tensor for the kernels to write. They leave out padding, which stays 0."""
        make = self.x.new_empty if self.lengths is None else self.x.new_zeros
        return make(self.steps, self.batch, *row)

    @property
    def _lengths_address(self) -> int:
        return 0 if self.lengths is None else self.lengths.data_ptr()

    def _allocate(self, memory: Allocator, lifetime: Lifetime) -> None:
        for n, frame in enumerate(self.frames):
            if n:
                frame.connect_to(self.frames[n - 1], lifetime)
            frame.allocate(memory, self.window, self.samples, lifetime)
            if lifetime == "page":
                rows = (self.window + 1) * self.samples
                size = rows * padded(frame.size)
                frame.passed = memory.take(size) if n in self.dropped else frame.output
                for source in self.frames[max(0, n - 1) : n + 1]:
                    frame.gate_by(source, memory, rows)
        if self.decoder is not None:
            self.decoder.allocate(memory, self.window, self.samples, lifetime)

    @classmethod
    def of(cls, stack: ntb.Stack, layers: Sequence[BoundLayer], **options: Any) -> "Sweep":
        options |= {"lengths": stack.lengths, "dropped": stack.dropped, "decoder": stack.decoder}
        return cls(layers, stack.x, **options)

    def _tile_samples(self, layers: Sequence[BoundLayer], held_steps: int) -> int:
        """Return the samples in a tile: the fewest that keep the matrix products efficient."""
        held_steps = min(held_steps, self.steps)
        looped = [
            step.left.buffer.width * step.out.buffer.width
            for layer in layers
            for step in layer.program.forward.inside
            if isinstance(step, Product) and step.matrix not in layer.program.ones
        ]
        wanted = max(1, DEPTH // held_steps)
        passes = (step for layer in layers for step in layer.program.forward.passes)
        if not any(isinstance(step, Product) for step in passes):
            # Copying then dominates, and neighbouring samples lie together in memory.
            widest = max(layer.program.widest for layer in layers)
            wanted = max(wanted, _COPIED_AT_ONCE // (held_steps * padded(widest)))
        if looped:
            # Larger tiles amortise short calls, and weights that do not stay in cache.
            is_large = sum(looped) > _FIRST_LEVEL_WEIGHTS or len(looped) > len(layers)
            groups = 4 if sum(looped) > _SECOND_LEVEL_WEIGHTS else 2 if is_large else 1
            wanted = max(wanted, DENSE_ROWS * groups)
        return min(wanted, -(-self.batch // share_count(self.batch)))

    def forward(self) -> list[Command]:
        first = self.frames[0]
        found = first.transfers(commands.read_sequence, first.program.inputs, {"x": self.x})
        for number, frame in enumerate(self.frames):
            found += frame.forward(self.window, self.page)
            found += self._drop(number, frame.passed, frame.output, ahead=1)
        if self.decoder is not None:
            found.append(self.decoder.forward(frame.passed, self.page))
        return found

    def _drop(self, layer: int, out: Offset, source: Offset, *, ahead: int) -> list[Command]:
        if layer not in self.dropped:
            return []
        keep, scale = self.dropped[layer]
        arguments = readout.Dropping(
            out=out,
            source=source,
            ahead=ahead,
            width=self.frames[layer].size,
            keep=keep.data_ptr(),
            flag_count=keep.numel(),
            step_stride=signal_stride(keep, 0),
            scale=scale.data_ptr(),
        )
        return [(readout.drop, arguments)]

    def backward(
        self, sources: Mapping[int, Sequence[Command]], final_gradients: Mapping[str, Tensor | None]
    ) -> list[Command]:
        """Return the backward pass. The commands `sources[n]` give layer n its output gradient."""
        found: list[Command] = []
        if self.decoder is not None:
            last = self.frames[-1]
            found.append(self.decoder.backward(last.passed, last.output_gradient))
        for number, frame in reversed(list(enumerate(self.frames))):
            found += sources.get(number, ())
            found += self._drop(number, frame.output_gradient, frame.output_gradient, ahead=0)
            found += frame.backward(self.page, final_gradients)
        if self.x_gradient is not None:
            first = self.frames[0]
            buffers = first.program.input_gradients
            found += first.transfers(commands.write_sequence, buffers, {"x": self.x_gradient})
        return found

    def pooled(self, pool: ntb.Pool) -> Tensor:
        return self.x.new_zeros(self.batch, padded(self.frames[pool.layer].size))

    def pool(self, pool: ntb.Pool, pooled: Tensor) -> Command:
        return commands.pool, _pooling(self.frames[pool.layer].passed, pool, pooled, adds=True)

    def pool_gradient(self, pool: ntb.Pool, gradient: Tensor, *, adds: bool) -> Command:
        buffer = self.frames[pool.layer].output_gradient
        return commands.pool_gradient, _pooling(buffer, pool, gradient, adds=adds)

    def count(self) -> tuple[list[Command], Tensor]:
        """Return commands that tally the input and each layer's output, into [layers + 1, B, 3]."""
        tallies = torch.zeros(len(self.frames) + 1, self.batch, 3, dtype=torch.int64)
        first = self.frames[0]
        counted = [(first, buffer, 0) for buffer in first.program.inputs.values()]
        counted += [(frame, *frame.program.output) for frame in self.frames]
        arguments = [
            commands.Counting(
                buffer=frame.buffers[buffer],
                width=buffer.width,
                ahead=ahead,
                lengths=self._lengths_address,
                tallies=tally.data_ptr(),
            )
            for (frame, buffer, ahead), tally in zip(counted, tallies, strict=True)
        ]
        return [(commands.count_activity, counting) for counting in arguments], tallies

    def over_time(self, steps: Sequence[Command], start: int = 0) -> Section:
        return Section(
            start, self.steps, self.window, steps, self.page, lengths=self._lengths_address
        )

    def both_ways(self, forward: Sequence[Command], backward: Sequence[Command]) -> list[Section]:
        """Return the sections that run `backward` on each window after `forward`."""
        if not self.page:
            return [self.over_time([*forward, *backward])]
        return [self.over_time(forward), self.over_time(backward)._replace(backwards=True)]

    def run(self, *sections: Section) -> list[Tensor | None]:
        """Run the sections. If training, return the gradients of `self.inputs()`."""
        totals = execute(sections, self.batch, self.samples, self.floats, self.total_floats)
        self.totals = totals
        if not self.frames[0].trains:
            return []
        parts: list[Any] = [*self.frames, *filter(None, [self.decoder])]
        return [self.x_gradient, *(g for part in parts for g in part.gradients(totals))]


class Counter:
    """Tallies spikes in the kernels, if any layer is recording."""

    def __init__(self, stack: ntb.Stack, sweep: Sweep) -> None:
        self.activities = [call.layer.activity for call in stack.calls]
        self.commands: list[Command] = []
        if any(self.activities):
            self.commands, self.tallies = sweep.count()

    def record(self) -> None:
        for number, activity in enumerate(self.activities):
            if activity is not None:
                activity.input.add(*self.tallies[number].sum(0).tolist())
                activity.output.add(*self.tallies[number + 1].sum(0).tolist())


def _pooling(buffer: Offset, pool: ntb.Pool, pooled: Tensor, *, adds: bool) -> commands.Pooling:
    return commands.Pooling(
        buffer=buffer,
        padded_width=pooled.shape[1],
        pooled=pooled.data_ptr(),
        weights=pool.weights.data_ptr(),
        step_stride=pool.weights.stride(0),
        sample_stride=pool.weights.stride(1),
        adds=adds,
    )
