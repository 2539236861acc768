"""Synapses with learned delays (dilated convolution with learnable spacings)."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

import neurobench_temporal as ntb

from .filters import causal_filter

NARROWEST, WIDTH_FLOOR, EPSILON = 0.23, 0.27, 1e-7
REACH = 8
"""Beyond this many standard deviations a tap is below float32's precision, even over EPSILON."""


class Delays(ntb.CountedModule):
    """Each synapse has a weight W, and spreads it over a Gaussian of lags.

    The Gaussian lies at the lag `centre` − P, and its standard deviation is |S| + 0.27.
    """

    def __init__(self, sources: int, targets: int, taps: int, *, per_step: bool = False) -> None:
        super().__init__()
        ntb.require_memory(
            16 * sources * targets * taps,
            f"{sources:,} × {targets:,} synapses of {taps:,} taps",
            "Lower hidden or max_delay.",
        )
        self.taps, self.centre, self.per_step = taps, (taps - 1) // 2, per_step
        self.rounds = False
        bound = sources**-0.5
        self.W = nn.Parameter(torch.empty(targets, sources).uniform_(-bound, bound))
        self.P = nn.Parameter(0.5 * torch.randn(targets, sources))
        self.S = nn.Parameter(torch.full((targets, sources), NARROWEST))
        if per_step:  # No steps are added to wait for an output, so delays start short.
            self.P.data = self.centre - self.P.data.abs()
        self.clip_positions()

    def clip_positions(self) -> None:
        self.P.data.clamp_(-(self.taps // 2), self.taps // 2)

    def kernel(self) -> tuple[int, Tensor]:
        """The first lag that any synapse reaches, and the weights [lags, m, n] from there on."""
        lag, spread, weight = (
            part.T.contiguous()
            for part in (self.centre - self.P, self.S.abs() + WIDTH_FLOOR, self.W)
        )
        if self.rounds and not self.training:
            lag = lag.round().clamp(0, self.taps - 1)
            first, lags = self._lags(lag, lag)
            return first, weight * (lags == lag)
        first, lags = self._lags(lag - REACH * spread, lag + REACH * spread)
        return first, _Gaussians.apply(weight, lag, spread, lags)

    def _lags(self, lowest: Tensor, highest: Tensor) -> tuple[int, Tensor]:
        first, last = 0, self.taps - 1
        if lowest.is_cpu:  # Elsewhere, reading values would stall the device and defeat its graphs.
            ends = torch.stack([lowest.min(), highest.max()]).nan_to_num().clamp(first, last)
            first, last = ends.long().tolist()
        lags = torch.arange(first, last + 1, dtype=lowest.dtype, device=lowest.device)
        return first, lags[:, None, None]

    def forward(self, x: Tensor) -> Tensor:
        """Unless each step has a target, the output is `centre` steps longer than x."""
        steps = len(x) + (0 if self.per_step else self.centre)
        first, kernel = self.kernel()
        direct = self.per_step and not self.training
        y = causal_filter(x, kernel, max(1, steps - first), direct=direct)
        return functional.pad(y, (0, 0, 0, 0, first, 0))[:steps] if first else y

    def weights(self) -> list[nn.Parameter]:
        return [self.W]

    def synapses(self) -> Tensor:
        first, kernel = self.kernel()
        whole = functional.pad(kernel, (0, 0, 0, 0, first, self.taps - first - len(kernel)))
        return whole.mT.flatten(0, 1)


class _Gaussians(torch.autograd.Function):
    """weight · e / (Σ e + ε), with e = exp(−½ ((lags − lag) / spread)²).

    A kernel can have millions of taps, of which autograd would keep and revisit several copies.
    """

    @staticmethod
    def forward(ctx: Any, weight: Tensor, lag: Tensor, spread: Tensor, lags: Tensor) -> Tensor:
        # Far tails become zeros without passing through denormals, which are slow.
        bell = (lags - lag).square_().mul_(-0.5 / spread**2).clamp_(min=-(REACH**2)).exp_()
        functional.threshold(bell, math.exp(-0.5 * REACH**2), 0, inplace=True)
        shares = bell.div_(bell.sum(0) + EPSILON)
        ctx.save_for_backward(weight, lag, spread, lags, shares)
        return weight * shares

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        weight, lag, spread, lags, shares = ctx.saved_tensors
        weight_gradient = (shares * gradient).sum(0)
        distance = lags - lag
        pull = (gradient - weight_gradient).mul_(shares).mul_(distance)
        scale = weight / spread**2
        return (
            weight_gradient,
            scale * pull.sum(0),
            scale / spread * pull.mul_(distance).sum(0),
            None,
        )
