"""Matrix products of which only some entries are needed.

The cheapest way is taken: a dot product for each, a product without the idle columns, or all of it.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .compilation import helper, native
from .masks import low_bits
from .narrowed import multiply_narrowed
from .products import DEPTH, padded, sampled_nonzero
from .simd import (
    FLOATS,
    LANES,
    Typed,
    at,
    call,
    count_bits,
    llvm_call,
    load_bits,
    masked_load,
    splat,
    store,
)

SHORTEST_DOT = 12 * LANES
"""Below this length, adding up a dot product's lanes costs more than a gate can save."""
_AT_ONCE, _QUARTET = 8, 4
_ROWS_SHARING_WEIGHTS = 16
# Measured costs in cycles: of a dot product besides its vectors, and of a vector in `multiply`.
_DOT_CYCLES, _VECTOR_CYCLES, _SHUFFLE_CYCLES = 3, 0.6, 4
_FEWEST_NARROWED_ROWS = 32
_INT32, _INT64, _VECTOR = ir.IntType(32), ir.IntType(64), ir.VectorType(ir.FloatType(), LANES)
_padded = helper(padded)


def _lane_sums(builder: Any, vectors: list[Any]) -> Any:
    """Return the totals of four vectors' lanes as one short vector."""

    def picked(first: Any, second: Any, lanes: list[int]) -> Any:
        return builder.shuffle_vector(first, second, ir.VectorType(_INT32, len(lanes))(lanes))

    def paired(first: Any, second: Any) -> Any:
        # Within groups of four lanes, where shuffles are cheap.
        even = [n + m for n in range(0, LANES, _QUARTET) for m in (0, 2, LANES, LANES + 2)]
        odd = [lane + 1 for lane in even]
        return builder.fadd(picked(first, second, even), picked(first, second, odd))

    sums = paired(paired(*vectors[:2]), paired(*vectors[2:]))
    while (half := sums.type.count // 2) >= _QUARTET:
        low, high = (picked(sums, sums, [*range(n, n + half)]) for n in (0, half))
        sums = builder.fadd(low, high)
    return sums


@intrinsic
def _dots(_: Any, out: Any, left: Any, matrix: Any, inner: Any, row: Any, bits: Any) -> Typed:
    """Set out[j] = left · matrix[j] for the lowest few set bits j. Return the other bits."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        out, left, matrix, inner, row, bits = args
        columns: list[Any] = []
        for _ in range(_AT_ONCE):
            lowest = builder.cttz(bits, ir.IntType(1)(0))
            is_spent = builder.icmp_unsigned("==", bits, _INT64(0))
            columns.append(builder.select(is_spent, columns[0], lowest) if columns else lowest)
            bits = builder.and_(bits, builder.sub(bits, _INT64(1)))
        rights = [builder.gep(matrix, [builder.mul(j, row)]) for j in columns]

        def vector_at(pointer: Any, offset: Any) -> Any:
            address = builder.bitcast(builder.gep(pointer, [offset]), _VECTOR.as_pointer())
            return builder.load(address, align=4, typ=_VECTOR)

        last = builder.sub(row, _INT64(LANES))
        tail = masked_load(builder, builder.gep(left, [last]), builder.sub(inner, last), _VECTOR)
        starts = (builder.fmul(tail, vector_at(right, last)) for right in rights)
        totals = [cgutils.alloca_once_value(builder, start) for start in starts]
        with cgutils.for_range_slice(builder, _INT64(0), last, _INT64(LANES), _INT64) as (k, _):
            factor = vector_at(left, k)
            for right, total in zip(rights, totals, strict=True):
                operands = [factor, vector_at(right, k), builder.load(total)]
                builder.store(
                    llvm_call(builder, f"llvm.fmuladd.v{LANES}f32", _VECTOR, operands), total
                )
        for first in range(0, _AT_ONCE, _QUARTET):
            sums = _lane_sums(builder, [*map(builder.load, totals[first : first + _QUARTET])])
            for lane, j in enumerate(columns[first : first + _QUARTET]):
                builder.store(builder.extract_element(sums, _INT32(lane)), builder.gep(out, [j]))
        return bits

    return types.int64(out, left, matrix, *[types.int64] * 3), generate


@helper
def _needed(gates: Any, r: int, first: int, columns: int) -> int:
    return load_bits(gates, r * _padded(columns) + first) & low_bits(columns - first)


@helper
def _count_needed(gates: Any, first_row: int, shape: Any, wanted: Any, marks: bool) -> Any:
    """Count the needed entries, and the columns that have any. `marks` sets those in `wanted`."""
    rows, columns, entries, width = shape[0], shape[2], 0, 0
    for c in range(0, columns, DEPTH):
        in_any_row = 0
        for r in range(first_row, first_row + rows):
            bits = _needed(gates, r, c, columns)
            entries += count_bits(bits)
            in_any_row |= bits
        width += count_bits(in_any_row)
        for n in range(min(DEPTH, _padded(columns) - c) if marks else 0):
            wanted[c + n] = in_any_row >> n & 1
    return entries, width


@helper
def _multiply_by_dots(
    out: Any, left: Any, transposed: Any, shape: Any, gates: Any, first_row: int
) -> None:
    rows, inner, columns = shape
    left_row, out_row = _padded(inner), _padded(columns)
    for first in range(0, rows, _ROWS_SHARING_WEIGHTS):
        stop = min(rows, first + _ROWS_SHARING_WEIGHTS)
        for n in range(first * out_row, stop * out_row, LANES):
            store(out, n, splat(0.0, LANES))
        for c in range(0, columns, DEPTH):
            block = at(transposed, c * left_row)
            for r in range(first, stop):
                target, source = at(out, r * out_row + c), at(left, r * left_row)
                bits = _needed(gates, first_row + r, c, columns)
                while bits:
                    bits = _dots(target, source, block, inner, left_row, bits)


@native(FLOATS, FLOATS, FLOATS, *[types.int64] * 4, FLOATS, types.int64, FLOATS, FLOATS)
def multiply_gated(
    out: Any,
    left: Any,
    panels: Any,
    rows: int,
    inner: int,
    columns: int,
    multiply: int,
    gates: Any,
    first_row: int,
    transposed: Any,
    scratch: Any,
) -> None:
    """As `multiply`, whose address it takes, but where `gates` has no bit the result may be 0.

    The bits are laid out as the floats of `out`, from their `first_row` on. `transposed` is the
    matrix as [columns, padded inner], and `scratch` has `narrowed.scratch_floats`.
    """
    shape, vectors = (rows, inner, columns), _padded(columns) // LANES
    may_narrow = rows >= _FEWEST_NARROWED_ROWS
    entries, width = _count_needed(gates, first_row, shape, scratch, may_narrow)
    per_vector = _VECTOR_CYCLES * sampled_nonzero(left, rows, inner)
    plain, dots = per_vector * vectors, entries * (_padded(inner) // LANES + _DOT_CYCLES)
    narrowed = per_vector * (_padded(width) // LANES) + _SHUFFLE_CYCLES * (rows + inner) * vectors
    if may_narrow and narrowed < min(plain, dots):
        multiply_narrowed(out, left, panels, shape, multiply, scratch)
    elif plain < dots:
        call(multiply, (out, left, panels, rows, inner, columns))
    else:
        _multiply_by_dots(out, left, transposed, shape, gates, first_row)
