"""Float32 vectors and raw pointers for Numba.

Kernels use explicit vectors instead of auto-vectorisation, which gives up on loops with
many arrays and never keeps an accumulator in registers. LLVM splits a vector that is wider than
the machine's over several registers.
"""

import operator
import platform
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

IS_X86 = platform.machine().lower() in {"x86_64", "amd64"}
LANES = 16 if IS_X86 and binding.get_host_cpu_features().get("avx512f") else 8
CACHE_LINE_FLOATS = 16
_BITS_OF_ROOT_HALF = 0x3F3504F3

FLOATS = types.CPointer(types.float32)
INTEGERS = types.CPointer(types.int64)
_FLOAT, _INT32, _INT64 = ir.FloatType(), ir.IntType(32), ir.IntType(64)
_MACHINE_VECTOR = ir.VectorType(_FLOAT, LANES)

Typed = tuple[Any, Callable[..., Any]] | None
"""What an intrinsic returns: its signature and its code generator."""


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(_FLOAT, vector.lanes))


def llvm_call(builder: Any, name: str, result: Any, args: list[Any]) -> Any:
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _filled(like: Any, value: float) -> Any:
    return ir.Constant(like.type, [value] * like.type.count)


def broadcast(builder: Any, value: Any, vector: Any) -> Any:
    empty = ir.Constant(vector, ir.Undefined)
    lane_zero = ir.Constant(ir.VectorType(_INT32, vector.count), None)
    return builder.shuffle_vector(builder.insert_element(empty, value, _INT32(0)), empty, lane_zero)


def _pointer_cast(pointer: Any) -> Any:
    def cast(_: Any, address: Any) -> Typed:
        return pointer(types.int64), lambda context, builder, _, args: builder.inttoptr(
            args[0], context.get_value_type(pointer)
        )

    return intrinsic(cast)


floats = _pointer_cast(FLOATS)
integers = _pointer_cast(INTEGERS)
flags = _pointer_cast(types.CPointer(types.uint8))


@intrinsic
def at(_: Any, pointer: Any, offset: Any) -> Typed:
    """The pointer `offset` elements further on."""
    return pointer(pointer, types.int64), lambda _, builder, __, args: builder.gep(
        args[0], [args[1]]
    )


@intrinsic
def as_record(_: Any, pointer: Any, record: Any) -> Typed:
    """The memory at `pointer`, seen as a record of that type."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(args[0], context.get_value_type(signature.return_type))

    return record.instance_type(pointer, record), generate


@intrinsic(prefer_literal=True)
def local(_: Any, dtype: Any, count: Any) -> Typed:
    """A pointer to `count` uninitialised elements on the stack."""

    def generate(context: Any, builder: Any, _: Any, __: Any) -> Any:
        element = context.get_value_type(dtype.instance_type)
        memory = cgutils.alloca_once(builder, element, size=count.literal_value)
        memory.align = 64
        return memory

    return types.CPointer(dtype.instance_type)(dtype, count), generate


@intrinsic
def call(_: Any, address: Any, args: Any) -> Typed:
    """Call the compiled function at `address`. Calling it by name would compile it once more."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        unpacked = cgutils.unpack_tuple(builder, values[1])
        signature = ir.FunctionType(ir.VoidType(), [value.type for value in unpacked])
        builder.call(builder.inttoptr(values[0], signature.as_pointer()), unpacked)

    return types.void(types.int64, args), generate


@intrinsic(prefer_literal=True)
def load(_: Any, pointer: Any, offset: Any, lanes: Any) -> Typed:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        address = builder.bitcast(builder.gep(args[0], [args[1]]), vector.as_pointer())
        return builder.load(address, align=4, typ=vector)

    return Vector(lanes.literal_value)(pointer, types.int64, lanes), generate


def masked_load(builder: Any, pointer: Any, count: Any, vector: Any) -> Any:
    numbers = ir.Constant(ir.VectorType(_INT32, vector.count), list(range(vector.count)))
    end = broadcast(builder, builder.trunc(count, _INT32), numbers.type)
    address = builder.bitcast(pointer, vector.as_pointer())
    operands = [address, _INT32(4), builder.icmp_signed("<", numbers, end), vector(None)]
    return llvm_call(builder, f"llvm.masked.load.v{vector.count}f32.p0", vector, operands)


@intrinsic(prefer_literal=True)
def load_first(_: Any, pointer: Any, offset: Any, count: Any, lanes: Any) -> Typed:
    """Load `count` values and fill the other lanes with 0, reading no further memory."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        return masked_load(builder, builder.gep(args[0], [args[1]]), args[2], vector)

    return Vector(lanes.literal_value)(pointer, types.int64, types.int64, lanes), generate


@intrinsic
def load_flags(_: Any, pointer: Any, offset: Any) -> Typed:
    """Load a vector's worth of booleans, as 0 and 1."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        stored = ir.VectorType(ir.IntType(8), LANES)
        address = builder.bitcast(builder.gep(args[0], [args[1]]), stored.as_pointer())
        return builder.uitofp(builder.load(address, align=1, typ=stored), _MACHINE_VECTOR)

    return Vector(LANES)(pointer, types.int64), generate


