"""The innermost loop of every product: a weighted sum of those rows of a block that a mask names.

It is written in LLVM's IR, once for each number of vectors, so that all sums stay in registers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from .simd import LANES, Typed, broadcast, llvm_call

DEPTH = 64
"""The bits of a mask."""
MASK_STRIDE = 256
"""The distance between the masks of one output."""
_INT64, _VECTOR = ir.IntType(64), ir.VectorType(ir.FloatType(), LANES)


def each_case(builder: Any, count: Any, most: int) -> Iterator[int]:
    """Emit a switch, and yield each of 1 to `most` while the builder is in its case."""
    end = builder.append_basic_block()
    switch = builder.switch(count, end)
    for value in range(1, most + 1):
        switch.add_case(value, case := builder.append_basic_block())
        builder.position_at_end(case)
        yield value
        builder.branch(end)
    builder.position_at_end(end)


def row_sums(outputs: int, most_vectors: int, *, weighted: bool) -> Any:
    """Return a kernel that adds Σ_k left[r·row + k·step] · block[k] to out[r], for r < `outputs`.

    k runs in order over the set bits of `words` masks, and `fresh` overwrites out[r] instead.
    Unless `weighted`, every factor is taken to be 1.
    """

    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        *operands, vectors = args
        for count in each_case(builder, vectors, most_vectors):
            _emit(builder, outputs, count, weighted, *operands)

    @intrinsic
    def kernel(
        _: Any,
        out: Any,
        out_row: Any,
        left: Any,
        row: Any,
        step: Any,
        block: Any,
        block_row: Any,
        masks: Any,
        words: Any,
        fresh: Any,
        vectors: Any,
    ) -> Typed:
        whole = types.int64
        operands = out, whole, left, whole, whole, block, whole
        return types.void(*operands, masks, whole, types.boolean, whole), generate

    return kernel


def _emit(builder: Any, outputs: int, vectors: int, weighted: bool, *operands: Any) -> None:
    out, out_row, left, row, step, block, block_row, masks, words, fresh = operands

    def moved(pointer: Any, count: Any, stride: Any) -> Any:
        return builder.gep(pointer, [builder.mul(count, stride)])

    def vector_at(pointer: Any, number: int) -> Any:
        return builder.bitcast(builder.gep(pointer, [_INT64(number * LANES)]), _VECTOR.as_pointer())

    def add_row(k: Any) -> None:
        source = moved(block, k, block_row)
        terms = [builder.load(vector_at(source, n), align=4, typ=_VECTOR) for n in range(vectors)]
        for (r, n), total in totals.items():
            if weighted:
                value = builder.load(moved(moved(left, _INT64(r), row), k, step))
                arguments = [broadcast(builder, value, _VECTOR), terms[n], builder.load(total)]
                added = llvm_call(builder, f"llvm.fmuladd.v{LANES}f32", _VECTOR, arguments)
            else:
                added = builder.fadd(terms[n], builder.load(total))
            builder.store(added, total)

    places = [(r, n) for r in range(outputs) for n in range(vectors)]
    targets = {(r, n): vector_at(moved(out, _INT64(r), out_row), n) for r, n in places}
    totals = {place: cgutils.alloca_once_value(builder, _VECTOR(None)) for place in places}
    with builder.if_then(builder.not_(fresh)):
        for place, total in totals.items():
            builder.store(builder.load(targets[place], align=4, typ=_VECTOR), total)
    with cgutils.for_range(builder, words) as word:
        mask = builder.load(moved(masks, word.index, _INT64(MASK_STRIDE)))
        first = builder.mul(word.index, _INT64(DEPTH))
        block, left = moved(block, first, block_row), moved(left, first, step)
        with _each_bit(builder, mask) as bit:
            add_row(bit)
    for place, total in totals.items():
        builder.store(builder.load(total), targets[place], align=4)


@contextmanager
def _each_bit(builder: Any, mask: Any) -> Iterator[Any]:
    """Emit a loop over the positions of a mask's set bits, from the lowest."""
    remaining = cgutils.alloca_once_value(builder, mask)
    test, body, done = (builder.append_basic_block() for _ in range(3))
    builder.branch(test)
    builder.position_at_end(test)
    bits = builder.load(remaining)
    builder.cbranch(builder.icmp_unsigned("!=", bits, _INT64(0)), body, done)
    builder.position_at_end(body)
    builder.store(builder.and_(bits, builder.sub(bits, _INT64(1))), remaining)
    yield builder.cttz(bits, ir.IntType(1)(1))
    builder.branch(test)
    builder.position_at_end(done)
