"""Tests of a column's values: is it a clock, an identifier, or the label in another form?"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd

from ..samples import Array, Floats
from .column import Column, thinned

_CONVINCING_BITS = 16
"""A pattern is taken to be no accident if chance gives it once in 2 ** 16 tables or less."""
_MOST_ROWS = 5_000


class Finding(NamedTuple):
    """What speaks against a column as a signal."""

    reason: str
    strength: Literal["clear", "doubtful", "weak"]
    """Doubtful if a real signal may look so too; weak if so few rows may look so by chance."""


def combined(codes: Sequence[Array], rows: int) -> Array:
    """Number the combinations of several columns' codes, in the order of their first rows."""
    is_start = np.r_[True, np.zeros(rows - 1, bool)]
    for own in codes:
        is_start[1:] |= own[1:] != own[:-1]
    starts = np.flatnonzero(is_start)
    key = np.zeros(len(starts), np.int64)
    for own in codes:
        key = pd.factorize(key * count(own) + own[starts])[0]
    return np.repeat(key, np.diff(starts, append=rows))


def count(codes: Array) -> int:
    return int(codes.max()) + 1


def determines(cause: Array, effect: Array) -> bool:
    """Return whether rows with the same code in `cause` always have the same `effect`."""
    example = np.empty(count(cause), effect.dtype)
    example[cause] = effect
    return np.array_equal(example[cause], effect, equal_nan=effect.dtype.kind == "f")


def as_clock(values: Floats, inside: Array) -> Finding | None:
    """Judge whether values tell the time. `inside` marks the steps that stay within a sample."""
    with np.errstate(invalid="ignore", over="ignore"):
        steps = np.diff(values)
    up, down = (np.count_nonzero(inside & side) for side in (steps > 0, steps < 0))
    forward, back = max(up, down), min(up, down)
    if forward < 2 or 2 * back > forward or not np.isfinite(values).all():
        return _as_drift(values)
    low, high = values.min(), values.max()
    if not ((low < values) & (values < high)).any():
        return None  # A switch.
    sign, verb = (1, "rises") if up >= down else (-1, "falls")
    steps, reached = sign * steps[inside], values[1:][inside]
    ahead = steps[steps > 0][:_MOST_ROWS]
    ahead = ahead / np.median(ahead)
    is_exact = np.mean(np.abs(ahead - 1) < 1e-3) >= 0.95
    wraps = (reached[steps < 0] == (low if sign > 0 else high)).all()
    if is_exact and wraps and forward >= 3 + 2 * back**0.5:
        return Finding(f"{verb} in equal steps", "clear")
    if 9 * back > forward:
        return _as_drift(values)
    is_ticking = forward >= 0.9 * len(steps)
    if is_ticking and forward >= 12 and 100 * back <= forward and _is_jitter(ahead):
        return Finding(f"{verb} in nearly equal steps", "clear")
    return Finding(f"{verb} as a clock does", "doubtful" if forward >= 12 else "weak")


def _is_jitter(steps: Floats) -> bool:
    """Return whether steps scatter about 1 as a clock's do, and do not change as a slope does."""
    errors = steps[np.abs(steps - 1) <= 0.51] - 1
    if len(errors) < 0.7 * len(steps):
        return False
    errors = errors - errors.mean()
    persistence = errors[1:] @ errors[:-1] / (errors @ errors + 1e-30)
    return bool(errors.std() < 0.005 or persistence < 0.3)


