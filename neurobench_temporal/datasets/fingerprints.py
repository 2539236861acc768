"""Hashes of samples, by which a later run knows what a network has already seen.

They are of the values in the file, by channel name, so they outlast a new scaling, split or order
of columns. A hash is a polynomial in the steps, so that running sums give that of any range.
"""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .pool import Indices, distinct
from .windows import Spans

_BASE = 0x9E3779B97F4A7C15  # Odd, so that it has an inverse modulo 2^64.
_VALUES_AT_ONCE = 1 << 16


def _none() -> Indices:
    return np.empty(0, np.int64)


@dataclass(frozen=True, eq=False)
class Seen:
    """The sorted hashes of the samples that have shaped a network."""

    train: Indices = field(default_factory=_none)
    valid: Indices = field(default_factory=_none)
    windows: Indices = field(default_factory=_none)
    """The lengths of those samples that were windows, and so may begin at any step."""

    def __or__(self, other: "Seen") -> "Seen":
        return Seen(**{k: distinct(np.append(v, vars(other)[k])) for k, v in vars(self).items()})

    def stored(self) -> dict[str, Tensor]:
        """Return this as a checkpoint holds it."""
        return {name: torch.from_numpy(values) for name, values in vars(self).items()}

    @classmethod
    def from_stored(cls, stored: dict[str, Tensor]) -> "Seen":
        return cls(**{name: values.numpy() for name, values in stored.items()})


def channel_keys(channels: Iterable[str]) -> NDArray[np.uint64]:
    digests = b"".join(hashlib.sha256(name.encode()).digest()[:8] for name in channels)
    return np.frombuffer(digests, "<u8") | np.uint64(1)


def step_hashes(steps: NDArray[Any], keys: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """Return the hash of each step [n, channels], given the `channel_keys`."""
    hashes, rows = np.empty(len(steps), np.uint64), max(1, _VALUES_AT_ONCE // len(keys))
    for start in range(0, len(steps), rows):
        values = np.add(steps[start : start + rows], 0, dtype=np.float32)  # -0.0 becomes 0.0.
        bits = values.view(np.uint32)
        bits ^= bits >> 19  # Round numbers end in zero bits.
        np.einsum("nc,c", bits, keys, out=hashes[start : start + rows])
    hashes += keys.sum()  # Zeros must count too.
    return hashes


class SpanHashes:
    """Gives the hash of any range of these steps [n, channels]."""

    def __init__(self, steps: NDArray[Any], channels: Sequence[str]) -> None:
        self._powers = np.full(len(steps) + 1, _BASE, np.uint64)
        np.cumprod(self._powers, out=self._powers)
        self._sums = np.zeros(len(steps) + 1, np.uint64)
        self._sums[1:] = step_hashes(steps, channel_keys(channels))
        self._sums *= self._powers
        np.cumsum(self._sums, out=self._sums)
        self._to_origin = np.uint64(pow(_BASE, -len(steps), 1 << 64))

    def of(self, spans: Spans) -> Indices:
        sums = self._sums[spans.stops] - self._sums[spans.starts]
        return (sums * self._powers[::-1][spans.starts] * self._to_origin).view(np.int64)

    def steps_in(self, known: Indices, candidates: Sequence[Spans]) -> NDArray[np.bool_]:
        """Mark the steps of all candidates whose hash is `known`."""
        total = len(self._sums) - 1
        found = [spans.at(np.isin(self.of(spans), known)).covered(total) for spans in candidates]
        return np.logical_or.reduce(found)


def span_hashes(steps: NDArray[Any], channels: Sequence[str], spans: Spans) -> Indices:
    """Return `SpanHashes(steps, channels).of(spans)` in little memory, for ascending spans."""
    stretches = spans.starts // max(_VALUES_AT_ONCE, spans.lengths.max(initial=0))
    edges = np.flatnonzero(np.diff(stretches, prepend=-1, append=-1))
    hashes = np.empty(len(stretches), np.int64)
    for first, last in pairwise(edges):
        starts, stops = spans.starts[first:last], spans.stops[first:last]
        own = SpanHashes(steps[starts[0] : stops.max()], channels)
        hashes[first:last] = own.of(Spans(starts - starts[0], stops - starts[0]))
    return hashes
