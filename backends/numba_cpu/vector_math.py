"""Vectorised functions, for those that are too common to call the C library for each lane."""

import math
from typing import Any

from .compilation import helper
from .simd import (
    LANES,
    multiply_add,
    nearest,
    power_of_two,
    splat,
    where,
)

_LOG2_E = 1 / math.log(2)
# ln 2 in two parts, the first short enough that its product with the exponent is exact.
_LN2_HIGH = round(math.log(2) * 512) / 512
_LN2_LOW = math.log(2) - _LN2_HIGH
_TAYLOR = tuple(1 / math.factorial(n) for n in range(6, -1, -1))
_LAST_TERM = 1 / math.factorial(7)


@helper
def exp(x: Any) -> Any:
    """e ** x to about one unit in the last place; results below 2e-38 are 0."""
    lowest, highest = splat(-87.0, LANES), splat(89.0, LANES)
    bounded = where(x < lowest, lowest, where(highest < x, highest, x))
    exponent = nearest(bounded * splat(_LOG2_E, LANES))
    rest = multiply_add(exponent, splat(-_LN2_HIGH, LANES), bounded)
    rest = multiply_add(exponent, splat(-_LN2_LOW, LANES), rest)
    series = splat(_LAST_TERM, LANES)
    for coefficient in _TAYLOR:
        series = multiply_add(series, rest, splat(coefficient, LANES))
    # 2 ** 128 is no float32, so that exponent is applied in two parts.
    excess = splat(127.0, LANES) < exponent
    result = multiply_add(series, excess, series) * power_of_two(exponent - excess)
    return where(x < lowest, splat(0.0, LANES), where(x == x, result, x))
