"""The contract of an encoder."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from ..plugin.component import Component
from .neuron import Operations


@dataclass(frozen=True)
class InputSpec:
    """What an encoder knows of its input before it has seen any values."""

    channels: int
    frame: tuple[int, int, int] | None = None
    """Channels, height and width, if a step is a flattened picture."""
    sample_rate: float | None = None
    """Steps in a second, for sound."""


class Encoder(Component, nn.Module, ABC):
    """Base of encoders, which turn a task's values into the network's input, such as spikes.

    No output may depend on a later input or on another sample, and evaluation must draw no random
    numbers. Padding therefore needs no care: what it yields is replaced by zeros.
    """

    kind = "encoder"
    streams: ClassVar[bool] = False
    """True if its state lets a sequence run in chunks, with the same result as whole."""
    state_size = 0
    """The values that it reads and writes back for each output step, as memory traffic."""

    def __init__(self, spec: InputSpec, **options: Any) -> None:
        super().__init__(**options)
        self.spec, self.out_features, self.out_frame = spec, spec.channels, spec.frame
        self.build()
        if self.out_frame and math.prod(self.out_frame) != self.out_features:
            self.out_frame = None

    def build(self) -> None:
        """Create buffers for `self.spec`. Set `out_features` if it is not `spec.channels`."""

    def fit(self, sequences: Sequence[Tensor]) -> None:
        """Fill buffers from training samples [T, channels], once before training, on the CPU."""

    @abstractmethod
    def forward(self, x: Tensor, state: Any) -> tuple[Tensor, Any]:
        """Map [T, B, channels] to [T', B, out_features]. `state` is None at the start."""

    def out_steps(self, steps: Any) -> Any:
        """T' for the first `steps` inputs, an int or a tensor: 0 for none, else 1 or more."""
        return steps

    def operations(self, rate: float) -> Operations | None:
        """Work for each output step, of which the share `rate` is not 0. None if not known."""
        return None
