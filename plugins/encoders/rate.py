import torch
from torch import Tensor

import neurobench_temporal as ntb

from .levels import LevelEncoder

_FULL = 1024
"""The charge of one spike. Whole numbers add up exactly, in chunks as in one piece."""


class RateEncoder(LevelEncoder):
    """A channel spikes at a rate that grows with its value, from never to every step.

    Each channel adds its value to a charge, and spikes when that is full. Nothing is random.
    """

    name = "rate"
    streams = True

    def build(self) -> None:
        super().build()
        self.state_size = self.spec.channels

    def forward(self, x: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        inflow = self.levels(x, _FULL).repeat_interleave(self.ticks, 0)
        charge = (inflow.cumsum(0) + (_FULL // 2 if state is None else state)) % _FULL
        return torch.lt(charge, inflow).to(x.dtype), charge[-1]

    def operations(self, rate: float) -> ntb.Operations:
        """Scaling once for each input step; charging at each step; a subtraction for a spike."""
        return ntb.Operations(self.spec.channels / self.ticks, self.spec.channels * (1 + rate))


@ntb.hookimpl
def register_encoders(register: ntb.Register) -> None:
    register(RateEncoder)
