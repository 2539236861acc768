"""Matrix products of whole tensors, outside a time loop, that skip the zeros of the left factor.

The result is cut into tiles, which the threads share. A small result of a long sum is cut along
that sum instead.
"""

from typing import Any, NamedTuple

import torch
from numba import types
from torch import Tensor

from .commands import copy
from .compilation import Tile, command, helper
from .plan import Offset, Section, execute, share_count
from .products import DEPTH, PANEL, find_nonzero, multiply_block, padded, transpose_bits
from .simd import at, floats, load, load_first, local, splat, store

_TILE_ROWS = 8 * DEPTH
_BLOCK_FLOATS = DEPTH * PANEL
_padded = helper(padded)


@helper
def _find_masks(masks: Any, left: Any, row: int, step: int, rows: int, depth: int) -> bool:
    """`find_nonzero` for a block of which one of the strides `row` and `step` is 1."""
    lines, stride, length = (rows, row, depth) if step == 1 else (depth, step, rows)
    spikes = find_nonzero(masks, left, stride, lines, length)
    if step != 1:
        transpose_bits(masks, lines)
    return spikes


class _Operands(NamedTuple):
    """The arguments of `_multiply_tile`. Each matrix has an address and two strides."""

    out: int
    out_row: int
    out_column: int
    left: int
    left_row: int
    left_column: int
    right: int
    right_row: int
    right_column: int
    bias: int  # Or 0.
    rows: int
    inner: int
    columns: int
    tile_rows: int
    terms: int  # The length of each part into which the sum is cut.
    scratch: int


@command
def _multiply_tile(args: _Operands, tile: Tile) -> None:
    """Compute one tile of the result. Its number is passed as `tile.first_sample`."""
    rows, inner, columns, tile_rows = args.rows, args.inner, args.columns, args.tile_rows
    rest, panel = divmod(tile.first_sample, -(-columns // PANEL))
    part, band = divmod(rest, -(-rows // tile_rows))
    top, edge, start = band * tile_rows, panel * PANEL, part * args.terms
    height, width = min(tile_rows, rows - top), min(PANEL, columns - edge)
    sums, masks = floats(args.scratch), local(types.int64, DEPTH)
    block = local(types.float32, _BLOCK_FLOATS)
    for k in range(DEPTH):
        store(block, k * PANEL, splat(0.0, PANEL))
    row, step = args.left_row, args.left_column
    for k in range(start, min(start + args.terms, inner), DEPTH):
        depth = min(DEPTH, inner - k)
        for n in range(depth):
            source = at(floats(args.right), (k + n) * args.right_row + edge * args.right_column)
            copy(at(block, n * PANEL), 1, source, args.right_column, width)
        for first in range(0, height, DEPTH):
            shape = (min(DEPTH, height - first), 1, _padded(width))
            left = at(floats(args.left), (top + first) * row + k * step)
            spikes = _find_masks(masks, left, row, step, shape[0], depth)
            target, fresh = at(sums, first * PANEL), k == start
            multiply_block(
                target, PANEL, left, row, step, block, PANEL, masks, shape, spikes, fresh
            )
    bias = load_first(floats(args.bias), edge, width if args.bias and part == 0 else 0, PANEL)
    out = at(floats(args.out), part * rows * columns + edge * args.out_column)
    for r in range(height):
        store(sums, r * PANEL, load(sums, r * PANEL, PANEL) + bias)
        copy(at(out, (top + r) * args.out_row), args.out_column, at(sums, r * PANEL), 1, width)


def product(
    left: Tensor, right: Tensor, bias: Tensor | None = None, *, transposed: bool = False
) -> Tensor:
    """Return `left @ right + bias`, or its transpose, as a contiguous tensor."""
    (rows, inner), columns = left.shape, right.shape[1]
    left = left if 1 in left.stride() else left.contiguous()
    bias = None if bias is None else bias.contiguous()
    threads, panels = share_count(rows * inner), -(-columns // PANEL)
    parts = threads if inner > 4 * max(rows, columns) else 1
    terms = -(-inner // (parts * DEPTH)) * DEPTH
    parts, bands = -(-inner // terms), -(-rows // _TILE_ROWS)
    if parts == 1 and panels < 8 * threads:
        bands += -bands % threads
    tile_rows = -(-rows // bands)
    out = left.new_empty(parts, *((columns, rows) if transposed else (rows, columns)))
    operands = _Operands(
        out=out.data_ptr(),
        out_row=1 if transposed else columns,
        out_column=rows if transposed else 1,
        left=left.data_ptr(),
        left_row=left.stride(0),
        left_column=left.stride(1),
        right=right.data_ptr(),
        right_row=right.stride(0),
        right_column=right.stride(1),
        bias=0 if bias is None else bias.data_ptr(),
        rows=rows,
        inner=inner,
        columns=columns,
        tile_rows=tile_rows,
        terms=terms,
        scratch=Offset(0),
    )
    section = Section(0, 1, 1, [(_multiply_tile, operands)])
    with execute([section], parts * -(-rows // tile_rows) * panels, 1, tile_rows * PANEL, 0):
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
