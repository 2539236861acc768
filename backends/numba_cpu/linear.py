"""Matrix products of whole tensors, outside a time loop, that skip the zeros of the left factor.

The result is cut into tiles, which the threads share. A small result of a long sum is cut along
that sum instead. A convolution's patches are gathered block by block, and never stored whole.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from numba import types
from torch import Tensor

from .commands import copy
from .compilation import Tile, command, helper, record_type
from .masks import find_nonzero, transpose_bits
from .plan import Allocator, Section, execute, share_count
from .products import DEPTH, PANEL, multiply_block, padded
from .simd import CACHE_LINE_FLOATS, as_record, at, floats, integers, load, load_first, local, store

_TILE_ROWS, _TILE_PANELS = 8 * DEPTH, 8
_GATHERED_ROW = _TILE_ROWS + CACHE_LINE_FLOATS  # Not a power of 2, which would share cache sets.
_BLOCK_FLOATS = DEPTH * PANEL
_padded = helper(padded)


class Matrix(NamedTuple):
    """A matrix, or its transpose, whose row r is `runs` runs of `run` adjacent floats."""

    memory: Tensor
    starts: np.ndarray
    """The first float of each row, counted from that of `memory`."""
    run: int
    runs: int = 1
    run_stride: int = 0
    row_stride: int = 0
    """Of a plain matrix, which can be read where it lies. Else 0."""
    transposed: bool = False

    @classmethod
    def of(cls, values: "Tensor | Matrix") -> "Matrix":
        if isinstance(values, Matrix):
            return values
        if values.stride(0) == 1 != values.stride(1):
            return cls.of(values.T).T
        values = values if values.stride(1) == 1 else values.contiguous()
        (rows, columns), stride = values.shape, values.stride(0)
        return cls(values, np.arange(rows) * stride, columns, row_stride=stride)

    @property
    def T(self) -> "Matrix":
        return self._replace(transposed=not self.transposed)

    @property
    def shape(self) -> tuple[int, int]:
        rows, columns = len(self.starts), self.runs * self.run
        return (columns, rows) if self.transposed else (rows, columns)

    def words(self) -> Tensor:
        """The fields as compiled code reads them, with addresses for the first two."""
        addresses = self.memory.data_ptr(), torch.from_numpy(self.starts).data_ptr()
        return torch.from_numpy(np.array([*addresses, *self[2:]], np.int64))


_MATRIX = record_type(Matrix)


@helper
def _gather(target: Any, row: int, matrix: Any, corner: Any, shape: Any) -> None:
    """Copy a block of the matrix as it is stored, without transposing, to rows `row` apart."""
    (top, edge), (rows, columns) = corner, shape
    if matrix.transposed:
        top, edge, rows, columns = edge, top, columns, rows
    starts, done = at(integers(matrix.starts), top), 0
    while done < columns:
        run, first = divmod(edge + done, matrix.run)
        source = at(floats(matrix.memory), run * matrix.run_stride + first)
        width = min(matrix.run - first, columns - done)
        if width >= DEPTH:  # A known width needs no inner loop.
            width = DEPTH
            for r in range(rows):
                store(target, r * row + done, load(source, starts[r], DEPTH))
        else:
            for r in range(rows):
                copy(at(target, r * row + done), 1, at(source, starts[r]), 1, width)
        done += width


class _Operands(NamedTuple):
    """The arguments of `_multiply_tile`."""

    out: int
    transposed: int  # Whether `out` holds the transpose.
    left: int  # The address of `Matrix.words`.
    right: int
    bias: int  # Or 0.
    rows: int
    inner: int
    columns: int
    tile_rows: int
    tile_columns: int
    terms: int  # The length of each part into which the sum is cut.
    sums: int  # In the workspace: [panel, tile_rows, PANEL].
    gathered: int  # In the workspace: a block of `left`.


@helper
def _read_left(args: _Operands, masks: Any, corner: Any, shape: Any) -> Any:
    """Mark what is not 0 in a block. Return its address, its two strides, and if all is 0 or 1."""
    left, spikes = as_record(integers(args.left), _MATRIX), True
    (top, k), (height, depth) = corner, shape
    block, stride = floats(left.memory), left.row_stride
    if not stride:
        block, top, k = floats(args.gathered), 0, 0
        stride = _GATHERED_ROW if left.transposed else DEPTH
        _gather(block, stride, left, corner, shape)
    row, step = (1, stride) if left.transposed else (stride, 1)
    block = at(block, top * row + k * step)
    for first in range(0, height, DEPTH):
        rows = min(DEPTH, height - first)
        lines, length = (depth, rows) if left.transposed else (rows, depth)
        spikes &= find_nonzero(at(masks, first), at(block, first * row), stride, lines, length)
        if left.transposed:
            transpose_bits(at(masks, first), lines)
    return block, row, step, spikes


@helper
def _read_right(args: _Operands, block: Any, k: int, depth: int, edge: int, width: int) -> None:
    """Copy `depth` rows of one panel of `right` to the block."""
    right, stored = as_record(integers(args.right), _MATRIX), local(types.float32, _BLOCK_FLOATS)
    target, row = (stored, DEPTH) if right.transposed else (block, PANEL)
    _gather(target, row, right, (k, edge), (depth, width))
    for n in range(depth if right.transposed else 0):
        copy(at(block, n * PANEL), 1, at(stored, n), DEPTH, width)


@helper
def _write(args: _Operands, sums: Any, part: int, corner: Any, shape: Any) -> None:
    """Add the bias to a block of sums, and copy it to the result."""
    (top, edge), (height, width) = corner, shape
    out = at(floats(args.out), part * args.rows * args.columns)
    bias = load_first(floats(args.bias), edge, width if args.bias and part == 0 else 0, PANEL)
    for r in range(height):
        store(sums, r * PANEL, load(sums, r * PANEL, PANEL) + bias)
    if args.transposed:
        for n in range(width):
            copy(at(out, (edge + n) * args.rows + top), 1, at(sums, n), PANEL, height)
    else:
        for r in range(height):
            copy(at(out, (top + r) * args.columns + edge), 1, at(sums, r * PANEL), 1, width)


@command
def _multiply_tile(args: _Operands, tile: Tile) -> None:
    """Compute one tile of the result. Its number is passed as `tile.first_sample`."""
    rest, group = divmod(tile.first_sample, -(-args.columns // args.tile_columns))
    part, band = divmod(rest, -(-args.rows // args.tile_rows))
    top, edge, start = band * args.tile_rows, group * args.tile_columns, part * args.terms
    height = min(args.tile_rows, args.rows - top)
    columns = min(args.tile_columns, args.columns - edge)
    masks, block = local(types.int64, _TILE_ROWS), local(types.float32, _BLOCK_FLOATS)
    stop = min(start + args.terms, args.inner)
    for k in range(start, stop, DEPTH):
        depth = min(DEPTH, stop - k)
        left, row, step, spikes = _read_left(args, masks, (top, k), (height, depth))
        for c in range(0, columns, PANEL):
            width = min(PANEL, columns - c)
            _read_right(args, block, k, depth, edge + c, width)
            for first in range(0, height, DEPTH):
                sums = at(floats(args.sums), c * args.tile_rows + first * PANEL)
                source, own = at(left, first * row), at(masks, first)
                shape = (min(DEPTH, height - first), 1, _padded(width))
                multiply_block(
                    sums, PANEL, source, row, step, block, PANEL, own, shape, spikes, k == start
                )
                if k + depth == stop:
                    _write(args, sums, part, (top + first, edge + c), (shape[0], width))


def product(
    left: Tensor | Matrix,
    right: Tensor | Matrix,
    bias: Tensor | None = None,
    *,
    transposed: bool = False,
) -> Tensor:
    """Return `left @ right + bias`, or its transpose, as a contiguous tensor."""
    left, right = Matrix.of(left), Matrix.of(right)
    (rows, inner), columns = left.shape, right.shape[1]
    bias = None if bias is None else bias.contiguous()
    threads = share_count(rows * inner)
    parts = threads if inner > 4 * max(rows, columns) else 1
    terms = -(-inner // (parts * DEPTH)) * DEPTH
    parts, bands, panels = -(-inner // terms), -(-rows // _TILE_ROWS), -(-columns // PANEL)
    # Wide tiles read `left` less often, as long as each thread still has one.
    tile_panels = min(_TILE_PANELS, panels, max(1, parts * bands * panels // threads))
    groups = -(-panels // tile_panels)
    if parts == 1 and groups < 8 * threads and groups % threads:
        bands += -bands % threads
    tile_rows, tile_columns = -(-rows // bands), -(-panels // groups) * PANEL
    out = left.memory.new_empty(parts, *((columns, rows) if transposed else (rows, columns)))
    workspace, words = Allocator(), (left.words(), right.words())
    operands = _Operands(
        out=out.data_ptr(),
        transposed=transposed,
        left=words[0].data_ptr(),
        right=words[1].data_ptr(),
        bias=0 if bias is None else bias.data_ptr(),
        rows=rows,
        inner=inner,
        columns=columns,
        tile_rows=tile_rows,
        tile_columns=tile_columns,
        terms=terms,
        sums=workspace.take(tile_rows * tile_columns),
        gathered=workspace.take(_GATHERED_ROW * DEPTH),
    )
    section = Section(0, 1, 1, [(_multiply_tile, operands)])
    execute([section], parts * -(-rows // tile_rows) * groups, 1, workspace.end, 0)
    return out.sum(0) if parts > 1 else out[0]


class Linear(torch.autograd.Function):
    """`x @ weight.T + bias`. The product for the gradient of x is dense, and runs in `dense`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, dense: torch.dtype
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.dense = dense
        # Detached, since autograd forbids changing a view from a custom function in place.
        return product(x, weight.T, bias).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        x_gradient = weight_gradient = None
        second_order = torch.is_grad_enabled()
        if wanted[0] and (second_order or ctx.dense != torch.float32):
            x_gradient = gradient.to(ctx.dense) @ weight.to(ctx.dense)
        elif wanted[0]:
            x_gradient = product(gradient, weight)
        if wanted[1]:
            weight_gradient = (
                gradient.T @ x if second_order else product(x.T, gradient, transposed=True)
            )
        return x_gradient, weight_gradient, gradient.sum(0) if wanted[2] else None, None
