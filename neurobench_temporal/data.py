"""What a task hands to the training loop."""

import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Batch(NamedTuple):
    inputs: Tensor
    """Features [T, B, F], or tokens [T, B]."""
    targets: Tensor
    """[B], or [T, B] on a per-step task."""
    lengths: Tensor | None = None
    """[B]. Later steps of a sample are padding."""

    def to(self, device: torch.device) -> "Batch":
        lengths = None if self.lengths is None else self.lengths.to(device)
        return Batch(self.inputs.to(device), self.targets.to(device), lengths)

    def pieces(self, size: int) -> Iterator[tuple[slice, "Batch"]]:
        """Cut the inputs and lengths along time. Yields each piece's steps, and the piece."""
        for start in range(0, len(self.inputs), size):
            lengths = None if self.lengths is None else (self.lengths - start).clamp(min=0)
            steps = slice(start, start + size)
            yield steps, Batch(self.inputs[steps], self.targets, lengths)


def padding_mask(lengths: Tensor | None, steps: int) -> Tensor | None:
    """[T, B], False on padding; None if there is none."""
    if lengths is None:
        return None
    return torch.arange(steps, device=lengths.device)[:, None] < lengths


class Split(ABC):
    """The training, validation or test part of a data set."""

    @abstractmethod
    def __len__(self) -> int:
        """The number of samples."""

    @abstractmethod
    def batches(self, size: int, shuffle: torch.Generator | None = None) -> Iterator[Batch]:
        """One pass, in an order drawn from `shuffle` if it is given."""

    def batch_count(self, size: int) -> int:
        return math.ceil(len(self) / size)

    @abstractmethod
    def digest(self) -> str:
        """A hash of the content. It is part of a run's identity."""


@dataclass(frozen=True, eq=False)
class TensorSplit(Split):
    """Samples held in memory in any dtype, and turned into floats a batch at a time."""

    inputs: Tensor
    """[samples, T, F]"""
    targets: Tensor
    """[samples] or [samples, T]"""
    lengths: Tensor | None = None
    divisor: float = 1.0

    def __len__(self) -> int:
        return len(self.targets)

    def batches(self, size: int, shuffle: torch.Generator | None = None) -> Iterator[Batch]:
        count = len(self)
        order = torch.arange(count) if shuffle is None else torch.randperm(count, generator=shuffle)
        for index in order.split(size):
            inputs = self.inputs.index_select(0, index).float().div_(self.divisor)
            lengths = None if self.lengths is None else self.lengths[index]
            yield Batch(inputs.transpose(0, 1), self.targets[index].transpose(0, -1), lengths)

    def digest(self) -> str:
        digest = hashlib.sha256(repr((tuple(self.inputs.shape), self.divisor)).encode())
        for tensor in (self.inputs, self.targets, self.lengths):
            if tensor is not None:
                digest.update(tensor.contiguous().numpy().data)
        return digest.hexdigest()


@dataclass(frozen=True)
class Data:
    train: Split
    valid: Split
    test: Split
    features: int
    """The width of an input step."""
    classes: int
    steps: int
    """The length of the longest sequence."""
    frame: tuple[int, int, int] | None = None
    """Channels, height and width, if the features of a step are a flattened picture."""
    caveat: str = ""
    """Why a score on these data cannot be compared with a published one, if it cannot."""
    scaling: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    """What was subtracted from each feature of a user's files, and what it was then divided by."""

    def describe(self) -> dict[str, Any]:
        splits = {"train": self.train, "valid": self.valid, "test": self.test}
        digests = "".join(split.digest() for split in splits.values())
        return {
            "sizes": {name: len(split) for name, split in splits.items()},
            "features": self.features,
            "classes": self.classes,
            "frame": self.frame,
            "scaling": self.scaling,
            "steps": self.steps,
            "caveat": self.caveat,
            "hash": hashlib.sha256(digests.encode()).hexdigest(),
        }
