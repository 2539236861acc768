"""Vectorised functions, for those that are too common to call the C library for each lane.

Each is right to a few units in the last place, and takes values below 2e-38 for 0.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from neurobench_temporal.compiler import Op

from . import simd
from .compilation import Native, helper, load_generated
from .simd import (
    absolute,
    as_exponent,
    floor,
    like,
    multiply_add,
    nearest,
    nonzero_bits,
    split_exponent,
    where,
)

VECTORISED = (Op.EXP, Op.EXPM1, Op.LOG, Op.LOG1P, Op.SIN, Op.COS)
_IN_PLACE = """from {package}.compilation import native
from {package}.simd import FLOATS, load, store, types
from {package}.vector_math import {op}


@native(FLOATS, types.int64)
def {op}_in_place(values, count):
    whole = count // {wide} * {wide}
    for n in range(0, whole, {wide}):
        store(values, n, {op}(load(values, n, {wide})))
    for n in range(whole, count, {lanes}):
        store(values, n, {op}(load(values, n, {lanes})))
"""


@functools.cache
def in_place(op: Op) -> Native:
    """Return `function(values, count)`, which applies `op` to whole vectors, four at a time."""
    source = _IN_PLACE.format(package=__package__, op=op, lanes=simd.LANES, wide=4 * simd.LANES)
    return getattr(load_generated(source), f"{op}_in_place")


def _fitted(function: Callable[[Any], Any], degree: int, low: float, high: float) -> Any:
    """Return the polynomial through a function at Chebyshev's nodes, highest power first."""
    series = Chebyshev.interpolate(function, degree, [low, high])
    return tuple(series.convert(kind=Polynomial).coef[::-1])


def _in_parts(number: float, *bits: int) -> tuple[float, ...]:
    """Return terms that add up to a number, all but the last so short that multiples are exact."""
    rounded = [0.0, *(round(number * 2**count) / 2**count for count in bits), number]
    return tuple(np.diff(rounded))


_LOG2_E, _LN2, _HALF_LN2 = 1 / math.log(2), _in_parts(math.log(2), 9), math.log(2) / 2
_PI, _LARGEST_ANGLE = _in_parts(math.pi, 8, 18, 28), 25_000.0
_SMALLEST = float(np.finfo(np.float32).tiny)
# Adding this rounds to a whole number n, and leaves the exponent of 2 ** (n - 1) in the last bits.
_ROUNDING = 1.5 * 2**23 + 126
_DOUBLED_EXP = _fitted(lambda x: 2 * np.exp(x), 6, -_HALF_LN2, _HALF_LN2)
_EXPM1_OVER_X = _fitted(lambda x: np.expm1(x) / x, 5, -_HALF_LN2, _HALF_LN2)
# These two are odd functions, divided by their argument, as polynomials in its square.
_DOUBLED_ATANH = _fitted(lambda x: 2 * np.arctanh(x**0.5) / x**0.5, 3, 0, 0.0295)
_SINE = _fitted(lambda x: np.sin(x**0.5) / x**0.5, 4, 0, 2.48)


@helper
def _polynomial(x: Any, coefficients: Any) -> Any:
    value = like(x, coefficients[0])
    for n in range(1, len(coefficients)):
        value = multiply_add(value, x, like(x, coefficients[n]))
    return value


@helper
def _add_multiple(x: Any, times: Any, parts: Any) -> Any:
    for n in range(len(parts)):
        x = multiply_add(times, like(x, parts[n]), x)
    return x


@helper
def _clamped(x: Any, lowest: float, highest: float) -> Any:
    x = where(x < like(x, lowest), like(x, lowest), x)
    return where(like(x, highest) < x, like(x, highest), x)


@helper
def exp(x: Any) -> Any:
    x = _clamped(x, -87.3, 89.0)
    rounded = multiply_add(x, like(x, _LOG2_E), like(x, _ROUNDING))
    rest = _add_multiple(x, like(x, _ROUNDING) - rounded, _LN2)
    return _polynomial(rest, _DOUBLED_EXP) * as_exponent(rounded)


@helper
def expm1(x: Any) -> Any:
    is_small = absolute(x) < like(x, _HALF_LN2)
    return where(is_small, x * _polynomial(x, _EXPM1_OVER_X), exp(x) - like(x, 1.0))


@helper
def log(x: Any) -> Any:
    mantissa, exponent = split_exponent(x)
    ratio = (mantissa - like(x, 1.0)) / (mantissa + like(x, 1.0))
    value = _add_multiple(ratio * _polynomial(ratio * ratio, _DOUBLED_ATANH), exponent, _LN2)
    value = where(x < like(x, _SMALLEST), like(x, -math.inf), value)
    return where(x < like(x, 0.0), like(x, math.nan), where(x < like(x, math.inf), value, x))


@helper
def log1p(x: Any) -> Any:
    rounded = x + like(x, 1.0)
    lost = (x - (rounded - like(x, 1.0))) / rounded
    return log(rounded) + where(lost == lost, lost, like(x, 0.0))


@helper
def _sine(x: Any, turned: float) -> Any:
    """Return sin(x + turned · π)."""
    count = nearest(multiply_add(x, like(x, 1 / math.pi), like(x, turned)))
    rest = _add_multiple(x, like(x, turned) - count, _PI)
    value = _clamped(rest * _polynomial(rest * rest, _SINE), -1.0, 1.0)
    half = count * like(x, 0.5)
    return where(half == floor(half), value, like(x, 0.0) - value)


@helper
def sin(x: Any) -> Any:
    far = like(x, _LARGEST_ANGLE) < absolute(x)
    return where(far, simd.sin(x) if nonzero_bits(far) else x, _sine(x, 0.0))


@helper
def cos(x: Any) -> Any:
    far = like(x, _LARGEST_ANGLE) < absolute(x)
    return where(far, simd.cos(x) if nonzero_bits(far) else x, _sine(x, 0.5))
