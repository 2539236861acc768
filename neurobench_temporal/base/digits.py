"""Prints scores of any magnitude, and the names of their metrics."""

import math

_SIGNIFICANT = 3


def unit_of(metric: str, stored: str | None) -> str:
    """Return the unit that a result stores. In older results, only accuracy has one."""
    return ("%" if metric == "accuracy" else "") if stored is None else stored


def metric_heading(name: str, higher_is_better: bool, unit: str) -> str:
    """Return a metric with its unit and direction, such as "accuracy % ↑"."""
    return " ".join(filter(None, [name, unit, "↑" if higher_is_better else "↓"]))


def score_text(value: float | None, like: float | None = None, sign: str = "") -> str:
    """Return a score with two decimals, or as many as show three digits: 97.25, 0.00412, 3.1e-09.

    A spread or a difference takes the decimals of the score `like`. `sign` may be "+".
    A missing score is blank.
    """
    if value is None:
        return ""
    size = abs(like or value)
    if size and not 1e-5 <= size < 1e9:
        return f"{value:{sign}.{_SIGNIFICANT}g}"
    decimals = _SIGNIFICANT - 1 - math.floor(math.log10(size)) if size else 0
    return f"{value:{sign},.{max(2, decimals)}f}"


def beside_chance(score: float, chance: float | None) -> str:
    """Return a score such as "97.25 (chance 10.00)"."""
    return score_text(score) + ("" if chance is None else f" (chance {score_text(chance)})")