def _as_drift(values: Floats) -> Finding | None:
    """Find a clock whose jitter is larger than its step, by how it follows the row number."""
    spaced = values[:: max(1, len(values) // 50)]
    if len(spaced) < 50 or not np.isfinite(spaced).all():
        return None
    steps = np.diff(spaced)
    if (steps > 0).all() or (steps < 0).all():
        return Finding("follows the order of the rows, as a clock does", "doubtful")
    return None


def is_shuffled_clock(values: Floats, samples: Array) -> bool:
    """Return whether each sample's values, once sorted, are a series of equal steps."""
    first = np.sort(values[samples == samples[0]])
    if not (np.isfinite(values).all() and _are_equal(np.diff(first))):
        return False
    order = np.lexsort((values, samples))
    steps = np.diff(values[order])[np.diff(samples[order]) == 0]
    return len(steps) >= 12 and _are_equal(steps)


def _are_equal(steps: Floats) -> bool:
    return len(steps) > 1 and steps.min() > 0 and np.mean(steps < 1.01 * steps.min()) >= 0.9


def as_class_code(column: Column, classes: Array, labelled: Array) -> Finding | None:
    """Judge whether a column recodes the classes of the `labelled` rows, or nearly so."""
    rows = thinned(labelled, _MOST_ROWS)
    own, few = pd.factorize(column.values[rows], use_na_sentinel=False)
    known = pd.factorize(classes[rows])[0]
    if len(few) > count(known):
        is_finer = column.is_steady and column.is_whole and 10 * len(few) <= len(rows)
        if is_finer and count(known) > 1 and determines(own, known):
            return Finding("gives the label away", "doubtful")
        if len(few) > count(known) + len(rows) // 50:
            return None
    shares = np.bincount(own) / len(own)
    bits = -(shares @ np.log2(shares)) * (len(own) - count(known))
    if determines(classes[labelled], column.values[labelled]):
        if len(few) == 1:  # It may still tell the labelled rows from the others.
            return None
        return Finding("recodes the label", "clear" if bits >= _CONVINCING_BITS else "weak")
    agreeing = pd.DataFrame({"class": known, "own": own}).value_counts().groupby("class").max()
    if 20 * (1 - agreeing.sum() / len(own)) < 1 - shares.max():
        return Finding("nearly recodes the label", "doubtful")
    return None


def as_function(values: Floats, target: Floats) -> Finding | None:
    """Judge whether values are computed from a real target."""
    rows = thinned(np.flatnonzero(np.isfinite(values) & np.isfinite(target)), _MOST_ROWS)
    values, target = values[rows], target[rows]
    if len(rows) < 4 or values.min() == values.max():
        return None
    for sign in (1, -1):
        if (np.diff(sign * values[np.lexsort((sign * values, target))]) >= 0).all():
            if not determines(levels := pd.factorize(target)[0], values):
                return Finding("gives the target away", "doubtful") if count(levels) > 20 else None
            shares = np.unique(values, return_counts=True)[1] / len(rows)
            is_clear = -(shares @ np.log2(shares)) * len(rows) >= 2 * _CONVINCING_BITS
            return Finding("rises or falls with the target", "clear" if is_clear else "weak")
    by_target = values[np.argsort(target, kind="stable")]
    at_random = np.random.default_rng(0).permutation(values)
    near, far = (np.quantile(np.abs(np.diff(own)), 0.9) for own in (by_target, at_random))
    if len(rows) >= 20 and near < far * min(0.3, 30 / len(rows)):
        return Finding("seems to be computed from the target", "doubtful")
    return None


def as_sum(values: Floats, targets: Floats) -> Finding | None:
    """Judge whether values are a weighted sum of several real targets."""
    rows = thinned(np.flatnonzero(np.isfinite(values) & np.isfinite(targets).all(1)))
    if not 1 < targets.shape[1] < len(rows) / 4:
        return None
    values, terms = values[rows], np.c_[targets[rows], np.ones(len(rows))]
    errors = values - terms @ np.linalg.lstsq(terms, values)[0]
    return (
        Finding("is a sum of the targets", "clear") if errors.std() < values.std() / 1e3 else None
    )


def flows_down(columns: Sequence[Column], inside: Array) -> bool:
    """Return whether rows resemble the next one more than later ones, as a signal's steps do."""
    lag, ratios = 8, []
    breaks = np.cumsum(np.r_[0, ~inside[:_MOST_ROWS]])
    pairs = np.flatnonzero(breaks[lag:] == breaks[:-lag])
    for column in columns[:: max(1, len(columns) // 8)] if len(pairs) >= 50 else ():
        values = np.nan_to_num(column.values[: _MOST_ROWS + 1], posinf=0, neginf=0)
        near, far = (np.abs(values[pairs + n] - values[pairs]).mean() for n in (1, lag))
        ratios.append(near / far if far else 1)
    return bool(ratios and np.median(ratios) < 0.7)
