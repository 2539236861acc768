"""Hashes of samples, by which a later run knows what a network has already seen.

They are of the values in the file, by channel name, so they outlast a new scaling, split or order
of columns. A hash is a polynomial in the steps, so that running sums give that of any range.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .pool import Indices
from .windows import Spans

_BASE = 0x9E3779B97F4A7C15  # Odd, so that it has an inverse modulo 2^64.
_VALUES_AT_ONCE = 1 << 20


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
        return Seen(**{k: np.union1d(v, getattr(other, k)) for k, v in vars(self).items()})

    def stored(self) -> dict[str, Tensor]:
        """Return this as a checkpoint holds it."""
        return {name: torch.from_numpy(values) for name, values in vars(self).items()}

    @classmethod
    def from_stored(cls, stored: dict[str, Tensor]) -> "Seen":
        return cls(**{name: values.numpy() for name, values in stored.items()})


class SpanHashes:
    """Gives the hash of any range of these steps [n, channels]."""

    def __init__(self, steps: NDArray[Any], channels: Sequence[str]) -> None:
        digests = b"".join(hashlib.sha256(name.encode()).digest()[:8] for name in channels)
        keys = np.frombuffer(digests, "<u8") | np.uint64(1)
        self._powers = np.full(len(steps) + 1, _BASE, np.uint64)
        np.cumprod(self._powers, out=self._powers)
        self._sums = np.zeros(len(steps) + 1, np.uint64)
        rows = max(1, _VALUES_AT_ONCE // len(channels))
        for start in range(0, len(steps), rows):
            values = np.add(steps[start : start + rows], 0, dtype=np.float32)  # -0.0 becomes 0.0.
            bits = values.view(np.uint32).astype(np.uint64)
            # Round numbers end in zero bits, and zeros must count too.
            self._sums[start + 1 : start + 1 + rows] = ((bits ^ (bits >> 19)) + 1) @ keys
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
