"""The data that a task gives the training loop: batches, splits and their description."""

import copy
import hashlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .schema import Scaling, Schema, Target


class Batch(NamedTuple):
    """B sequences of T steps, with time as the first axis."""

    inputs: Tensor
    """Features [T, B, F], or tokens [T, B]."""
    targets: Tensor
    """[B], or [T, B] on a per-step task."""
    lengths: Tensor | None = None
    """The steps of each sample [B], after which it is padding. None if all have T steps."""

    def to(self, device: torch.device) -> "Batch":
        """Return this batch on a device."""
        lengths = None if self.lengths is None else _to_device(self.lengths, device)
        return Batch(_to_device(self.inputs, device), _to_device(self.targets, device), lengths)

    def sequences(self) -> list[Tensor]:
        """Return each sample's inputs without padding."""
        ends = [None] * self.inputs.shape[1] if self.lengths is None else self.lengths.tolist()
        return [x[:end] for x, end in zip(self.inputs.unbind(1), ends, strict=True)]

    def pieces(self, size: int) -> Iterator[tuple[slice, "Batch"]]:
        """Yield chunks of `size` steps, each with its slice of time. Targets are left whole."""
        for start in range(0, len(self.inputs), size):
            lengths = None if self.lengths is None else (self.lengths - start).clamp(min=0)
            steps = slice(start, start + size)
            yield steps, Batch(self.inputs[steps], self.targets, lengths)


def _to_device(tensor: Tensor, device: torch.device) -> Tensor:
    if tensor.is_cpu and torch.device(device).type == "cuda":
        # A copy from pinned memory does not block the CPU.
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def padding_mask(lengths: Tensor | None, steps: int) -> Tensor | None:
    """Return a mask [steps, B] that is False on padding, or None if `lengths` [B] is None."""
    if lengths is None:
        return None
    return torch.arange(steps, device=lengths.device)[:, None] < lengths


class Split(ABC):
    """The training, validation or test part of a data set.

    Subclass it for data that `TensorSplit` cannot hold.
    """

    @abstractmethod
    def __len__(self) -> int:
        """Return the number of samples."""

    @abstractmethod
    def batches(self, size: int, shuffle: torch.Generator | None = None) -> Iterator[Batch]:
        """Yield all samples in batches of `size`, in an order drawn from `shuffle` if given."""

    def batch_count(self, size: int) -> int:
        """Return how many batches `batches(size)` yields."""
        return math.ceil(len(self) / size)

    def to(self, device: torch.device, room: float) -> "Split":
        """Return this split held on the device if it fits in `room` bytes, or else as it is."""
        return self

    @abstractmethod
    def digest(self) -> str:
        """Return a hash of the samples and targets, which is part of a run's identity."""


@dataclass(frozen=True, eq=False)
class TensorSplit(Split):
    """A split held in memory in any dtype, and turned into floats a batch at a time.

    Example:
        ntb.TensorSplit(torch.rand(1000, 50, 3), torch.randint(4, (1000,)))
    """

    inputs: Tensor
    """[samples, T, F]"""
    targets: Tensor
    """[samples] or [samples, K]; with a target at each step, [samples, T] or [samples, T, K]."""
    lengths: Tensor | None = None
    """[samples], if some end in padding."""
    divisor: float = 1.0
    """Divides the inputs of each batch, such as 255 for pixels."""
    per_step: bool | None = None
    """Whether the targets have an axis T. If None, a run takes this from its task; outside a run,
    they have one if their second axis is T long."""

    def __len__(self) -> int:
        return len(self.targets)

    def batches(self, size: int, shuffle: torch.Generator | None = None) -> Iterator[Batch]:
        count = len(self)
        order = torch.arange(count) if shuffle is None else torch.randperm(count, generator=shuffle)
        per_step = self.per_step
        if per_step is None:
            per_step = self.targets.shape[1:2] == self.inputs.shape[1:2]
        for index in order.to(self.inputs.device).split(size):
            inputs = self.inputs.index_select(0, index).float()
            inputs = inputs if self.divisor == 1 else inputs.div_(self.divisor)
            lengths = None if self.lengths is None else self.lengths[index]
            targets = self.targets[index].transpose(0, 1) if per_step else self.targets[index]
            yield Batch(inputs.transpose(0, 1), targets, lengths)

    def to(self, device: torch.device, room: float) -> "TensorSplit":
        if self.inputs.nbytes + self.targets.nbytes > room:
            return self
        inputs, targets, lengths = Batch(self.inputs, self.targets, self.lengths).to(device)
        return replace(self, inputs=inputs, targets=targets, lengths=lengths)

    def digest(self) -> str:
        digest = hashlib.sha256(repr((tuple(self.inputs.shape), self.divisor)).encode())
        for tensor in (self.inputs, self.targets, self.lengths):
            if tensor is not None:
                digest.update(tensor.cpu().contiguous().numpy().data)
        return digest.hexdigest()


@dataclass(frozen=True)
class Data:
    """What `Task.load` returns: the three splits, and the sizes that a network is built for."""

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
    class_names: tuple[str, ...] = ()
    """In the order of the logits, if the classes have names."""
    scaling: Scaling | None = None
    """What was subtracted from each feature of a user's files, and what it was then divided by."""
    target: Target | None = None
    """What is predicted, if not a class as the task declares. `classes` is then its `outputs`."""
    schema: Schema | None = None
    """How a user's file was read."""
    summary: Mapping[str, Any] | None = None
    """How the samples were split: each part's classes, groups and copies, and what was dropped."""
    warnings: tuple[str, ...] = ()
    """What the user must know about these data. A run's result repeats them."""
    seen: Mapping[str, Tensor] | None = None
    """Hashes of the samples that a network learns from, for a run that fine-tunes it."""
    lends_valid: bool = False
    """Whether `valid` was only borrowed from training, so that a last fit may have it back."""

    def to(self, device: torch.device, room: float) -> "Data":
        """Return these data with each split that fits in `room` bytes moved to the device."""
        train, valid, test = (s.to(device, room) for s in (self.train, self.valid, self.test))
        return replace(self, train=train, valid=valid, test=test)

    def declaring(self, per_step: bool) -> "Data":
        """Return these data with `per_step` set on each `TensorSplit` that leaves it open."""

        def declared(split: Split) -> Split:
            if isinstance(split, TensorSplit) and split.per_step is None:
                split = copy.copy(split)  # A subclass may have a constructor of its own.
                object.__setattr__(split, "per_step", per_step and split.targets.dim() > 1)
            return split

        train, valid, test = map(declared, (self.train, self.valid, self.test))
        return replace(self, train=train, valid=valid, test=test)

    def describe(self) -> dict[str, Any]:
        """Return the `data` entry of `result.json`, all of which is part of a run's identity.

        `hash` covers the network's inputs and targets alone: equal hashes make scores comparable.
        """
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
            "class_names": list(self.class_names),
            "channels": self.schema and list(self.schema.channels),
            "target": self.target and asdict(self.target),
            "schema": self.schema and asdict(self.schema),
            "summary": self.summary,
            "hash": hashlib.sha256(digests.encode()).hexdigest(),
        }
