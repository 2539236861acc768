"""The rules that lower PyTorch's pointwise operators to IR nodes.

A rule takes the operator's arguments, with nodes in place of tensors and numbers. While tracing,
`decompositions` rewrites other pointwise operators in terms of these.
"""

import math
from collections.abc import Callable
from typing import Any

from .ir import Node, Op, Unsupported


def _call(op: Op) -> Callable[..., Node]:
    return lambda x, *others: x.apply(op, *others)


def _is_nan(x: Node) -> Node:
    return x.apply(Op.NE, x)


def _select(takes_y: Node, x: Node, y: Node) -> Node:
    """Return y where `takes_y` or y is NaN, else x. Python numbers are taken not to be NaN."""
    chosen = takes_y.where(y, x)
    return chosen if y.op in (Op.LITERAL, Op.CONSTANT) else _is_nan(y).where(y, chosen)


def _maximum(x: Node, y: Node) -> Node:
    return _select(x < y, x, y)


def _minimum(x: Node, y: Node) -> Node:
    return _select(x > y, x, y)


def _clamp(x: Node, min: Node | None = None, max: Node | None = None) -> Node:
    x = x if min is None else _maximum(x, min)
    return x if max is None else _minimum(x, max)


def _truncate(x: Node) -> Node:
    return (x < 0).where(-(-x).apply(Op.FLOOR), x.apply(Op.FLOOR))


def _remainder(x: Node, y: Node) -> Node:
    rest = x.apply(Op.FMOD, y)
    return (rest.apply(Op.NE, 0) * (rest < 0).apply(Op.NE, y < 0)).where(rest + y, rest)


def _divide(x: Node, y: Node, rounding_mode: str | None = None) -> Node:
    if rounding_mode == "floor":
        return y.where(((x - _remainder(x, y)) / y).apply(Op.NEAREST), x / y)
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


def _lerp(start: Node, end: Node, weight: Node) -> Node:
    # Measured from the nearer end, as in PyTorch, so that weights 0 and 1 are exact.
    near_start = weight.apply(Op.ABSOLUTE) < 0.5
    return near_start.where(weight, weight - 1) * (end - start) + near_start.where(start, end)


def _hypot(x: Node, y: Node) -> Node:
    # Scaled by the larger side, since the squares could overflow or underflow.
    x, y = x.apply(Op.ABSOLUTE), y.apply(Op.ABSOLUTE)
    ratio = x.apply(Op.EQ, y).where(1, _minimum(x, y) / _maximum(x, y))
    return _maximum(x, y) * (ratio * ratio + 1).apply(Op.SQRT)


def _shrink_backward(gradient: Node, x: Node, bound: Node) -> Node:
    return (x.apply(Op.ABSOLUTE) <= bound).where(0, gradient)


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


RULES: dict[str, Callable[..., Node]] = {
    # An operator with the name of an IR operation is that operation, unless it is listed below.
    **{op: _call(op) for op in Op},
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
    "fmax": lambda x, y: _is_nan(x).where(y, (x < y).where(y, x)),
    "fmin": lambda x, y: _is_nan(x).where(y, (x > y).where(y, x)),
    "lerp": _lerp,
    "hypot": _hypot,
    "heaviside": lambda x, at_zero: x.where(x > 0, at_zero),
    "signbit": lambda x: x.like(1).apply(Op.COPYSIGN, x) < 0,
    "clamp": _clamp,
    "clamp_min": _maximum,
    "clamp_max": _minimum,
    "relu": lambda x: (x < 0).where(0, x),
    "threshold_backward": lambda gradient, x, threshold: (x <= threshold).where(0, gradient),
    "hardshrink_backward": _shrink_backward,
    "softshrink_backward": _shrink_backward,
    "sigmoid": _sigmoid,
    "sigmoid_backward": lambda gradient, y: gradient * (1 - y) * y,
    "tanh": _tanh,
    "tanh_backward": lambda gradient, y: gradient * (1 - y * y),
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
    "copy": lambda x, source, *_: source,
    **dict.fromkeys(("zero", "zeros_like", "empty_like"), lambda x, **_: x.like(0)),
    "ones_like": lambda x, **_: x.like(1),
    **dict.fromkeys(("fill", "full_like"), lambda x, value, **_: value),
}
