"""Modules without a notion of time, applied to every step of a sequence."""

from torch import Tensor, nn


class TimeDistributed(nn.Sequential):
    """An `nn.Sequential` that takes the steps and samples of x [T, B, ...] as one batch.

    It puts convolutions, pooling and batch norms between spiking layers, also with `batch_first`.

        ntb.TimeDistributed(nn.Conv2d(2, 16, 3), nn.BatchNorm2d(16))  # [T, B, 2, H, W]
    """

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(0, 1)).unflatten(0, input.shape[:2])
