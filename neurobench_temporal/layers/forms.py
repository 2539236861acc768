"""The layouts in which a user's tensors enter and leave a layer, whose own is [T, B, N]."""

import math
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Form:
    """The arguments of `spiking_layer` that say how it is called."""

    shape: tuple[int, ...]
    batch_first: bool = False
    per_channel: bool = False
    """The layer has one neuron for each channel, and takes each position as a sample."""
    return_state: bool = True

    @property
    def neurons(self) -> int:
        """The size of the layer itself."""
        return self.shape[0] if self.per_channel else math.prod(self.shape)

    @property
    def positions(self) -> int:
        """The layer's samples for each of the user's."""
        return math.prod(self.shape[1:]) if self.per_channel else 1

    def flat(self, values: Tensor, batch_axis: int) -> Tensor:
        """[..., B, *shape, ...] as [..., B · positions, neurons, ...]."""
        first, last = batch_axis + 1, batch_axis + len(self.shape)
        if self.per_channel:
            return values.movedim(first, last).flatten(batch_axis, last - 1)
        return values.flatten(first, last)

    def shaped(self, values: Tensor, batch_axis: int) -> Tensor:
        """The inverse of `flat`."""
        if len(self.shape) == 1:
            return values
        if not self.per_channel:
            return values.unflatten(batch_axis + 1, self.shape)
        values = values.unflatten(batch_axis, (-1, *self.shape[1:]))
        return values.movedim(batch_axis + len(self.shape), batch_axis + 1)
