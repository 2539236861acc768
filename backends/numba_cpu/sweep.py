"""Builds one plan for the forward and backward passes of all layers of a stack."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

import neurobench_temporal as ntb
from neurobench_temporal.compiler import Product

from . import commands
from .frames import BoundLayer, Frame
from .plan import Allocator, Command, Offset, Section, execute, share_count
from .products import DENSE_ROWS, DEPTH, padded

_CACHED_WEIGHTS = 1 << 16
_COPIED_AT_ONCE = 1 << 17


class Sweep:
    """The workspace and the commands for one run over x [T, B, features]."""

    def __init__(
        self, layers: Sequence[BoundLayer], x: Tensor, *, trains: bool, own_totals: int = 0
    ) -> None:
        """Lay out the workspace, whose first `own_totals` floats are the caller's accumulators."""
        self.x = x
        self.steps, self.batch = x.shape[:2]
        # Unless a gradient runs back through time, a window of steps is all that needs keeping.
        keeps_all = trains and any(layer.program.crosses_time for layer in layers)
        self.window = self.steps if keeps_all else min(self.steps, DEPTH)
        self.samples = self._tile_samples(layers)
        self.x_gradient = x.new_empty(x.shape) if trains and x.requires_grad else None

        memory = Allocator()
        memory.take(own_totals)
        self.frames = [
            Frame(layer, memory if trains else None, n > 0 or self.x_gradient is not None)
            for n, layer in enumerate(layers)
        ]
        self.total_floats = memory.end
        for n, frame in enumerate(self.frames):
            if n:
                frame.connect_to(self.frames[n - 1])
            frame.allocate(memory, self.window, self.samples, lasting=True)
        # One layer runs at a time, so all use the same memory for what no other kernel reads.
        self.floats = memory.end
        for frame in self.frames:
            scratch = Allocator(memory.end)
            frame.allocate(scratch, self.window, self.samples, lasting=False)
            self.floats = max(self.floats, scratch.end)

    def _tile_samples(self, layers: Sequence[BoundLayer]) -> int:
        """Return the samples in a tile: the fewest that keep the matrix products efficient."""
        looped = [
            step.left.buffer.width * step.out.buffer.width
            for layer in layers
            for step in layer.program.forward.inside
            if isinstance(step, Product)
        ]
        wanted = max(1, DEPTH // self.window)
        passes = (step for layer in layers for step in layer.program.forward.passes)
        if not any(isinstance(step, Product) for step in passes):
            # Copying then dominates, and neighbouring samples lie together in memory.
            widest = max(layer.program.widest for layer in layers)
            wanted = max(wanted, _COPIED_AT_ONCE // (self.window * padded(widest)))
        if looped:
            # Larger tiles amortise short calls, and weights that do not stay in cache.
            groups = (
                4 if sum(looped) > 2 * _CACHED_WEIGHTS else 2 if len(looped) > len(layers) else 1
            )
            wanted = max(wanted, DENSE_ROWS * groups)
        return min(wanted, -(-self.batch // share_count(self.batch)))

    def output(self, layer: int) -> Offset:
        frame = self.frames[layer]
        return frame.buffers[frame.program.output.buffer]

    def output_gradient(self, layer: int) -> Offset:
        frame = self.frames[layer]
        return frame.buffers[frame.program.output_gradient]

    def forward(self) -> list[Command]:
        first = self.frames[0]
        reads = first.transfers(commands.read_sequence, first.program.inputs, {"x": self.x})
        return reads + [command for frame in self.frames for command in frame.forward(self.window)]

    def backward(
        self, sources: Mapping[int, Sequence[Command]], final_gradients: Mapping[str, Tensor | None]
    ) -> list[Command]:
        """Return the backward pass. The commands `sources[n]` give layer n its output gradient."""
        found: list[Command] = []
        for number, frame in reversed(list(enumerate(self.frames))):
            found += [*sources.get(number, ()), *frame.backward(self.steps, final_gradients)]
        if self.x_gradient is not None:
            first = self.frames[0]
            buffers = first.program.input_gradients
            found += first.transfers(commands.write_sequence, buffers, {"x": self.x_gradient})
        return found

    def pooled(self, pool: ntb.Pool) -> Tensor:
        return self.x.new_zeros(self.batch, padded(self.frames[pool.layer].size))

    def pool(self, pool: ntb.Pool, pooled: Tensor) -> Command:
        return commands.pool, _pooling(self.output(pool.layer), pool, pooled, adds=True)

    def pool_gradient(self, pool: ntb.Pool, gradient: Tensor, *, adds: bool) -> Command:
        return commands.pool_gradient, _pooling(
            self.output_gradient(pool.layer), pool, gradient, adds=adds
        )

    def count(self, lengths: Tensor | None) -> tuple[list[Command], Tensor]:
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
                lengths=0 if lengths is None else lengths.data_ptr(),
                tallies=tally.data_ptr(),
            )
            for (frame, buffer, ahead), tally in zip(counted, tallies, strict=True)
        ]
        return [(commands.count_activity, counting) for counting in arguments], tallies

    def over_time(self, steps: Sequence[Command], start: int = 0) -> Section:
        return Section(start, self.steps, self.window, steps)

    def run(self, *sections: Section) -> list[Tensor | None]:
        """Run the sections. If training, return the gradients of x and of each layer's inputs."""
        with execute(sections, self.batch, self.samples, self.floats, self.total_floats) as shares:
            self.totals = totals = shares.sum(0)
        if not self.frames[0].trains:
            return []
        return [self.x_gradient, *(g for frame in self.frames for g in frame.gradients(totals))]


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
