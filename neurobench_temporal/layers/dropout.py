"""Dropout for sequences [T, B, N]."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from ..base.draws import once_per_sequence
from ..base.tape import in_each_replay
from ..contracts.backend import Dropped

_LEVELS = 1 << 16


class Dropout(nn.Dropout):
    """An `nn.Dropout` whose mask NumPy draws on the CPU, which is faster, from PyTorch's seed."""

    @property
    def is_idle(self) -> bool:
        """Whether it passes its input on unchanged."""
        return not (self.training and self.p)

    def forward(self, input: Tensor) -> Tensor:
        if self.is_idle or not input.is_cpu:
            return super().forward(input)
        keep, scale = self.draw(input)
        return input * keep.to(input.dtype).mul_(scale)

    def draw(self, like: Tensor) -> Dropped:
        """Draw the mask for an input of this shape on the CPU."""
        keep = torch.empty(like.shape, dtype=torch.bool, device="cpu")
        lowest = round(self.p * _LEVELS)

        def fill() -> None:
            flags = keep.numpy().reshape(-1)
            bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-flags.size // 4))
            np.greater_equal(bits.view(np.uint16)[: flags.size], lowest, out=flags)

        in_each_replay(fill)
        return Dropped(keep, 1 / (1 - self.p or 1))


class LockedDropout(nn.Module):
    """Dropout on x [T, B, N] with one mask [B, N] for all steps. `share` is the part dropped."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = share

    @property
    def is_idle(self) -> bool:
        """Whether it passes its input on unchanged."""
        return not (self.training and self.share)

    def forward(self, x: Tensor) -> Tensor:
        return x if self.is_idle else x * self._factors(x)

    def draw(self, like: Tensor) -> Dropped:
        """Draw the mask for an input of this shape."""
        return Dropped(self._factors(like)[None] != 0, 1 / (1 - self.share or 1))

    def _factors(self, x: Tensor) -> Tensor:
        return once_per_sequence(
            self, lambda: functional.dropout(x.new_ones(x.shape[1:]), self.share)
        )
