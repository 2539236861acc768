"""Prints scores of any magnitude."""

import math

_SIGNIFICANT = 3


def score_text(value: float, like: float | None = None, sign: str = "") -> str:
    """Return a score with two decimals, or as many as show three digits: 97.25, 0.00412, 3.1e-09.

    A spread or a difference takes the decimals of the score `like`. `sign` may be "+".
    """
    size = abs(like or value)
    if size and not 1e-5 <= size < 1e9:
        return f"{value:{sign}.{_SIGNIFICANT}g}"
    decimals = _SIGNIFICANT - 1 - math.floor(math.log10(size)) if size else 0
    return f"{value:{sign},.{max(2, decimals)}f}"
