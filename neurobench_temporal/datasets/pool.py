"""What a split must know about samples: where each comes from, its classes and its copies."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Members = dict[str, Indices]
"""The samples of each part, in ascending order."""
TRAIN, VALID, TEST = PARTS = ("train", "valid", "test")
_MOST_LISTED = 12


@dataclass(frozen=True)
class Pool:
    """All samples of a data set, numbered from 0."""

    parts: NDArray[np.str_]
    """The part that each was given in. Samples that are ours to split are in `TRAIN`."""
    originals: Indices
    """For each, the number that it shares with all samples of the same inputs."""
    labels: Indices
    """Rows (sample, class, count): how often a sample has a class. Empty for real values."""
    class_names: tuple[str, ...]
    groups: Indices | None = None
    group_names: tuple[str, ...] = ()

    def __len__(self) -> int:
        return len(self.parts)

    def given(self, part: str) -> Indices:
        return np.flatnonzero(self.parts == part)

    def class_counts(self, samples: Indices) -> Indices:
        _, classes, counts = self.labels[np.isin(self.labels[:, 0], samples)].T
        return np.bincount(classes, counts, len(self.class_names)).astype(np.int64)

    def groups_of(self, samples: Indices) -> list[str]:
        found = () if self.groups is None else np.unique(self.groups[samples])
        return [self.group_names[n] for n in found if n >= 0]

    def are_copies(self, samples: Indices, of: Indices) -> NDArray[np.bool_]:
        return np.isin(self.originals[samples], self.originals[of])

    def joined_by_copies(self, units: Indices) -> Indices:
        """Join each sample's unit to any unit of which it is mostly a copy."""
        own = self.given(TRAIN)
        _, first, inverse = np.unique(self.originals[own], return_index=True, return_inverse=True)
        pairs = np.stack([units[own], units[own[first[inverse]]]], 1)
        pairs, counts = np.unique(pairs[pairs[:, 0] != pairs[:, 1]], axis=0, return_counts=True)
        sizes = np.bincount(units[own], minlength=units.max() + 1)
        pairs = pairs[2 * counts > sizes[pairs[:, 0]]]
        leader = np.arange(len(sizes))
        while (leader[pairs[:, 0]] != leader[pairs[:, 1]]).any():
            for side in pairs.T:
                np.minimum.at(leader, side, leader[pairs].min(1))
            leader = leader[leader]
        return leader[units]


def distinct(values: NDArray[Any]) -> NDArray[Any]:
    """Return `np.unique(values)` by sorting, which for many numbers beats NumPy's hashing."""
    ordered = np.sort(values)
    return np.append(ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]])


def numbered(values: Iterable[Hashable]) -> Indices:
    """Number values from 0 in the order in which they first appear."""
    seen: dict[Hashable, int] = {}
    return np.fromiter((seen.setdefault(value, len(seen)) for value in values), np.int64)


def fingerprint(inputs: NDArray[Any]) -> int:
    """Return a hash that equal inputs share, within one process."""
    values = np.add(inputs, 0, dtype=np.float32)  # Adding turns -0.0 into 0.0.
    return hash((values.shape, values.tobytes()))


def label_rows(samples: Indices, classes: Indices) -> Indices:
    """Return `Pool.labels` for samples that each have a class once."""
    return np.stack([samples, classes, np.ones_like(classes)], 1)


def listed(names: Sequence[str]) -> str:
    """Join names for a message, leaving out all but the first few."""
    more = len(names) - _MOST_LISTED
    return ", ".join(names[:_MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")
