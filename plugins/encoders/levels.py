"""The base of encoders that spread each value over several steps."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import neurobench_temporal as ntb

from .statistics import Statistics


class LevelEncoder(ntb.Encoder):
    """Codes where each value lies in its channel's range, in `ticks` steps."""

    ticks: int = ntb.option(4, "Steps of the network for each step of the input", gt=0, le=1000)

    low: Tensor
    width: Tensor

    def build(self) -> None:
        self.register_buffer("low", torch.zeros(self.spec.channels))
        self.register_buffer("width", torch.ones(self.spec.channels))

    def fit(self, sequences: Sequence[Tensor]) -> None:
        self.low[:], self.width[:] = Statistics.of(sequences).usual_range()

    def out_steps(self, steps: Any) -> Any:
        return steps * self.ticks

    def levels(self, x: Tensor, top: int) -> Tensor:
        """Whole numbers from 0, at the low end of the range or below, to `top`."""
        return ((x - self.low) / self.width * top).clamp(0, top).round().long()
