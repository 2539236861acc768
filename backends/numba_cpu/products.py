"""Matrix products that skip zeros: each spike costs one row of weights, and a zero costs nothing.

Both products are cut into blocks of PANEL columns of the right operand, which stay in the
first-level cache. Each 64-bit mask says which of DEPTH rows an output needs. Outputs that need
mostly the same rows are computed together. All methods add in the same order, so the choice never
changes a result.
"""

from typing import Any

from numba import types
from torch import Tensor

from .compilation import Native, helper, native
from .masks import find_nonzero, row_mask, transpose_bits
from .row_sums import DEPTH as DEPTH
from .row_sums import MASK_STRIDE, row_sums
from .simd import (
    FLOATS,
    LANES,
    at,
    count_bits,
    load,
    local,
    store,
)

_PANEL_VECTORS = 8
PANEL = _PANEL_VECTORS * LANES
DENSE_ROWS = 4
_WORDS = 16 // LANES
"""The masks that cover a block of 32 KB."""
_MOST_WORDS = 4
"""The same where so few outputs read the block that it need not stay in cache."""
_BLOCK_FLOATS = _WORDS * DEPTH * PANEL
_MASK_COUNT = _MOST_WORDS * MASK_STRIDE
_SHARED_VECTORS = 4 if LANES == 16 else 3  # As many sums as the registers hold.
_SAMPLED_EVERY = 31
_LARGEST_DOUBLED_TOTAL = 1 << 16
_LATENCY = 8
"""The time of one addition that the next waits for, in loads of a vector."""

_add_spikes = row_sums(1, _PANEL_VECTORS, weighted=False)
_add_values = row_sums(1, _PANEL_VECTORS, weighted=True)
_add_shared = row_sums(DENSE_ROWS, _SHARED_VECTORS, weighted=True)


def padded(width: int) -> int:
    """Return the number of floats that a row of `width` values occupies."""
    return (width + LANES - 1) & -LANES


_padded = helper(padded)


@helper
def multiply_block(
    out: Any,
    out_row: int,
    left: Any,
    row: int,
    step: int,
    block: Any,
    block_row: int,
    masks: Any,
    shape: tuple[int, int, int],
    spikes: bool,
    fresh: bool,
) -> None:
    """out[r] += Σ_k left[r·row + k·step] · block[k]; `fresh` starts from zero instead.

    `shape` counts rows, masks for each, and columns. `spikes` says that `left` is 0 or 1.
    """
    rows, words, vectors = shape[0], shape[1], shape[2] // LANES
    alone = max(_LATENCY, vectors + (0 if spikes else 2))
    together = max(_LATENCY, DENSE_ROWS * vectors)
    unions = local(types.int64, _MASK_COUNT)
    for first in range(0, rows, DENSE_ROWS):
        is_shared = first + DENSE_ROWS <= rows and DENSE_ROWS * alone > together
        if is_shared:
            saved = 0
            for word in range(words):
                own = at(masks, word * MASK_STRIDE + first)
                a, b, c, d = own[0], own[1], own[2], own[3]
                unions[word * MASK_STRIDE] = a | b | c | d
                saved += alone * (count_bits(a) + count_bits(b) + count_bits(c) + count_bits(d))
                saved -= together * count_bits(a | b | c | d)
            is_shared = saved > 0
        if is_shared:
            source = at(left, first * row)
            for n in range(0, vectors, _SHARED_VECTORS):
                target, part = at(out, first * out_row + n * LANES), at(block, n * LANES)
                count = min(_SHARED_VECTORS, vectors - n)
                _add_shared(
                    target, out_row, source, row, step, part, block_row, unions, words, fresh, count
                )
            continue
        for r in range(first, min(first + DENSE_ROWS, rows)):
            target, source, own = at(out, r * out_row), at(left, r * row), at(masks, r)
            if not (fresh or own[0] or words > 2 or own[(words - 1) * MASK_STRIDE]):
                continue  # There is nothing to add.
            if spikes:
                _add_spikes(target, 0, source, 0, 0, block, block_row, own, words, fresh, vectors)
            else:
                _add_values(
                    target, 0, source, 0, step, block, block_row, own, words, fresh, vectors
                )


@native(FLOATS, FLOATS, FLOATS, types.int64, types.int64, types.int64)
def multiply(out: Any, left: Any, panels: Any, rows: int, inner: int, columns: int) -> None:
    """out[rows, columns] = left[rows, inner] · matrix, the matrix as [panel, inner, PANEL]."""
    masks = local(types.int64, _MASK_COUNT)
    left_row, out_row = _padded(inner), _padded(columns)
    reach = DEPTH * (_WORDS if rows > DENSE_ROWS else _MOST_WORDS)
    for first in range(0, rows, _WORDS * DEPTH):
        count = min(_WORDS * DEPTH, rows - first)
        for k in range(0, inner, reach):
            source, spikes, words = at(left, first * left_row + k), True, 0
            for i in range(0, min(reach, inner - k), DEPTH):
                own, depth = at(masks, words * MASK_STRIDE), min(DEPTH, inner - k - i)
                spikes &= find_nonzero(own, at(source, i), left_row, count, depth)
                words += 1
            for c in range(0, out_row, PANEL):
                target, block = at(out, first * out_row + c), at(panels, c * inner + k * PANEL)
                shape = (count, words, min(PANEL, out_row - c))
                multiply_block(
                    target, out_row, source, left_row, 1, block, PANEL, masks, shape, spikes, k == 0
                )


