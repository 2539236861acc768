"""A product of which only some columns are wanted, from a copy of the matrix without the rest.

One shuffle for each vector moves the wanted columns to the front of a row, and another moves them
back. Their lane numbers are the same for every row.
"""

from typing import Any

from llvmlite import ir
from numba.extending import intrinsic

from .compilation import helper
from .products import PANEL, padded
from .simd import LANES, Typed, at, call, load, splat, store, where

_INT32 = ir.IntType(32)
_padded = helper(padded)


def scratch_floats(inner: int, columns: int) -> int:
    """Return the room that `multiply_narrowed` needs, with its row `wanted` at the start."""
    return (inner + 5) * (columns + PANEL)


@intrinsic
def _shuffled(_: Any, vector: Any, lanes: Any) -> Typed:
    """Lane i of the result is vector[lanes[i]]."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        result, numbers = args[0], builder.fptosi(args[1], ir.VectorType(_INT32, LANES))
        for lane in map(_INT32, range(LANES)):
            value = builder.extract_element(args[0], builder.extract_element(numbers, lane))
            result = builder.insert_element(result, value, lane)
        return result

    return vector(vector, vector), generate


@helper
def _number_lanes(wanted: Any, inward: Any, outward: Any, starts: Any, row: int) -> int:
    """Fill in both shuffles, and where each vector starts in a narrow row. Return its width."""
    width = 0
    for n in range(0, row, LANES):
        starts[n], count = width, 0
        store(inward, n, splat(0.0, LANES))
        for lane in range(LANES):
            inward[n + count], outward[n + lane] = lane, count
            count += wanted[n + lane] != 0
        width += count
    return width


@helper
def multiply_narrowed(
    out: Any, left: Any, panels: Any, shape: tuple[int, int, int], multiply: int, wanted: Any
) -> None:
    """As `multiply`, whose address it takes, but with 0 where the row `wanted` is 0."""
    rows, inner, row = shape[0], shape[1], _padded(shape[2])
    inward, outward, starts = at(wanted, row), at(wanted, 2 * row), at(wanted, 3 * row)
    line, narrow = at(wanted, 4 * row), at(wanted, 5 * row + PANEL)
    width = _number_lanes(wanted, inward, outward, starts, row)
    for k in range(inner):
        for n in range(0, row, LANES):
            values = load(panels, (n - n % PANEL) * inner + k * PANEL + n % PANEL, LANES)
            store(line, int(starts[n]), _shuffled(values, load(inward, n, LANES)))
        for c in range(0, width, PANEL):
            store(narrow, c * inner + k * PANEL, load(line, c, PANEL))
    call(multiply, (out, left, narrow, rows, inner, width))
    # Backwards, since the wide rows take the place of the narrow ones.
    for r in range(rows - 1, -1, -1):
        for n in range(row - LANES, -1, -LANES):
            values = load(out, r * _padded(width) + int(starts[n]), LANES)
            values = _shuffled(values, load(outward, n, LANES))
            store(out, r * row + n, where(load(wanted, n, LANES), values, splat(0.0, LANES)))
