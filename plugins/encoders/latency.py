import torch
from torch import Tensor

import neurobench_temporal as ntb

from .levels import LevelEncoder


class LatencyEncoder(LevelEncoder):
    """Each value becomes one spike: the larger, the earlier. The lowest values stay silent."""

    name = "latency"
    streams = True
    ticks = 8

    def forward(self, x: Tensor, state: None) -> tuple[Tensor, None]:
        countdown = torch.arange(self.ticks, 0, -1, device=x.device)
        spikes = self.levels(x, self.ticks)[:, None] == countdown[:, None, None]
        return spikes.flatten(0, 1).to(x.dtype), None

    def operations(self, rate: float) -> ntb.Operations:
        """Scaling once for each input step, and one countdown for all channels."""
        return ntb.Operations(self.spec.channels / self.ticks, 1)


@ntb.hookimpl
def register_encoders(register: ntb.Register) -> None:
    register(LatencyEncoder)