@native(FLOATS, FLOATS, FLOATS, types.int64, types.int64, types.int64)
def _multiply_narrow(out: Any, left: Any, panel: Any, rows: int, inner: int, columns: int) -> None:
    masks = local(types.int64, DEPTH)
    left_row, out_row = _padded(inner), _padded(columns)
    for first in range(0, rows, DEPTH):
        source, target = at(left, first * left_row), at(out, first * out_row)
        shape = (min(DEPTH, rows - first), 1, out_row)
        spikes = find_nonzero(masks, source, left_row, shape[0], inner)
        multiply_block(
            target, out_row, source, left_row, 1, panel, PANEL, masks, shape, spikes, True
        )


def multiplier(inner: int, columns: int) -> Native:
    """Return `multiply`, or for a matrix of one block its twin that is quicker to call."""
    return _multiply_narrow if inner <= DEPTH and columns <= PANEL else multiply


@helper
def sampled_nonzero(left: Any, rows: int, width: int) -> float:
    """Estimate from a few rows how many values are not 0."""
    found = sampled = 0
    stride = min(_SAMPLED_EVERY, rows // 2 + 1)
    for r in range(stride // 2, rows, stride):
        sampled += 1
        for i in range(0, width, DEPTH):
            found += count_bits(row_mask(at(left, r * _padded(width) + i), width - i))
    return found * rows / sampled


@native(FLOATS, FLOATS, FLOATS, types.int64, types.int64, types.int64)
def add_outer(total: Any, left: Any, right: Any, rows: int, height: int, columns: int) -> None:
    """Add left[rows, height]ᵀ · right[rows, columns] to a total of `outer_floats`.

    A small total holds a matrix [height, columns] and a transposed one, and the product goes to
    whichever lets it skip more zeros. `outer_total` gives their sum.
    """
    loads = sampled_nonzero(left, rows, height) * _padded(columns)
    is_small = height * columns <= _LARGEST_DOUBLED_TOTAL
    if is_small and 2 * sampled_nonzero(right, rows, columns) * _padded(height) < loads:
        total = at(total, height * _padded(columns))
        left, right, height, columns = right, left, columns, height
    masks = local(types.int64, _MASK_COUNT)
    packed = local(types.float32, _BLOCK_FLOATS)
    left_row, out_row = _padded(height), _padded(columns)
    for k in range(0, rows, _WORDS * DEPTH):
        depth = min(_WORDS * DEPTH, rows - k)
        words = (depth + DEPTH - 1) // DEPTH
        for first in range(0, height, MASK_STRIDE):
            count = min(MASK_STRIDE, height - first)
            source, spikes = at(left, k * left_row + first), True
            for word in range(words):
                lines, start = min(DEPTH, depth - word * DEPTH), word * DEPTH * left_row
                for i in range(0, count, DEPTH):
                    part, width = at(masks, word * MASK_STRIDE + i), min(DEPTH, count - i)
                    spikes &= find_nonzero(part, at(source, start + i), left_row, lines, width)
                    transpose_bits(part, lines)
            for c in range(0, out_row, PANEL):
                block, stride = at(right, k * out_row + c), out_row
                if out_row > PANEL:  # Rows that lie far apart would share too few cache sets.
                    for r in range(depth):
                        store(packed, r * PANEL, load(block, r * out_row, PANEL))
                    block, stride = packed, PANEL
                target, shape = (
                    at(total, first * out_row + c),
                    (count, words, min(PANEL, out_row - c)),
                )
                multiply_block(
                    target, out_row, source, 1, left_row, block, stride, masks, shape, spikes, False
                )


def outer_floats(height: int, columns: int) -> int:
    is_small = height * columns <= _LARGEST_DOUBLED_TOTAL
    return height * padded(columns) + is_small * columns * padded(height)


def outer_total(totals: Tensor, start: int, height: int, columns: int) -> Tensor:
    """Return the matrix that `add_outer` has summed at `start`."""
    plain = totals.as_strided((height, columns), (padded(columns), 1), start)
    if height * columns > _LARGEST_DOUBLED_TOTAL:
        return plain
    start += height * padded(columns)
    return plain + totals.as_strided((height, columns), (1, padded(height)), start)
