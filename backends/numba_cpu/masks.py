"""Masks of 64 bits, which say where the rows of a block are not 0."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .compilation import helper
from .row_sums import DEPTH, each_case
from .simd import LANES, Typed, count_bits, llvm_call, load_first, masked_load, nonzero_bits

_INT32, _INT64 = ir.IntType(32), ir.IntType(64)
_VECTOR, _WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT32, LANES)


@helper
def low_bits(count: int) -> int:
    return -1 if count >= DEPTH else (1 << count) - 1


@helper
def row_mask(values: Any, depth: int) -> int:
    return nonzero_bits(load_first(values, 0, depth, DEPTH))


def _joined_mask(builder: Any, vectors: list[Any]) -> Any:
    """One comparison of a long vector lets LLVM pack its results before it extracts them."""
    parts = vectors + [_VECTOR(None)] * ((1 << (len(vectors) - 1).bit_length()) - len(vectors))
    while len(parts) > 1:
        count = 2 * parts[0].type.count
        lanes = ir.VectorType(_INT32, count)([*range(count)])
        parts = [builder.shuffle_vector(*parts[n : n + 2], lanes) for n in range(0, len(parts), 2)]
    flags = builder.fcmp_unordered("!=", parts[0], parts[0].type(None))
    bits = builder.bitcast(flags, ir.IntType(flags.type.count))
    return bits if bits.type == _INT64 else builder.zext(bits, _INT64)


@intrinsic
def _mark_rows(_: Any, masks: Any, left: Any, row: Any, rows: Any, depth: Any) -> Typed:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        masks, left, row, rows, depth = args
        others = cgutils.alloca_once_value(builder, _WORDS(None))
        vectors = builder.udiv(builder.add(depth, _INT64(LANES - 1)), _INT64(LANES))
        for count in each_case(builder, vectors, DEPTH // LANES):
            with cgutils.for_range(builder, rows) as loop:
                start = builder.gep(left, [builder.mul(loop.index, row)])
                *whole, last = (builder.gep(start, [_INT64(n * LANES)]) for n in range(count))
                pointers = (builder.bitcast(p, _VECTOR.as_pointer()) for p in whole)
                values = [builder.load(p, align=4, typ=_VECTOR) for p in pointers]
                rest = builder.sub(depth, _INT64(len(whole) * LANES))
                values.append(masked_load(builder, last, rest, _VECTOR))
                builder.store(_joined_mask(builder, values), builder.gep(masks, [loop.index]))
                for x in values:  # x² - x is 0 for 0 and 1 alone.
                    operands = [x, x, builder.fneg(x)]
                    found = llvm_call(builder, f"llvm.fmuladd.v{LANES}f32", _VECTOR, operands)
                    found = builder.or_(builder.load(others), builder.bitcast(found, _WORDS))
                    builder.store(found, others)
        bits = llvm_call(
            builder, f"llvm.vector.reduce.or.v{LANES}i32", _INT32, [builder.load(others)]
        )
        return builder.icmp_unsigned("==", bits, _INT32(0))

    return types.boolean(masks, left, types.int64, types.int64, types.int64), generate


@helper
def find_nonzero(masks: Any, left: Any, row: int, rows: int, depth: int) -> bool:
    """Mark at least what is not 0 in the first `depth` values of each row. Say if all that is 1."""
    if left[0] != 0 and left[0] != 1 and count_bits(row_mask(left, depth)) == depth > LANES:
        for r in range(rows):  # Where the first row has no zeros, the others are not worth a look.
            masks[r] = low_bits(depth)
        return False
    return _mark_rows(masks, left, row, rows, depth)


@helper
def transpose_bits(words: Any, count: int) -> None:
    """Transpose `count` rows of 64 bits, by swapping ever smaller off-diagonal squares."""
    for i in range(count, DEPTH):
        words[i] = 0
    size, low = 32, 0xFFFFFFFF
    while size:
        for corner in range(0, DEPTH, 2 * size):
            for i in range(corner, corner + size):
                difference = ((words[i] >> size) ^ words[i + size]) & low
                words[i] ^= difference << size
                words[i + size] ^= difference
        size >>= 1
        low ^= low << size
