"""Scales columns to mean 0 and deviation 1."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..data.schema import Scaling

_ROWS_AT_ONCE = 1 << 16


def fit_scaling(values: NDArray[Any], *, keep_binary: bool) -> Scaling:
    """Return the scaling of training values [n, columns], of which NaN counts for nothing.

    A constant column is only shifted. `keep_binary` leaves columns of 0 and 1 as they are.
    """
    values = values.astype(np.float64, copy=False)
    known = ~np.isnan(values)
    where: Any = True if known.all() else known
    mean, deviation = values.mean(0, where=where), values.std(0, where=where)
    is_binary = keep_binary & ((values == 0) | (values == 1)).all(0)
    is_constant = np.nanmin(values, 0) == np.nanmax(values, 0)
    offset, divisor = np.where(is_binary, 0, mean), np.where(is_binary | is_constant, 1, deviation)
    return tuple(offset.tolist()), tuple(divisor.tolist())


def scaled(values: NDArray[Any], scaling: Scaling | None) -> NDArray[np.float32]:
    """Return values [n, columns] or [columns] scaled, as float32."""
    if scaling is None:
        return values.astype(np.float32)
    if values.ndim == 1:
        return scaled(values[None], scaling)[0]
    result = np.empty(values.shape, np.float32)
    for start in range(0, len(values), _ROWS_AT_ONCE):  # Bounds the float64 intermediates.
        rows = slice(start, start + _ROWS_AT_ONCE)
        result[rows] = (values[rows] - np.array(scaling[0])) / np.array(scaling[1])
    return result
