"""Dropout for sequences [T, B, N]."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..base.draws import once_per_sequence


class Dropout(nn.Dropout):
    """An `nn.Dropout` whose mask NumPy draws on the CPU, which is faster, from PyTorch's seed."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and input.is_cpu):
            return super().forward(input)
        generator = np.random.default_rng(int(torch.randint(2**62, ())))
        draws = torch.from_numpy(generator.random(input.shape, np.float32))
        return input * draws.ge_(self.p).div_(1 - self.p)


class LockedDropout(nn.Module):
    """Dropout on x [T, B, N] with one mask [B, N] for all steps. `share` is the part dropped."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = share

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.share):
            return x
        return x * once_per_sequence(
            self, lambda: functional.dropout(x.new_ones(x.shape[1:]), self.share)
        )
