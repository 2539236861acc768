"""Finds samples that a user cut from longer recordings with an overlap."""

import functools
import math
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from .fingerprints import channel_keys, step_hashes
from .pool import Indices, distinct
from .windows import Spans

_SHORTEST = 4
"""Steps that two samples must share."""
_SPARE_BITS = 10
"""By how much a match must be rarer than chance would make one anywhere in the data."""
_FEWEST_LINKED = 0.2
_STEPS_TO_COUNT_VALUES = 1 << 16
_VALUES_AT_ONCE = 1 << 16
_MIX = np.uint64(0x9E3779B97F4A7C15)


def reassemble(steps: NDArray[Any], samples: Spans) -> tuple[Indices, Spans] | None:
    """Return the recording that each sample was cut from, and its place among their steps.

    Returns None unless many samples begin with the steps that another ends with.
    """
    links = _links(steps, samples)
    count = len(samples.starts)
    if len(links) < _FEWEST_LINKED * count:
        return None
    roots, offsets = np.full(count, -1), np.zeros(count, np.int64)
    for sample in range(count):
        path = {}
        while roots[sample] < 0 and sample in links and sample not in path:
            path[sample] = links[sample]
            sample = links[sample][0]
        if roots[sample] < 0:
            roots[sample] = sample
            path.pop(sample, None)
        for later, (earlier, offset) in reversed(path.items()):
            roots[later], offsets[later] = roots[sample], offsets[earlier] + offset
    _, recordings = np.unique(roots, return_inverse=True)
    lengths = np.zeros(recordings.max() + 1, np.int64)
    np.maximum.at(lengths, recordings, offsets + samples.lengths)
    starts = Spans.in_a_row(lengths).starts[recordings] + offsets
    return recordings, Spans(starts, starts + samples.lengths)


@functools.lru_cache(1)
def _keys(channels: int) -> NDArray[np.uint64]:
    return channel_keys(map(str, range(channels)))


def _step_hashes(steps: NDArray[Any]) -> NDArray[np.uint64]:
    return step_hashes(steps, _keys(steps.shape[1]))


def _run_hashes(hashes: Any) -> NDArray[np.uint64]:
    """Combine the hashes of the first steps of some runs, of their second steps, and so on."""
    runs = hashes[0].copy()
    for later in hashes[1:]:
        runs *= _MIX
        runs += later
    return runs


def _possible_matches(steps: NDArray[Any], heads: NDArray[np.uint64]) -> tuple[Indices, Any]:
    """Return the first steps and hashes of all runs that are among `heads`, and of a few more."""
    bits = min(24, len(heads).bit_length() + 7)
    seen, shift = np.zeros(1 << bits, bool), np.uint64(64 - bits)
    seen[heads >> shift] = True  # Rules out most steps faster than a search would.
    rows, found = max(1 << 10, _VALUES_AT_ONCE // steps.shape[1]), []
    for start in range(0, len(steps) - _SHORTEST + 1, rows):
        hashes = _step_hashes(steps[start : start + rows + _SHORTEST - 1])
        runs = _run_hashes(sliding_window_view(hashes, _SHORTEST).T)
        own = np.flatnonzero(seen.take((runs >> shift).view(np.int64)))
        found.append((start + own, runs[own]))
    starts, runs = map(np.concatenate, zip(*found, strict=True))
    return starts, runs


def _links(steps: NDArray[Any], samples: Spans) -> dict[int, tuple[int, int]]:
    """Map a sample to the one that it overlaps most, and the step of that one where it begins.

    The result may be empty if too few samples overlap.
    """
    long = np.flatnonzero(samples.lengths >= _SHORTEST)
    bits = math.log2(len(distinct(_step_hashes(steps[:_STEPS_TO_COUNT_VALUES]))))
    needed = math.log2(len(steps) * len(samples.starts)) + _SPARE_BITS
    if not len(long) or bits * min(2**bits, samples.lengths.max()) < needed:
        return {}
    heads = _run_hashes([_step_hashes(steps[samples.starts[long] + n]) for n in range(_SHORTEST)])
    found, runs = _possible_matches(steps, heads)
    owners = samples.containing(found)
    offsets = found - samples.starts[owners]
    inside = np.flatnonzero((offsets > 0) & (found + _SHORTEST <= samples.stops[owners]))
    inside = inside[np.argsort(offsets[inside], kind="stable")]
    values, first = np.unique(runs[inside], return_index=True)
    matched = np.isin(heads, values)
    if matched.sum() < _FEWEST_LINKED * len(samples.starts):
        return {}
    nearest = inside[first[np.searchsorted(values, heads[matched])]]
    hashes, links = _step_hashes(steps), {}
    for sample, n in zip(long[matched].tolist(), nearest.tolist(), strict=True):
        if owners[n] != sample:
            own = hashes[samples.starts[sample] : samples.stops[sample]]
            shared = hashes[found[n] : samples.stops[owners[n]]][: len(own)]
            if (own[: len(shared)] == shared).all() and bits * len(distinct(shared)) >= needed:
                links[sample] = int(owners[n]), int(offsets[n])
    return links
