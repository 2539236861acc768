"""The contract of a normalization."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor, nn

from ..plugin.component import Component
from .neuron import Neuron


class Normalization(Component, nn.Module, ABC):
    """Base of normalizations, which act on a layer's feed-forward current before the time loop."""

    kind = "normalization"
    spans_time: ClassVar[bool] = True
    """False if a step's result depends on no other step, so that sequences may run in chunks."""

    def __init__(self, neuron: Neuron, **options: Any) -> None:
        super().__init__(**options)
        self.build(neuron.size * (neuron.branch_count or 1), neuron)

    def build(self, width: int, neuron: Neuron) -> None:
        """Create parameters and buffers for `width` currents that feed `neuron`."""

    @abstractmethod
    def forward(self, current: Tensor, t: Tensor, mask: Tensor | None) -> Tensor:
        """Normalize [T, B, width]. `t` [T] numbers the steps; `mask` [T, B] is False on padding."""

    def each_step(self, current: Tensor) -> Tensor:
        """`forward` on one step [B, width], if that needs no more. CPU kernels then include it."""
        raise NotImplementedError
