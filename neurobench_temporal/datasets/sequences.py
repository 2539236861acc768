"""Splits whose samples are ranges of steps, and the padding of a batch."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..data.batches import Batch, Split
from .pool import Indices

_HASHED_AT_ONCE = 256


def padded(inputs: Sequence[Tensor], targets: Sequence[Tensor], per_step: bool) -> Batch:
    """Return samples as a batch, padded with zeros to the longest of them."""
    lengths = _if_unequal(torch.tensor([len(sequence) for sequence in inputs]))
    joined = pad_sequence(list(targets)) if per_step else torch.stack(list(targets))
    return Batch(pad_sequence(list(inputs)), joined, lengths)


def in_batches(count: int, size: int, shuffle: torch.Generator | None) -> tuple[Tensor, ...]:
    """Return the positions of each batch's samples."""
    order = torch.arange(count) if shuffle is None else torch.randperm(count, generator=shuffle)
    return order.split(size)


def _if_unequal(lengths: Tensor) -> Tensor | None:
    return None if (lengths == lengths[0]).all() else lengths


@dataclass(frozen=True, eq=False)
class SpanSplit(Split):
    """Samples that are ranges of one array of steps, so that overlapping windows share memory."""

    steps: Tensor
    """[steps, features]"""
    starts: Tensor
    lengths: Tensor
    targets: Tensor
    """A row for each sample, or for each step if `per_step` or with a `horizon`."""
    per_step: bool = False
    horizon: int = 0
    known_digest: str = ""
    """That of the same samples under their own scaling, if these have another run's."""

    def __len__(self) -> int:
        return len(self.starts)

    def batches(self, size: int, shuffle: torch.Generator | None = None) -> Iterator[Batch]:
        for chosen in in_batches(len(self), size, shuffle):
            starts, lengths = self.starts[chosen], self.lengths[chosen]
            longest, unequal = int(lengths.max()), _if_unequal(lengths)
            if self.per_step:
                targets = _gather(self.targets, starts, longest, unequal)
            elif self.horizon:
                ahead = _gather(self.targets, starts + lengths, self.horizon, None)
                targets = ahead.transpose(0, 1).flatten(1)
            else:
                targets = self.targets[chosen]
            yield Batch(_gather(self.steps, starts, longest, unequal), targets, unequal)

    def digest(self) -> str:
        if self.known_digest:
            return self.known_digest
        digest = hashlib.sha256()
        for batch in replace(self, steps=self.steps[:, :0]).batches(_HASHED_AT_ONCE):
            digest.update(batch.targets.numpy().tobytes())
        steps = self.steps.numpy()
        for start, length in zip(self.starts.tolist(), self.lengths.tolist(), strict=True):
            digest.update(_as_bytes(steps[start : start + length]))
        return digest.hexdigest()


@dataclass(frozen=True, eq=False)
class LazySplit(Split):
    """Whole recordings that are read a batch at a time."""

    recordings: Sequence[NDArray[Any]]
    members: Indices
    targets: Tensor
    """A row for each member."""

    def __len__(self) -> int:
        return len(self.members)

    def batches(self, size: int, shuffle: torch.Generator | None = None) -> Iterator[Batch]:
        for chosen in in_batches(len(self), size, shuffle):
            inputs = [torch.from_numpy(self._read(n)) for n in self.members[chosen.numpy()]]
            yield padded(inputs, self.targets[chosen].unbind(), per_step=False)

    def digest(self) -> str:
        digest = hashlib.sha256(self.targets.numpy().tobytes())
        for member in self.members:
            digest.update(_as_bytes(self._read(member)))
        return digest.hexdigest()

    def _read(self, member: int) -> NDArray[np.float32]:
        return self.recordings[int(member)].astype(np.float32)


def _gather(rows: Tensor, starts: Tensor, count: int, lengths: Tensor | None) -> Tensor:
    """Return [count, B, ...]: the rows from each start on, and zeros after any unequal lengths."""
    if lengths is not None:
        spans = zip(starts.tolist(), (starts + lengths).tolist(), strict=True)
        return pad_sequence([rows[start:stop] for start, stop in spans])
    index = torch.arange(count)[:, None] + starts
    return rows.index_select(0, index.flatten()).unflatten(0, index.shape)


def _as_bytes(inputs: NDArray[np.float32]) -> bytes:
    return repr(inputs.shape).encode() + inputs.tobytes()
