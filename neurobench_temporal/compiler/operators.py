"""PyTorch's pointwise operators, each as an expression of nodes.

A rule gets the operator's own arguments, with nodes for tensors and numbers. Pointwise operators
that are missing here are first decomposed by PyTorch into those that are not.
"""

import math
from collections.abc import Callable
from typing import Any

from .ir import Node, Op, Operand, Unsupported


def _call(op: Op) -> Callable[..., Node]:
    return lambda x, *others: x.apply(op, *others)


def _is_nan(x: Node) -> Node:
    return x.apply(Op.NE, x)


def _maximum(x: Node, y: Node) -> Node:
    return _is_nan(y).where(y, (x < y).where(y, x))


def _minimum(x: Node, y: Node) -> Node:
    return _is_nan(y).where(y, (x > y).where(y, x))


def _clamp(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    x = x if min is None else (x < min).where(min, x)
    return x if max is None else (x > max).where(max, x)


def _truncate(x: Node) -> Node:
    return (x < 0).where(-(-x).apply(Op.FLOOR), x.apply(Op.FLOOR))


def _remainder(x: Node, y: Node) -> Node:
    rest = x.apply(Op.FMOD, y)
    return (rest.apply(Op.NE, 0) * (rest < 0).apply(Op.NE, y < 0)).where(rest + y, rest)


def _divide(x: Node, y: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return ((x - _remainder(x, y)) / y).apply(Op.NEAREST)
    return _truncate(x / y) if rounding_mode == "trunc" else x / y


def _power(x: Node, exponent: Node) -> Node:
    if exponent.op == Op.LITERAL and exponent.key in range(-4, 5):
        result = math.prod([x] * abs(int(exponent.key)), start=x.like(1))
        return result if exponent.key >= 0 else x.like(1) / result
    return x.apply(Op.SQRT) if exponent.equals(0.5) else x.apply(Op.POWER, exponent)


def _sigmoid(x: Node) -> Node:
    return x.like(1) / ((-x).apply(Op.EXP) + 1)


def _tanh(x: Node) -> Node:
    square = x * x
    series = x + x * square * ((square * (-17 / 315) + 2 / 15) * square - 1 / 3)
    # The closed form cancels near zero.
    return (square < 0.03).where(series, 1 - x.like(2) / ((x * 2).apply(Op.EXP) + 1))


def _round(x: Node, decimals: Any = None) -> Node:
    if decimals is not None:
        raise Unsupported("round with decimals has no kernel")
    return x.apply(Op.NEAREST)


def _sign(x: Node) -> Node:
    return (x > 0) - (x < 0)


def _either(x: Node, y: Node) -> Node:
    return x.where(1, y.apply(Op.NE, 0))


def _both(x: Node, y: Node) -> Node:
    return x.where(y.apply(Op.NE, 0), 0)


def _differ(x: Node, y: Node) -> Node:
    return x.apply(Op.NE, 0).apply(Op.NE, y.apply(Op.NE, 0))


def _filled(value: Operand) -> Callable[..., Node]:
    return lambda x, **_: x.like(value)


RULES: dict[str, Callable[..., Node]] = {
    "add": lambda x, y, alpha=1: x + y * alpha,
    "sub": lambda x, y, alpha=1: x - y * alpha,
    "rsub": lambda x, y, alpha=1: y - x * alpha,
    "mul": lambda x, y: x * y,
    "div": _divide,
    "floor_divide": lambda x, y: _divide(x, y, "floor"),
    "neg": lambda x: -x,
    "reciprocal": lambda x: x.like(1) / x,
    "rsqrt": lambda x: x.like(1) / x.apply(Op.SQRT),
    "pow": _power,
    "remainder": _remainder,
    "abs": _call(Op.ABSOLUTE),
    "sgn": _sign,
    "sign": _sign,
    "ceil": lambda x: -(-x).apply(Op.FLOOR),
    "trunc": _truncate,
    "round": _round,
    "maximum": _maximum,
    "minimum": _minimum,
    "clamp": _clamp,
    "clamp_min": lambda x, low: _clamp(x, low),
    "clamp_max": lambda x, high: _clamp(x, None, high),
    "relu": lambda x: (x < 0).where(0, x),
    "threshold_backward": lambda gradient, x, threshold: (x <= threshold).where(0, gradient),
    "sigmoid": _sigmoid,
    "sigmoid_backward": lambda gradient, y: gradient * (1 - y) * y,
    "tanh": _tanh,
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
    "lt": lambda x, y: x < y,
    "le": lambda x, y: x <= y,
    "gt": lambda x, y: x > y,
    "ge": lambda x, y: x >= y,
    "isnan": _is_nan,
    "logical_not": lambda x: x.apply(Op.EQ, 0),
    "bitwise_not": lambda x: x.apply(Op.EQ, 0),
    "logical_and": _both,
    "bitwise_and": _both,
    "logical_or": _either,
    "bitwise_or": _either,
    "logical_xor": _differ,
    "bitwise_xor": _differ,
    "where": lambda condition, x, y: condition.where(x, y),
    "masked_fill": lambda x, mask, value: mask.where(value, x),
    "_to_copy": lambda x, **_: x,
    "zeros_like": _filled(0),
    "ones_like": _filled(1),
    "full_like": lambda x, value, **_: value,
    **{op: _call(Op(op)) for op in ("eq", "ne", "floor", "fmod", "sqrt", "exp", "expm1")},
    **{op: _call(Op(op)) for op in ("log", "log1p", "sin", "cos", "atan", "erf")},
}
