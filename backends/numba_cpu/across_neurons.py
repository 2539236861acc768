"""What combines the neurons of a row: their sum, and the rank of each."""

from typing import Any

from numba import types

from .compilation import helper, native
from .products import padded
from .simd import FLOATS, LANES, at, load, load_first, splat, store, total, where

_padded = helper(padded)


@native(FLOATS, FLOATS, types.int64, types.int64, types.int64)
def times_ones(out: Any, left: Any, rows: int, inner: int, columns: int) -> None:
    """Fill each row of `out` with the sum of that row of `left`."""
    last = _padded(inner) - LANES
    for r in range(rows):
        values, target = at(left, r * _padded(inner)), at(out, r * _padded(columns))
        sums = load_first(values, last, inner - last, LANES)
        for n in range(0, last, LANES):
            sums = sums + load(values, n, LANES)
        sums = splat(total(sums), LANES)
        for n in range(0, columns, LANES):
            store(target, n, sums)


@native(FLOATS, FLOATS, types.int64, types.int64)
def rank(out: Any, left: Any, rows: int, width: int) -> None:
    """Count the values that come before each: NaN, larger ones, and equal ones further left."""
    one = splat(1.0, LANES)
    for r in range(rows):
        values, ranks = at(left, r * _padded(width)), at(out, r * _padded(width))
        for n in range(_padded(width)):
            ranks[n] = n  # Each lane's column, until its rank replaces it.
        for n in range(0, width, LANES):
            own, columns, count = load(values, n, LANES), load(ranks, n, LANES), splat(0.0, LANES)
            for k in range(width):
                other, is_left = splat(values[k], LANES), splat(k, LANES) < columns
                if values[k] == values[k]:
                    count = count + where(own == other, is_left, own < other)
                else:
                    count = count + where(own == own, one, is_left)
            store(ranks, n, count)
