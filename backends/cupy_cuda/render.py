"""Writes passes of a program as a CUDA kernel that runs them for all steps.

Without a matrix product, a thread has one neuron of one sample. With one, a team of blocks has a
few samples, as `geometry` lays out.
"""

import functools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from neurobench_temporal.compiler import Buffer, Delay, Place, Pointwise, Product, Rank

from ..kernel_arguments import Argument, Kind
from .device_code import ARRIVALS_APART, PER_NEURON, RANK, RING, team_code
from .driver import Kernel
from .geometry import Geometry
from .signature import Signature, block
from .time_loop import TimeLoop

POINTWISE_THREADS, _RESIDENT_BLOCKS = 128, 4
_FETCHED_AT_ONCE, _MOST_STEPS_AHEAD = 24, 16


class Rendered(NamedTuple):
    kernel: Kernel
    arguments: list[Argument]


class Renderer:
    """Writes the source of one kernel."""

    def __init__(
        self,
        passes: Sequence[Pointwise | Product | Delay | Rank],
        kept: Collection[Buffer],
        widest: int,
        backward: bool,
    ) -> None:
        self.passes, self.signature = passes, Signature(kept)
        self.lefts = {step.left for step in passes if isinstance(step, Product | Rank)}
        self.loop = functools.partial(
            TimeLoop, signature=self.signature, widest=widest, backward=backward
        )

    def per_neuron(self, name: str) -> Rendered:
        """Render pointwise passes, with one thread for each neuron of each sample."""
        body = ["const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;"]
        for step in self.passes:
            assert isinstance(step, Pointwise)
            inside = (loop := self.loop([step])).pointwise(step)
            ahead = _FETCHED_AT_ONCE // (len(loop.fetched_rows) or 1)
            body += block(
                f"if (const Item at = {{i / {step.width}, int(i % {step.width})}}; at.b < batch)",
                loop.around(inside, max(1, min(_MOST_STEPS_AHEAD, ahead))),
            )
        source = PER_NEURON + self.signature.function(
            name, POINTWISE_THREADS, _RESIDENT_BLOCKS, body
        )
        return Rendered(Kernel(name, source, POINTWISE_THREADS), list(self.signature))

    def in_teams(self, name: str, geometry: Geometry) -> Rendered:
        """Render passes that include matrix products, with a team of blocks for each tile."""
        body = ["extern __shared__ __align__(16) float chip[];", "unsigned expected = 0;"]
        loop = self.loop([step for step in self.passes if isinstance(step, Pointwise)])
        inside: list[str] = []
        chip_end = geometry.scratch_floats
        staged, synchronized = None, False
        for step in self.passes:
            if isinstance(step, Pointwise | Delay):
                inside += loop.delay(step) if isinstance(step, Delay) else loop.pointwise(step)
                synchronized = False
                continue
            if step.left != staged:
                inside += self.stage(loop, step.left, geometry, synchronized)
                staged, synchronized = step.left, True
            rows, columns = step.left.buffer.width, step.out.buffer.width
            if isinstance(step, Rank):
                ranks = loop.write(step.out, f"rank<{rows}>(chip, at, first)")
                inside += ["__syncthreads();", *block(f"EACH({rows})", ranks), "__syncthreads();"]
                synchronized = False
                continue
            weights = self.signature.name(Kind.MATRIX, step.matrix)
            if geometry.on_chip:
                body.append(f"keep_on_chip<{rows}, {columns}>(chip + {chip_end}, {weights});")
                weights = f"chip + {chip_end}"
                chip_end += rows * geometry.share(columns)
            inside.append(f"multiply<{rows}, {columns}>(chip, {weights});")
            inside += block(
                f"EACH({columns})", loop.write(step.out, f"product<{columns}>(chip, e)")
            )
            synchronized = synchronized and step.out not in self.lefts
        body += block(
            "for (long long first = blockIdx.x / PARTS * SAMPLES; first < batch; "
            "first += gridDim.x / PARTS * SAMPLES)",
            loop.around(inside, ahead=1),
        )
        source = team_code(geometry) + RING * any(isinstance(s, Delay) for s in self.passes)
        source += RANK * any(isinstance(step, Rank) for step in self.passes)
        source += self.signature.function(name, geometry.threads, 1, body)
        kernel = Kernel(name, source, geometry.threads, geometry.shared_bytes, geometry.parts > 1)
        return Rendered(kernel, list(self.signature))

    def stage(
        self, loop: TimeLoop, left: Place, geometry: Geometry, synchronized: bool
    ) -> list[str]:
        """Return the statements that copy a product's left operand into shared memory."""
        width, signature = left.buffer.width, self.signature
        if geometry.parts == 1:
            return block(f"EACH({width})", [f"stage(chip, at, first, {loop.read(left)});"])
        signature.exchanged.add(left.buffer)
        arrivals = f"{signature.name(Kind.ARRIVALS)} + blockIdx.x / PARTS * {ARRIVALS_APART}"
        rows = signature.element(left, sample="first", n="0")
        return [
            *([] if synchronized else [f"team_barrier({arrivals}, expected);"]),
            f"stage_rows<{width}>(chip, &{rows}, batch - first);",
        ]