@intrinsic
def lane_numbers(_: Any) -> Typed:
    return Vector(LANES)(), lambda *_: _MACHINE_VECTOR([*map(float, range(LANES))])


@intrinsic
def store(_: Any, pointer: Any, offset: Any, value: Any) -> Typed:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        address = builder.bitcast(builder.gep(args[0], [args[1]]), args[2].type.as_pointer())
        builder.store(args[2], address, align=4)

    return types.void(pointer, types.int64, value), generate


def _prefetch(builder: Any, pointer: Any, offset: Any) -> None:
    address = builder.bitcast(builder.gep(pointer, [offset]), cgutils.voidptr_t)
    llvm_call(builder, "llvm.prefetch.p0", ir.VoidType(), [address, *map(_INT32, (0, 3, 1))])


@intrinsic
def prefetch_line(_: Any, pointer: Any, offset: Any) -> Typed:
    return types.void(pointer, types.int64), lambda _, builder, __, args: _prefetch(builder, *args)


@intrinsic
def prefetch(_: Any, pointer: Any, offset: Any, count: Any) -> Typed:
    """Start bringing `count` floats into the second-level cache. Any address is allowed."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        end, line = builder.add(args[1], args[2]), _INT64(CACHE_LINE_FLOATS)
        with cgutils.for_range_slice(builder, args[1], end, line, _INT64) as (index, _):
            _prefetch(builder, args[0], index)

    return types.void(pointer, types.int64, types.int64), generate


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, lanes: Any) -> Typed:
    """A vector with `value` in every lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return broadcast(builder, args[0], context.get_value_type(signature.return_type))

    return Vector(lanes.literal_value)(types.float32, lanes), generate


@intrinsic
def like(_: Any, vector: Any, value: Any) -> Typed:
    """A vector as wide as that one, with `value` in every lane."""
    return vector(vector, types.float32), lambda _, builder, __, args: broadcast(
        builder, args[1], args[0].type
    )


def _define_operator(function: Any, emit: Callable[[Any, Any, Any], Any]) -> None:
    def typer(left: Any, right: Any) -> Any:
        return left if isinstance(left, Vector) and left == right else None

    type_callable(function)(lambda _: typer)
    lower_builtin(function, Vector, Vector)(lambda _, builder, __, args: emit(builder, *args))


def _compare(builder: Any, symbol: str, left: Any, right: Any) -> Any:
    compare = builder.fcmp_unordered if symbol == "!=" else builder.fcmp_ordered
    return compare(symbol, left, right)


def _comparison(symbol: str) -> Callable[[Any, Any, Any], Any]:
    return lambda builder, left, right: builder.select(
        _compare(builder, symbol, left, right), _filled(left, 1.0), _filled(left, 0.0)
    )


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
_define_operator(operator.lt, _comparison("<"))
_define_operator(operator.le, _comparison("<="))
_define_operator(operator.eq, _comparison("=="))
_define_operator(operator.ne, _comparison("!="))


def _llvm_function(name: str) -> Callable[..., Any]:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return llvm_call(builder, f"llvm.{name}.v{args[0].type.count}f32", args[0].type, list(args))

    return generate


def _libm_function(name: str) -> Callable[..., Any]:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        result = args[0]
        for lane in map(_INT32, range(result.type.count)):
            value = llvm_call(
                builder, name, _FLOAT, [builder.extract_element(a, lane) for a in args]
            )
            result = builder.insert_element(result, value, lane)
        return result

    return generate


def _unary(generate: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, x: (x(x), generate))


def _binary(generate: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, x, y: (x(x, y), generate))


def _fusing(emit: Callable[..., Any]) -> Any:
    """Return an operation that LLVM may merge with another such into a multiply-add."""
    return _binary(lambda _, builder, __, args: emit(builder, *args, flags=["contract"]))


fused_add = _fusing(ir.IRBuilder.fadd)
fused_sub = _fusing(ir.IRBuilder.fsub)
fused_mul = _fusing(ir.IRBuilder.fmul)
absolute = _unary(_llvm_function("fabs"))
floor = _unary(_llvm_function("floor"))
nearest = _unary(_llvm_function("rint"))
sqrt = _unary(_llvm_function("sqrt"))
sin = _unary(_libm_function("sinf"))
cos = _unary(_libm_function("cosf"))
atan = _unary(_libm_function("atanf"))
erf = _unary(_libm_function("erff"))
erfc = _unary(_libm_function("erfcf"))
exp2 = _unary(_libm_function("exp2f"))
log2 = _unary(_libm_function("log2f"))
log10 = _unary(_libm_function("log10f"))
tan = _unary(_libm_function("tanf"))
asin = _unary(_libm_function("asinf"))
acos = _unary(_libm_function("acosf"))
sinh = _unary(_libm_function("sinhf"))
cosh = _unary(_libm_function("coshf"))
asinh = _unary(_libm_function("asinhf"))
acosh = _unary(_libm_function("acoshf"))
atanh = _unary(_libm_function("atanhf"))
copysign = _binary(_llvm_function("copysign"))
atan2 = _binary(_libm_function("atan2f"))
power = _binary(_libm_function("powf"))
fmod = _binary(_libm_function("fmodf"))


