from collections.abc import Sequence

import torch
from torch import Tensor

import neurobench_temporal as ntb

from .statistics import Statistics


class DeltaEncoder(ntb.Encoder):
    """Spikes mark where a channel has risen or fallen, on one output for each direction.

    A reference starts at the channel's mean, and each spike moves it one stride towards the value.
    """

    name = "delta"
    streams = True

    min_change: float = ntb.option(
        0.5,
        "The stride, as a multiple of a channel's RMS change from one step to the next",
        search=ntb.Between(0.25, 4, log=True),
        gt=0,
    )

    mean: Tensor
    change: Tensor

    def build(self) -> None:
        channels, frame = self.spec.channels, self.spec.frame
        self.out_features, self.state_size = 2 * channels, channels
        self.out_frame = frame and (2 * frame[0], frame[1], frame[2])
        self.register_buffer("mean", torch.zeros(channels))
        self.register_buffer("change", torch.ones(channels))

    def fit(self, sequences: Sequence[Tensor]) -> None:
        values = Statistics.of(sequences)
        self.mean[:], self.change[:] = values.mean, values.deviation.where(values.deviation > 0, 1)
        if any(len(x) > 1 for x in sequences):
            changes = Statistics.of(x.diff(dim=0) for x in sequences if len(x) > 1)
            typical = changes.mean.hypot(changes.deviation)
            self.change[:] = typical.where(typical > 0, self.change)

    def forward(self, x: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        strides = (x - self.mean) / (self.min_change * self.change)
        reference = torch.zeros_like(strides[0]) if state is None else state
        moves = []
        for row in strides.detach():
            moves.append((row - reference).trunc_().clamp_(-1, 1))
            reference = reference + moves[-1]
        move = torch.stack(moves)
        return torch.cat([move > 0, move < 0], -1).to(x.dtype), reference

    def operations(self, rate: float) -> ntb.Operations:
        """A subtraction for each channel, and an addition for each spike."""
        return ntb.Operations(0, self.spec.channels + self.out_features * rate)


@ntb.hookimpl
def register_encoders(register: ntb.Register) -> None:
    register(DeltaEncoder)
