"""Cuts recordings into samples, and splits samples by time.

The steps of all recordings are numbered one after another, so a sample is a range of steps.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .pool import PARTS, TRAIN, Indices, Members


class Spans(NamedTuple):
    """Ranges of steps."""

    starts: Indices
    stops: Indices

    @classmethod
    def in_a_row(cls, lengths: Indices) -> "Spans":
        stops = np.cumsum(lengths)
        return cls(stops - lengths, stops)

    @property
    def lengths(self) -> Indices:
        return self.stops - self.starts

    def at(self, chosen: Indices | NDArray[np.bool_]) -> "Spans":
        return Spans(self.starts[chosen], self.stops[chosen])

    def containing(self, steps: Indices) -> Indices:
        """Return the span that each step is in, where spans are in a row."""
        return np.searchsorted(self.stops, steps, "right")

    def covered(self, total: int) -> NDArray[np.bool_]:
        """Mark which of `total` steps are in any span."""
        ends = np.concatenate(self)
        order = np.argsort(ends, kind="stable")
        depths = np.cumsum(np.where(order < len(self.starts), 1, -1))
        lengths = np.diff(ends[order], prepend=0, append=total)
        return np.repeat(np.append(False, depths > 0), lengths)

    def marked_in(self, marked: NDArray[np.bool_]) -> Indices:
        """Return the number of marked steps in each span."""
        before = np.concatenate([[0], np.cumsum(marked)])
        return before[self.stops] - before[self.starts]

    def windows(self, length: int, stride: int) -> "Spans":
        """Return all windows that lie whole within a span, beginning at its start."""
        counts = ((self.lengths - length) // stride + 1).clip(0)
        place = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        starts = np.repeat(self.starts, counts) + stride * place
        return Spans(starts, starts + length)

    def runs(self, classes: Indices) -> "Spans":
        """Divide spans in a row wherever the steps' class changes. Unlabelled runs are left out."""
        starts = np.union1d(self.starts, np.flatnonzero(np.diff(classes)) + 1)
        return Spans(starts, np.append(starts[1:], len(classes))).at(classes[starts] >= 0)


def ranks_within(series: Indices, times: Indices) -> NDArray[np.float64]:
    """Return how far through its series each sample lies, from 0 to 1."""
    _, series, counts = np.unique(series, return_inverse=True, return_counts=True)
    rank = np.argsort(np.lexsort((times, series))) - (np.cumsum(counts) - counts)[series]
    return (rank + 0.5) / counts[series]


def split_by_time(
    members: Members, places: NDArray[np.number], ends: Mapping[str, float], claims: Spans
) -> Members:
    """Divide the training samples by their places in time, at the `ends` of consecutive parts.

    A sample is dropped if it `claims` a step that a sample of an earlier part does.
    """
    own, total = members[TRAIN], int(claims.stops.max())
    position = np.searchsorted(list(ends.values()), places[own])
    divided, taken = dict(members), np.zeros(total, bool)
    for n, part in enumerate(ends):
        found = own[position == n]
        divided[part] = found[claims.at(found).marked_in(taken) == 0]
        taken |= claims.at(divided[part]).covered(total)
    return {part: divided[part] for part in PARTS}