def _reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    """Return the function that folds a vector's lanes into one number, half on half."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        (vector,), lanes = args, range(args[0].type.count)
        for power in reversed(range(len(lanes).bit_length() - 1)):
            others = ir.VectorType(_INT32, len(lanes))([lane ^ (1 << power) for lane in lanes])
            vector = combine(builder, vector, builder.shuffle_vector(vector, vector, others))
        return builder.extract_element(vector, _INT32(0))

    return intrinsic(lambda _, x: (types.float32(x), generate))


total = _reduction(ir.IRBuilder.fadd)
largest = _reduction(lambda builder, x, y: builder.select(_compare(builder, "<", x, y), y, x))


@intrinsic
def multiply_add(_: Any, x: Any, y: Any, z: Any) -> Typed:
    return x(x, y, z), _llvm_function("fmuladd")


@intrinsic
def where(_: Any, condition: Any, chosen: Any, otherwise: Any) -> Typed:
    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        return builder.select(_compare(builder, "!=", args[0], _filled(args[0], 0.0)), *args[1:])

    return chosen(condition, chosen, otherwise), generate


@intrinsic
def as_exponent(_: Any, vector: Any) -> Typed:
    """The floats without a fraction whose exponent fields are each lane's last eight bits."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], ir.VectorType(_INT32, vector.lanes))
        return builder.bitcast(builder.shl(bits, _filled(bits, 23)), args[0].type)

    return vector(vector), generate


@intrinsic
def split_exponent(_: Any, vector: Any) -> Typed:
    """For positive, normal x: m from √½ to √2 and a whole e, such that x = m · 2 ** e."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        bits = builder.bitcast(args[0], ir.VectorType(_INT32, vector.lanes))
        shift = _filled(bits, 23)
        exponent = builder.ashr(builder.sub(bits, _filled(bits, _BITS_OF_ROOT_HALF)), shift)
        mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), args[0].type)
        pair = [mantissa, builder.sitofp(exponent, args[0].type)]
        return context.make_tuple(builder, signature.return_type, pair)

    return types.UniTuple(vector, 2)(vector), generate


@intrinsic
def nonzero_bits(_: Any, vector: Any) -> Typed:
    """Bit i is set where lane i is not zero."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        flags = _compare(builder, "!=", args[0], _filled(args[0], 0.0))
        return builder.zext(builder.bitcast(flags, ir.IntType(vector.lanes)), _INT64)

    return types.int64(vector), generate


def _bits_at(builder: Any, pointer: Any, bit: Any, kind: Any) -> Any:
    byte = builder.gep(builder.bitcast(pointer, cgutils.voidptr_t), [builder.lshr(bit, _INT64(3))])
    return builder.bitcast(byte, kind.as_pointer())


@intrinsic
def store_bits(_: Any, pointer: Any, bit: Any, bits: Any) -> Typed:
    """Store a vector's `nonzero_bits`, from a bit on that is a multiple of LANES."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> None:
        value = builder.trunc(args[2], ir.IntType(LANES))
        builder.store(value, _bits_at(builder, args[0], args[1], value.type), align=1)

    return types.void(pointer, types.int64, types.int64), generate


@intrinsic
def load_bits(_: Any, pointer: Any, bit: Any) -> Typed:
    """Load 64 of the bits that `store_bits` has written."""
    return types.int64(pointer, types.int64), lambda _, builder, __, args: builder.load(
        _bits_at(builder, args[0], args[1], _INT64), align=1, typ=_INT64
    )


@intrinsic
def count_bits(_: Any, bits: Any) -> Typed:
    return types.int64(types.int64), lambda _, builder, __, args: builder.ctpop(args[0])


@intrinsic
def swap_float_mode(_: Any, mode: Any) -> Typed:
    """Set this thread's x86 MXCSR register and return its old value; nothing on other CPUs."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        if not IS_X86:
            return args[0]
        word = cgutils.alloca_once(builder, _INT32)
        address = builder.bitcast(word, cgutils.voidptr_t)
        llvm_call(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), [address])
        previous = builder.load(word)
        builder.store(args[0], word)
        llvm_call(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), [address])
        return previous

    return types.int32(types.int32), generate
