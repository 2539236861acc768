"""Vectorised functions, for those that are too common to call the C library for each lane."""

import math
from typing import Any

import numpy as np
from numba import types
from numpy.polynomial import Chebyshev, Polynomial

from neurobench_temporal.compiler import Op

from .compilation import helper, native
from .simd import FLOATS, LANES, as_exponent, like, load, multiply_add, store, where

_LOG2_E = 1 / math.log(2)
# ln 2 in two parts, the first short enough that its product with the exponent is exact.
_LN2_HIGH = round(math.log(2) * 512) / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
# Adding this rounds to a whole number n, and leaves the exponent of 2 ** (n - 1) in the last bits.
_ROUNDING = 1.5 * 2**23 + 126
_DOUBLED_EXP = tuple(
    Chebyshev.interpolate(lambda x: 2 * np.exp(x), 6, [-math.log(2) / 2, math.log(2) / 2])
    .convert(kind=Polynomial)
    .coef[::-1]
)
"""The polynomial through 2 e ** x at Chebyshev's nodes for |x| ≤ ln 2 / 2, highest power first."""


@helper
def _polynomial(x: Any, coefficients: Any) -> Any:
    value = like(x, coefficients[0])
    for n in range(1, len(coefficients)):
        value = multiply_add(value, x, like(x, coefficients[n]))
    return value


@helper
def exp(x: Any) -> Any:
    """e ** x to about one unit in the last place; results below 2e-38 are 0."""
    lowest, highest = like(x, -87.3), like(x, 89.0)
    x = where(x < lowest, lowest, x)
    x = where(highest < x, highest, x)
    rounded = multiply_add(x, like(x, _LOG2_E), like(x, _ROUNDING))
    exponent = rounded - like(x, _ROUNDING)
    rest = multiply_add(exponent, like(x, -_LN2_HIGH), x)
    rest = multiply_add(exponent, like(x, -_LN2_LOW), rest)
    return _polynomial(rest, _DOUBLED_EXP) * as_exponent(rounded)


_WIDE = 4 * LANES


@native(FLOATS, types.int64)
def exp_rows(values: Any, count: int) -> None:
    """Replace `count` values, a multiple of LANES, with their exponentials."""
    whole = count // _WIDE * _WIDE
    for n in range(0, whole, _WIDE):
        store(values, n, exp(load(values, n, _WIDE)))
    for n in range(whole, count, LANES):
        store(values, n, exp(load(values, n, LANES)))


IN_PLACE = {Op.EXP: exp_rows}
