"""Between the units of a user's files and the scaled values that a network works with."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..data.batches import Batch, Split
from ..data.schema import Scaling, Target


@dataclass(frozen=True)
class Units:
    """The scaling of a last axis. Scaled values come and go as float64 on the CPU."""

    scaling: Scaling | None = None

    @classmethod
    def of_target(cls, target: Target | None) -> "Units":
        """The units of a network's outputs, where a forecast repeats its columns."""
        if target is None or target.scaling is None:
            return cls()
        repeats = max(1, target.horizon)
        return cls((target.scaling[0] * repeats, target.scaling[1] * repeats))

    def scaled(self, values: Tensor) -> Tensor:
        if self.scaling is None:
            return values
        offset, divisor = self.terms()
        return (values.cpu() - offset) / divisor

    def unscaled(self, values: Tensor) -> Tensor:
        if self.scaling is None:
            return values
        offset, divisor = self.terms()
        return values.cpu() * divisor + offset

    def terms(self) -> Tensor:
        """What is subtracted, and what the rest is divided by."""
        return torch.tensor(self.scaling, dtype=torch.float64)


@dataclass(frozen=True, eq=False)
class Converted(Split):
    """A split whose batches pass through a function."""

    split: Split
    convert: Callable[[Batch], Batch]

    def __len__(self) -> int:
        return len(self.split)

    def batches(self, size: int, shuffle: torch.Generator | None = None) -> Iterator[Batch]:
        return map(self.convert, self.split.batches(size, shuffle))

    def digest(self) -> str:
        return self.split.digest()


@dataclass(frozen=True, eq=False)
class Unscaled(Converted):
    """A network's `split`, shown in the units of the user's files."""

    units: Units
    """Those of its inputs."""
