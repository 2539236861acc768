"""Counting the spikes that enter and leave layers."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from torch import Tensor

from ..contracts.handles import SpikingLayer


@dataclass
class Tally:
    """Counts over the values of a sequence, its padding left out.

    A count may be a tensor, since reading it would wait for the device.
    """

    values: int = 0
    nonzero: int | Tensor = 0
    analogue: int | Tensor = 0
    """Values other than -1, 0 and 1, which a synapse must multiply."""

    def add(self, values: int, nonzero: int | Tensor, analogue: int | Tensor) -> None:
        self.values += values
        self.nonzero += nonzero
        self.analogue += analogue

    def count(self, sequence: Tensor, mask: Tensor | None) -> None:
        values = sequence.detach() if mask is None else sequence.detach()[mask]
        nonzero = values.count_nonzero()
        self.add(values.numel(), nonzero, nonzero - (values.abs() == 1).count_nonzero())

    @property
    def rate(self) -> float:
        return int(self.nonzero) / self.values if self.values else 0.0


@dataclass
class Activity:
    """Counts of what enters and leaves a layer. A `StackBackend` adds to `layer.activity`."""

    input: Tally = field(default_factory=Tally)
    output: Tally = field(default_factory=Tally)


@contextmanager
def recording(layers: Sequence[SpikingLayer]) -> Iterator[list[Activity]]:
    """Count each layer's spikes while the block runs."""
    activities = [Activity() for _ in layers]
    for layer, activity in zip(layers, activities, strict=True):
        layer.activity = activity
    try:
        yield activities
    finally:
        for layer in layers:
            layer.activity = None
