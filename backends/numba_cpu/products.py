"""Matrix products that skip zeros: each spike costs one row of weights, and a zero costs nothing.

Both products are cut into blocks of DEPTH rows by PANEL columns of the right operand, which stay
in the first-level cache. One 64-bit mask says which of those rows an output needs. Outputs that
need mostly the same rows are computed together. Both methods add in the same order, so the choice
never changes a result.
"""

from typing import Any

from numba import types

from .compilation import helper, native
from .simd import (
    FLOATS,
    LANES,
    at,
    count_bits,
    load,
    local,
    lowest_bit,
    multiply_add,
    nonzero_bits,
    splat,
    store,
)

DEPTH = 64
PANEL = 8 * LANES
ROW_ALIGNMENT = 2 * LANES
DENSE_ROWS = 4
_HALF_PANEL = PANEL // 2
_BLOCK_FLOATS = DEPTH * PANEL
_MASK_COUNT = 256
_SHARED_PERCENT = 65
_WIDE = _HALF_PANEL if LANES == 16 else ROW_ALIGNMENT  # Half of the registers hold sums.


def padded(width: int) -> int:
    """Return the number of floats that a row of `width` values occupies."""
    return (width + ROW_ALIGNMENT - 1) // ROW_ALIGNMENT * ROW_ALIGNMENT


_padded = helper(padded)


@helper
def low_bits(count: int) -> int:
    return -1 if count >= DEPTH else (1 << count) - 1


def _sparse_kernel(lanes: int) -> Any:
    """Return a kernel for one output row, which reads only the block rows in its mask."""

    @helper
    def kernel(out: Any, left: Any, step: int, block: Any, mask: int, fresh: bool) -> None:
        total = splat(0.0, lanes) if fresh else load(out, 0, lanes)
        while mask:
            k = lowest_bit(mask)
            mask &= mask - 1
            total = multiply_add(splat(left[k * step], lanes), load(block, k * PANEL, lanes), total)
        store(out, 0, total)

    return kernel


_sparse_panel = _sparse_kernel(PANEL)
_sparse_half = _sparse_kernel(_HALF_PANEL)
_sparse_quarter = _sparse_kernel(ROW_ALIGNMENT)


def _shared_kernel(lanes: int) -> Any:
    """Return a kernel for four output rows, which reads each block row that any of them needs."""

    @helper
    def kernel(
        out: Any, out_row: int, left: Any, row: int, step: int, block: Any, mask: int, fresh: bool
    ) -> None:
        if fresh:
            a = b = c = d = splat(0.0, lanes)
        else:
            a, b = load(out, 0, lanes), load(out, out_row, lanes)
            c, d = load(out, 2 * out_row, lanes), load(out, 3 * out_row, lanes)
        while mask:
            k = lowest_bit(mask)
            mask &= mask - 1
            right = load(block, k * PANEL, lanes)
            a = multiply_add(splat(left[k * step], lanes), right, a)
            b = multiply_add(splat(left[k * step + row], lanes), right, b)
            c = multiply_add(splat(left[k * step + 2 * row], lanes), right, c)
            d = multiply_add(splat(left[k * step + 3 * row], lanes), right, d)
        store(out, 0, a)
        store(out, out_row, b)
        store(out, 2 * out_row, c)
        store(out, 3 * out_row, d)

    return kernel


_shared_wide, _shared_narrow = _shared_kernel(_WIDE), _shared_kernel(ROW_ALIGNMENT)


