"""Scales columns to mean 0 and deviation 1."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..data.schema import Scaling

_VALUES_AT_ONCE = 1 << 15
_FIRST_ROWS = 64


def fit_scaling(values: NDArray[Any], *, keep_binary: bool) -> Scaling:
    """Return the scaling of training values [n, columns], of which NaN counts for nothing.

    A constant column is only shifted. `keep_binary` leaves columns of 0 and 1 as they are.
    """
    values = values.astype(np.float64, copy=False)
    where: Any = True
    if np.isnan(mean := values.mean(0)).any():
        mean = values.mean(0, where=(where := ~np.isnan(values)))
    deviation = values.std(0, where=where, mean=mean[None])
    is_binary = keep_binary & _holds_throughout(values, lambda v: ((v == 0) | (v == 1)).all(0))
    is_constant = _holds_throughout(values, lambda v: ~(np.fmin.reduce(v) < np.fmax.reduce(v)))
    offset, divisor = np.where(is_binary, 0, mean), np.where(is_binary | is_constant, 1, deviation)
    return tuple(offset.tolist()), tuple(divisor.tolist())


def _holds_throughout(values: NDArray[Any], holds: Callable[[Any], Any]) -> NDArray[np.bool_]:
    """Return for which columns something `holds`. Their first rows rule out most."""
    found: NDArray[np.bool_] = holds(values[:_FIRST_ROWS])
    if found.any():
        found[found] = holds(values[:, found])
    return found


def scaled(values: NDArray[Any], scaling: Scaling | None) -> NDArray[np.float32]:
    """Return values [n, columns] or [columns] scaled, as float32."""
    if scaling is None:
        return values.astype(np.float32)
    if values.ndim == 1:
        return scaled(values[None], scaling)[0]
    result = np.empty(values.shape, np.float32)
    rows = max(1, min(len(values), _VALUES_AT_ONCE // values.shape[1]))
    # Whole blocks, since NumPy is slow to broadcast a short row.
    offsets, divisors = (np.tile(terms, (rows, 1)) for terms in scaling)
    for start in range(0, len(values), rows):
        own = values[start : start + rows]
        result[start : start + rows] = (own - offsets[: len(own)]) / divisors[: len(own)]
    return result
