"""How a time loop with matrix products is shared out among blocks.

A *team* of blocks takes a tile of samples through all steps. Each block has one part of the columns
of every row and matrix. Teams are as small as lets each block keep its columns of the matrices in
shared memory. If no team is large enough, the matrices stay in global memory, behind the L2 cache.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from neurobench_temporal.compiler import Unsupported

from .driver import Limits

FLOAT_BYTES = 4
_WARP = 32
_MOST_THREADS = 512
_WEIGHTS_PER_THREAD = 16
_SAMPLES_OFF_CHIP = (8, 4, 2, 1)


def ceil_div(count: int, size: int) -> int:
    return -(-count // size)


@dataclass(frozen=True)
class Geometry:
    shapes: Sequence[tuple[int, int]]
    """Rows and columns of each matrix."""
    parts: int
    samples: int
    on_chip: bool

    def share(self, width: int) -> int:
        """The columns that one block has of a row."""
        return ceil_div(width, self.parts)

    @property
    def matrix_floats(self) -> list[int]:
        """One block's part of each matrix."""
        return [rows * self.share(columns) for rows, columns in self.shapes]

    @property
    def threads(self) -> int:
        warps = ceil_div(max(self.matrix_floats), _WARP * _WEIGHTS_PER_THREAD)
        return min(_MOST_THREADS, _WARP * warps)

    @property
    def staged_floats(self) -> int:
        """A tile's left operand."""
        return self.samples * max(rows for rows, _ in self.shapes)

    @property
    def scratch_floats(self) -> int:
        """That operand, and the threads' partial sums."""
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


def choose_geometry(shapes: Sequence[tuple[int, int]], limits: Limits) -> Geometry:
    # The larger the teams, the fewer run at once, so the more samples each must take.
    options = [
        Geometry(shapes, parts, 2 if parts == 1 else 4 if parts <= 4 else 8, on_chip=True)
        for parts in range(1, limits.multiprocessors + 1)
    ]
    widest = max(columns for _, columns in shapes)
    # Down to a warp's width, a block's reads of a row of weights still coalesce.
    off_chip = Geometry(shapes, min(limits.multiprocessors, ceil_div(widest, _WARP)), 1, False)
    options += [replace(off_chip, samples=samples) for samples in _SAMPLES_OFF_CHIP]
    for geometry in options:
        if geometry.shared_bytes <= limits.shared_bytes:
            return geometry
    raise Unsupported(f"a row of {widest:,} values does not fit in this GPU's shared memory")