@helper
def multiply_block(
    out: Any,
    out_row: int,
    left: Any,
    row: int,
    step: int,
    block: Any,
    masks: Any,
    shape: tuple[int, int],
    fresh: bool,
) -> None:
    """out[r] += Σ_k left[r·row + k·step] · block[k]; `fresh` starts from zero instead."""
    rows, columns = shape
    for first in range(0, rows, DENSE_ROWS):
        last = min(first + DENSE_ROWS, rows)
        filled = union = 0
        for r in range(first, last):
            filled += count_bits(masks[r])
            union |= masks[r]
        if last - first == DENSE_ROWS and 100 * filled > _SHARED_PERCENT * DENSE_ROWS * count_bits(
            union
        ):
            target, source = at(out, first * out_row), at(left, first * row)
            wide = columns - columns % _WIDE
            for c in range(0, wide, _WIDE):
                _shared_wide(at(target, c), out_row, source, row, step, at(block, c), union, fresh)
            if wide < columns:
                _shared_narrow(
                    at(target, wide), out_row, source, row, step, at(block, wide), union, fresh
                )
        elif filled or fresh:
            for r in range(first, last):
                target, source = at(out, r * out_row), at(left, r * row)
                if columns == PANEL:
                    _sparse_panel(target, source, step, block, masks[r], fresh)
                    continue
                c = columns & _HALF_PANEL
                if c:
                    _sparse_half(target, source, step, block, masks[r], fresh)
                if c < columns:
                    _sparse_quarter(at(target, c), source, step, at(block, c), masks[r], fresh)


@native(FLOATS, FLOATS, FLOATS, types.int64, types.int64, types.int64)
def multiply(out: Any, left: Any, panels: Any, rows: int, inner: int, columns: int) -> None:
    """out[rows, columns] = left[rows, inner] · matrix, the matrix as [panel, inner, PANEL]."""
    masks = local(types.int64, _MASK_COUNT)
    left_row, out_row = _padded(inner), _padded(columns)
    for first in range(0, rows, DEPTH):
        count = min(DEPTH, rows - first)
        for k in range(0, inner, DEPTH):
            depth = min(DEPTH, inner - k)
            source = at(left, first * left_row + k)
            for r in range(count):
                masks[r] = nonzero_bits(load(source, r * left_row, DEPTH)) & low_bits(depth)
            for c in range(0, out_row, PANEL):
                target, block = at(out, first * out_row + c), at(panels, c * inner + k * PANEL)
                shape = (count, min(PANEL, out_row - c))
                multiply_block(target, out_row, source, left_row, 1, block, masks, shape, k == 0)


@helper
def transpose_bits(words: Any) -> None:
    """Transpose a 64 × 64 bit matrix by swapping ever smaller off-diagonal squares."""
    size, low = 32, 0xFFFFFFFF
    while size:
        for corner in range(0, DEPTH, 2 * size):
            for i in range(corner, corner + size):
                difference = ((words[i] >> size) ^ words[i + size]) & low
                words[i] ^= difference << size
                words[i + size] ^= difference
        size >>= 1
        low ^= low << size


@native(FLOATS, FLOATS, FLOATS, types.int64, types.int64, types.int64)
def add_outer(total: Any, left: Any, right: Any, rows: int, height: int, columns: int) -> None:
    """total[height, columns] += left[rows, height]ᵀ · right[rows, columns]."""
    masks = local(types.int64, _MASK_COUNT)
    block = local(types.float32, _BLOCK_FLOATS)
    left_row, out_row = _padded(height), _padded(columns)
    for k in range(0, rows, DEPTH):
        depth = min(DEPTH, rows - k)
        for first in range(0, height, _MASK_COUNT):
            count = min(_MASK_COUNT, height - first)
            source = at(left, k * left_row + first)
            for i in range(0, count, DEPTH):
                for r in range(DEPTH):
                    bits = nonzero_bits(load(source, r * left_row + i, DEPTH)) if r < depth else 0
                    masks[i + r] = bits
                transpose_bits(at(masks, i))
            for c in range(0, out_row, PANEL):
                for r in range(depth):
                    store(block, r * PANEL, load(right, (k + r) * out_row + c, PANEL))
                target = at(total, first * out_row + c)
                shape = (count, min(PANEL, out_row - c))
                multiply_block(target, out_row, source, 1, left_row, block, masks, shape, False)
