"""The contract of synapses with delays."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from ..plugin.component import Component
from .architecture import ParameterGroup


class SynapseModel(Component, nn.Module, ABC):
    """Base of synapses with delays: each source passes a filter over time, and then the weights.

    Define `taps`. The layer keeps the weights, and the past values as `state.history`.
    """

    kind = "synapses"
    acts_on: ClassVar[Literal["input", "recurrent"]] = "recurrent"
    """Which of a layer's synapses it delays. A layer without those stays as it is."""
    bias: ClassVar[bool] = False
    """Whether the delayed synapses have a bias."""

    def __init__(self, sources: int, targets: int, **options: Any) -> None:
        super().__init__(**options)
        self.sources, self.targets = sources, targets
        self.build()

    def build(self) -> None:
        """Create parameters and buffers for `self.sources` sources and `self.targets` currents."""

    @abstractmethod
    def taps(self) -> Tensor:
        """The share [lags, sources] of each source's value that arrives k steps late, from k = 0.

        Recurrent synapses add the one step that they always take. They may also give
        [lags, targets, sources], which runs on the plain loop only. `lags` may change between
        calls.
        """

    def gain(self, batch: int) -> Tensor | None:
        """A factor [B, N] on the recurrent current for all steps, such as a dropout mask."""
        return None

    def init_weight(self, weight: Tensor) -> None:
        """Replace the initial weights [targets, sources], in place."""

    def parameter_groups(self, lr: float) -> Sequence[ParameterGroup]:
        """The parameters that do not learn at the run's rate `lr`."""
        return ()
