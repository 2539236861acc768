"""The contract of an architecture."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from torch import Tensor, nn

from ..component import Component

if TYPE_CHECKING:
    from ..layer import SpikingLayer


@dataclass(frozen=True)
class Blueprint:
    """What a run asks of an architecture."""

    in_features: int
    hidden: tuple[int, ...]
    steps: int
    recurrent: bool
    recurrent_last: bool
    """Whether the last of several layers is recurrent too, in a recurrent network."""
    dropout: float
    """Between hidden layers."""
    spiking_layer: Callable[..., SpikingLayer]
    """`spiking_layer(size, in_features=None, recurrent=False)`, of the run's chosen methods."""
    frame: tuple[int, int, int] | None = None
    """Channels, height and width, if the input features are a flattened picture."""
    per_step: bool = False
    """Whether every step has a target, so that no output may depend on a later input."""


class Architecture(Component, nn.Module, ABC):
    """The body of a network, between the task's input and its readout."""

    kind = "architecture"
    uses: ClassVar[tuple[str, ...]] = ("neuron", "normalization", "surrogate", "rule")
    """The kinds of method that mean something here. Choosing one of another kind is refused."""
    streams: ClassVar[bool] = False
    """True if its state lets a sequence run in pieces, with the same result as whole."""
    out_features: int

    def __init__(self, blueprint: Blueprint, **options: Any) -> None:
        super().__init__(**options)
        self.build(blueprint)

    @abstractmethod
    def build(self, blueprint: Blueprint) -> None:
        """Create the modules, and set `out_features`."""

    @abstractmethod
    def forward(self, x: Tensor, state: Any, lengths: Tensor | None) -> tuple[Tensor, Any]:
        """Map [T, B, in_features] to [T, B, out_features]. `state` is None at the start."""

    def chain(self) -> Sequence[SpikingLayer] | None:
        """The layers, if `forward` only runs them in turn. A backend may then fuse them all."""
        return None
