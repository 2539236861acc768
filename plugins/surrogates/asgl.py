from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

import neurobench_temporal as ntb

MILESTONE_PERCENT = (30, 70, 90, 95)


class ASGL(ntb.Surrogate):
    """Adaptive smoothing: in training, a shrinking share of neurons emits a ramp, not a spike.

    The ramp runs from 0 to 1, with a learned slope that starts at 1 / width. Its derivative is the
    gradient of every neuron.
    """

    name = "asgl"
    citation = "Wang et al., ICML 2023"

    asgl_init_p: float = ntb.option(
        0.1, "Initial share p of neurons that emit the ramp", ge=0, le=1
    )
    asgl_reduce_ratio: float = ntb.option(
        0.9, "Factor on p after 30, 70, 90 and 95 % of the epochs", ge=0, le=1
    )
    benchmark_variant: bool = ntb.option(
        False, "Fix the slope at 1, so that the ramp ends at the width, as in the code of Ma et al."
    )

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.p = self.asgl_init_p
        if not self.benchmark_variant:
            self.slope = nn.Parameter(torch.tensor(1 / self.surrogate_width))

    def start_epoch(self, epoch: int, epochs: int) -> None:
        milestones = {percent * epochs // 100 for percent in MILESTONE_PERCENT}
        self.p = self.asgl_init_p * self.asgl_reduce_ratio ** sum(m < epoch for m in milestones)

    def signals(self, t: Tensor, batch: int, size: int) -> dict[str, Tensor]:
        if not self.training:
            return {}
        draw = ntb.once_per_sequence(self, lambda: torch.rand(1, batch, size, device=t.device))
        return {"asgl_mask": draw >= self.p}

    def ramp(self, z: Tensor) -> Tensor:
        if self.benchmark_variant:
            return (z + self.surrogate_width / 2).clamp(0, self.surrogate_width)
        return (self.slope * z + 0.5).clamp(0, 1)

    def value(self, z: Tensor, signals: Mapping[str, Tensor]) -> Tensor:
        spikes = (z >= 0).to(z.dtype)
        return (
            torch.where(signals["asgl_mask"] > 0, spikes, self.ramp(z)) if self.training else spikes
        )

    def derivative(self, z: Tensor) -> Tensor:
        if self.benchmark_variant:
            return (z.abs() <= self.surrogate_width / 2).to(z.dtype)
        return self.slope * ((self.slope * z).abs() <= 0.5)

    def forward(self, z: Tensor, signals: Mapping[str, Tensor] | None = None) -> Tensor:
        spikes = super().forward(z, signals)
        if self.benchmark_variant:
            return spikes
        ramp = self.ramp(z.detach())
        return spikes + (ramp - ramp.detach())  # Adds 0, but gives the slope a gradient.


@ntb.hookimpl
def register_surrogates(register: ntb.Register) -> None:
    register(ASGL)
