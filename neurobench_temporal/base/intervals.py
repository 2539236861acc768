"""Confidence intervals of a mean, by Student's t."""

import math
import statistics
from collections.abc import Sequence

CONFIDENCE = 95
"""In percent, and two-sided."""


def half_width(values: Sequence[float]) -> float | None:
    """Return half the width of the confidence interval of their mean, or None for one value."""
    from scipy import stats  # Slow to import, and most reports do not need it.

    if len(values) < 2:
        return None
    quantile = float(stats.t.ppf((100 + CONFIDENCE) / 200, len(values) - 1))
    return quantile * statistics.stdev(values) / math.sqrt(len(values))
