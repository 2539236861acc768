"""A module's operation counts, summed over a split so that the batch size does not matter."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ..contracts.neuron import Operations

_CHUNK, _CHUNK_OFF_CPU = 2**18, 2**24
"""Values counted at once. The first fits a CPU's cache; float32 holds both counts exactly."""


class Operand(NamedTuple):
    """The sparsity of one factor of a matrix product."""

    nonzero: Tensor
    """For each index of the inner axis, its number of non-zero values: float64 on the CPU."""
    size: int
    """The number of values at each index of the inner axis."""
    real: bool
    """Whether any value is other than −1, 0 and 1, so that a synapse must multiply."""

    @classmethod
    def along(cls, x: Tensor, axis: int, *, real: bool = False) -> "Operand":
        """Count along `axis`, the factor's outer axis. `real=True` skips the test for spikes."""
        # The accumulator is int64, since some devices (MPS) have no float64.
        size, nonzero = x.shape[axis], torch.zeros((), dtype=torch.int64)
        chunk = _CHUNK if x.is_cpu else _CHUNK_OFF_CPU
        for part in x.split(max(1, chunk * size // max(1, x.numel())), axis):
            active = torch.ne(part, 0, out=torch.empty_like(part, dtype=torch.float32))
            nonzero = nonzero + active.sum(axis).long()
            if part.numel() and not real:
                real = bool(torch.stack(active.addcmul_(part, part, value=-1).aminmax()).any())
        return cls(nonzero.cpu().double(), size, real)

    @classmethod
    def rows(cls, x: Tensor) -> "Operand":
        """Count the inputs x [..., features]."""
        return cls.along(x.reshape(-1, x.shape[-1]), 0)

    @classmethod
    def weights(cls, weight: Tensor) -> "Operand":
        """Count weights [targets, features]."""
        return cls.along(weight, 0, real=True)


@dataclass
class Products:
    """The scalar products of one matrix product in a network. Weights are the right factor."""

    part: str
    weighted: bool = True
    dense: float = 0
    left: float = 0
    """The products whose left factor is not zero. Likewise `right` and `both`."""
    right: float = 0
    both: float = 0
    left_real: bool = False
    right_real: bool = False
    unsent: float = 0
    """The part of `both` that is due to the last step's spikes, which no step receives."""

    def add(self, left: Operand, right: Operand) -> None:
        a, b = torch.broadcast_tensors(left.nonzero, right.nonzero)
        self.dense += a.numel() * left.size * right.size
        self.left += float(a.sum()) * right.size
        self.right += float(b.sum()) * left.size
        self.both += float((a * b).sum())
        self.left_real |= left.real
        self.right_real |= right.real

    def add_real(self, dense: float, live: float) -> None:
        """Add products of hidden real values: `dense` in all, `live` with a non-zero weight."""
        self.dense += dense
        self.right += live
        self.both += live
        self.left_real = self.right_real = True

    def operations(self) -> Operations:
        """A spike costs an AC at each of its synapses; real values cost a MAC at all of them."""
        if self.weighted:
            return Operations(self.right, 0.0) if self.left_real else Operations(0.0, self.both)
        if self.left_real and self.right_real:
            return Operations(self.dense, 0.0)
        if self.left_real or self.right_real:
            return Operations(0.0, self.right if self.left_real else self.left)
        return Operations(0.0, self.both)


@dataclass
class Work:
    """All that one module computes: its matrix products, other operations and memory traffic."""

    places: dict[Hashable, Products] = field(default_factory=dict)
    other: dict[str, Operations] = field(default_factory=dict)
    """The operations outside matrix products, by part."""
    words: float = 0
    """Reads of biases, and reads and writes of state."""

    def products(self, part: str, place: Hashable = None, *, weighted: bool = True) -> Products:
        return self.places.setdefault((part, place), Products(part, weighted))

    def charge(self, part: str, operations: Operations, times: float = 1) -> None:
        before = self.other.get(part, Operations(0, 0))
        self.other[part] = total([before, scaled(operations, times)])

    def parts(self) -> dict[str, Operations]:
        found = [(p.part, p.operations()) for p in self.places.values()] + list(self.other.items())
        return {part: total(o for name, o in found if name == part) for part, _ in found}

    def product_operations(self) -> Operations:
        return total(products.operations() for products in self.places.values())

    def weight_operations(self) -> Operations:
        """The operations of the products that have a synaptic weight as a factor."""
        return total(place.operations() for place in self.places.values() if place.weighted)


def scaled(operations: Operations, factor: float) -> Operations:
    return Operations(operations.macs * factor, operations.acs * factor)


def total(many: Iterable[Operations]) -> Operations:
    listed = list(many)
    return Operations(sum(o.macs for o in listed), sum(o.acs for o in listed))
