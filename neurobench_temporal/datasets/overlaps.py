"""Finds samples that a user cut from longer recordings with an overlap."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .pool import Indices
from .windows import Spans

_SHORTEST = 4
"""Steps that two samples must share."""
_SPARE_BITS = 10
"""By how much a match must be rarer than chance would make one anywhere in the data."""
_FEWEST_LINKED = 0.2
_STEPS_TO_COUNT_VALUES = 1 << 16
_MIX = np.uint64(0x9E3779B97F4A7C15)


def reassemble(steps: NDArray[Any], samples: Spans) -> tuple[Indices, Spans] | None:
    """Return the recording that each sample was cut from, and its place among their steps.

    Returns None unless many samples begin with the steps that another ends with.
    """
    links = _links(_step_hashes(steps), samples)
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


def _step_hashes(steps: NDArray[Any]) -> NDArray[np.uint64]:
    hashes = np.zeros(len(steps), np.uint64)
    for channel in steps.T:
        hashes += np.add(channel, 0, dtype=np.float32).view(np.uint32)
        hashes *= _MIX
        hashes ^= hashes >> np.uint64(29)
    return hashes


def _links(hashes: NDArray[np.uint64], samples: Spans) -> dict[int, tuple[int, int]]:
    """Map a sample to the one that it overlaps most, and the step of that one where it begins."""
    long = np.flatnonzero(samples.lengths >= _SHORTEST)
    bits = math.log2(len(np.unique(hashes[:_STEPS_TO_COUNT_VALUES])))
    needed = math.log2(len(hashes) * len(samples.starts)) + _SPARE_BITS
    if not len(long) or bits * min(2**bits, samples.lengths.max()) < needed:
        return {}
    runs = hashes[: len(hashes) - _SHORTEST + 1].copy()
    for shift in range(1, _SHORTEST):
        runs *= _MIX
        runs += hashes[shift : shift + len(runs)]
    heads = runs[samples.starts[long]]
    seen = np.zeros(1 << 24, bool)  # Rules out most steps faster than a search would.
    seen[heads >> np.uint64(40)] = True
    found = np.flatnonzero(seen[runs >> np.uint64(40)])
    owners = samples.containing(found)
    offsets = found - samples.starts[owners]
    inside = np.flatnonzero((offsets > 0) & (found + _SHORTEST <= samples.stops[owners]))
    inside = inside[np.argsort(offsets[inside], kind="stable")]
    values, first = np.unique(runs[found[inside]], return_index=True)
    nearest = dict(zip(values.tolist(), inside[first].tolist(), strict=True))
    links = {}
    for sample, head in zip(long.tolist(), heads.tolist(), strict=True):
        if (n := nearest.get(head)) is not None and owners[n] != sample:
            own = hashes[samples.starts[sample] : samples.stops[sample]]
            shared = hashes[found[n] : samples.stops[owners[n]]][: len(own)]
            if (own[: len(shared)] == shared).all() and bits * len(np.unique(shared)) >= needed:
                links[sample] = int(owners[n]), int(offsets[n])
    return links
