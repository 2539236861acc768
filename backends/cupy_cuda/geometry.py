"""How a time loop with matrix products is shared out among blocks.

A *team* of blocks takes a tile of samples through all steps. Each block has one part of the columns
of every row and matrix. Of the layouts that keep those columns in shared memory, a batch gets the
one with the shortest estimated step. If there is none, the matrices stay in global memory.
"""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from neurobench_temporal.compiler import Unsupported

from .driver import Limits

FLOAT_BYTES = 4
_WARP = 32
_MOST_THREADS = 512
_WEIGHTS_PER_THREAD = 16
_SAMPLES = (8, 4, 2, 1)
_BARRIER_CYCLES, _CYCLES_PER_PART, _PRODUCT_CYCLES = 3000, 8, 400

Shapes = tuple[tuple[int, int], ...]
"""Rows and columns of each matrix."""


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@dataclass(frozen=True)
class Geometry:
    """Teams of `parts` blocks for `samples` each. `on_chip` keeps matrices in shared memory."""

    shapes: Shapes
    parts: int
    samples: int
    on_chip: bool

    def share(self, width: int) -> int:
        """Return how many of a row's columns one block handles."""
        return ceil_div(width, self.parts)

    @property
    def matrix_floats(self) -> list[int]:
        """The size of one block's part of each matrix."""
        return [rows * self.share(columns) for rows, columns in self.shapes]

    @property
    def threads(self) -> int:
        warps = ceil_div(max(self.matrix_floats), _WARP * _WEIGHTS_PER_THREAD)
        return min(_MOST_THREADS, _WARP * warps)

    @property
    def staged_floats(self) -> int:
        """The size of a tile's left operand in shared memory."""
        return self.samples * max(rows for rows, _ in self.shapes)

    @property
    def scratch_floats(self) -> int:
        """The size of the left operand plus the threads' partial sums."""
        partial_sums = max(self.threads, *(self.share(columns) for _, columns in self.shapes))
        return self.staged_floats + self.samples * partial_sums

    @property
    def shared_bytes(self) -> int:
        return FLOAT_BYTES * (self.scratch_floats + self.on_chip * sum(self.matrix_floats))

    def blocks(self, batch: int, limits: Limits) -> int:
        teams = ceil_div(batch, self.samples)
        if self.parts > 1:  # Blocks that wait for one another need a multiprocessor each.
            teams = min(teams, limits.multiprocessors // self.parts)
        return teams * self.parts

    def cycles(self, batch: int, limits: Limits) -> float:
        """Estimate the clock cycles of a time step. Reads of shared memory limit a product."""
        teams_at_once = limits.multiprocessors // self.parts
        rounds = ceil_div(ceil_div(batch, self.samples), teams_at_once)
        reads = sum(self.matrix_floats) / _WARP * (1 + max(1, self.samples / 2))
        staging = self.staged_floats / 8 + _BARRIER_CYCLES + _CYCLES_PER_PART * self.parts
        return rounds * (reads + _PRODUCT_CYCLES * len(self.shapes) + staging * (self.parts > 1))


@functools.cache
def choose_geometry(shapes: Shapes, batch: int, limits: Limits) -> Geometry:
    def fitting(options: Iterable[Geometry]) -> list[Geometry]:
        return [option for option in options if option.shared_bytes <= limits.shared_bytes]

    layouts = itertools.product(range(1, limits.multiprocessors + 1), _SAMPLES)
    if on_chip := fitting(Geometry(shapes, *layout, on_chip=True) for layout in layouts):
        return min(on_chip, key=lambda geometry: geometry.cycles(batch, limits))
    widest = max(columns for _, columns in shapes)
    # Down to a warp's width, a block's reads of a row of weights still coalesce.
    parts = min(limits.multiprocessors, ceil_div(widest, _WARP))
    if off_chip := fitting(Geometry(shapes, parts, samples, False) for samples in _SAMPLES):
        return off_chip[0]
    raise Unsupported(f"a row of {widest:,} values does not fit in this GPU's shared memory")
