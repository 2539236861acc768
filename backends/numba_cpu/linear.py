"""Matrix products of whole tensors, outside a time loop, that skip the zeros of the left factor.

The result is cut into tiles, which the threads share. A small result of a long sum is cut along
that sum instead.
"""

from typing import Any

import torch
from numba import types
from torch import Tensor

from .commands import copy
from .compilation import command, helper
from .plan import Offset, Section, execute, share_count
from .products import DEPTH, PANEL, multiply_block, padded, transpose_bits
from .simd import at, floats, load, load_first, local, nonzero_bits, splat, store

_TILE_ROWS = 8 * DEPTH
_BLOCK_FLOATS = DEPTH * PANEL
_padded = helper(padded)


@helper
def _find_masks(masks: Any, left: Any, row: int, step: int, rows: int, depth: int) -> None:
    """One of the strides `row` and `step` is 1."""
    lines, stride, length = (rows, row, depth) if step == 1 else (depth, step, rows)
    for line in range(DEPTH):
        values = load_first(left, line * stride, length if line < lines else 0, DEPTH)
        masks[line] = nonzero_bits(values)
    if step != 1:
        transpose_bits(masks)


@command
def _multiply_tile(args: Any, tile: Any) -> None:
    """Arguments: out, left and right, each with two strides; bias or 0; rows, inner, columns; the
    rows of a tile; the terms of a part of the sum; and scratch."""
    rows, inner, columns, tile_rows, terms = args[10], args[11], args[12], args[13], args[14]
    rest, panel = divmod(tile[0], -(-columns // PANEL))
    part, band = divmod(rest, -(-rows // tile_rows))
    top, edge, start = band * tile_rows, panel * PANEL, part * terms
    height, width = min(tile_rows, rows - top), min(PANEL, columns - edge)
    sums, masks = floats(args[15]), local(types.int64, DEPTH)
    block = local(types.float32, _BLOCK_FLOATS)
    for k in range(DEPTH):
        store(block, k * PANEL, splat(0.0, PANEL))
    for k in range(start, min(start + terms, inner), DEPTH):
        depth = min(DEPTH, inner - k)
        for n in range(depth):
            source = at(floats(args[6]), (k + n) * args[7] + edge * args[8])
            copy(at(block, n * PANEL), 1, source, args[8], width)
        for first in range(0, height, DEPTH):
            shape = (min(DEPTH, height - first), _padded(width))
            left = at(floats(args[3]), (top + first) * args[4] + k * args[5])
            _find_masks(masks, left, args[4], args[5], shape[0], depth)
            target = at(sums, first * PANEL)
            multiply_block(target, PANEL, left, args[4], args[5], block, masks, shape, k == start)
    bias = load_first(floats(args[9]), edge, width if args[9] and part == 0 else 0, PANEL)
    for r in range(height):
        store(sums, r * PANEL, load(sums, r * PANEL, PANEL) + bias)
        target = at(floats(args[0]), part * rows * columns + (top + r) * args[1] + edge * args[2])
        copy(target, args[2], at(sums, r * PANEL), 1, width)


def product(
    left: Tensor, right: Tensor, bias: Tensor | None = None, *, transposed: bool = False
) -> Tensor:
    """left @ right + bias, or its transpose. The result is contiguous."""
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
    factors = (out[0].T if transposed else out[0], left, right)
    arguments = [word for factor in factors for word in (factor.data_ptr(), *factor.stride())]
    arguments += [0 if bias is None else bias.data_ptr(), rows, inner, columns, tile_rows, terms]
    section = Section(0, 1, 1, [(_multiply_tile, [*arguments, Offset(0)])])
    with execute([section], parts * -(-rows // tile_rows) * panels, 1, tile_rows * PANEL, 0):
        return out.sum(0) if parts > 1 else out[0]


class Linear(torch.autograd.Function):
    """The gradient of x is dense. It takes the dtype `dense`."""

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
