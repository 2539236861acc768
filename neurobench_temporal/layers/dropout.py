"""Dropout for sequences [T, B, N]."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..base.draws import once_per_sequence


class Dropout(nn.Dropout):
    """On the CPU, NumPy draws the mask, several times faster. PyTorch's seed still decides it."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and input.is_cpu):
            return super().forward(input)
        generator = np.random.default_rng(int(torch.randint(2**62, ())))
        draws = torch.from_numpy(generator.random(input.shape, np.float32))
        return input * draws.ge_(self.p).div_(1 - self.p)


class LockedDropout(nn.Module):
    """Dropout with one mask [B, N] for all steps."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = share

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.share):
            return x
        return x * once_per_sequence(
            self, lambda: functional.dropout(x.new_ones(x.shape[1:]), self.share)
        )
