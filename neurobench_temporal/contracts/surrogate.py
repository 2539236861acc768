"""The contract of a surrogate gradient."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import torch
from numpy.polynomial.legendre import leggauss
from torch import Tensor, nn

from ..base.torch_private import is_captured, transform_depth
from ..plugin.component import Between, Component, option

_ORDERS_PER_NODE = 2


class Surrogate(Component, nn.Module, ABC):
    """Base of surrogate gradients of the spike. `z` is the potential minus the threshold."""

    kind = "surrogate"
    surrogate_width: float = option(
        1.0, "Width a of the surrogate", gt=0, search=Between(0.2, 2.0, log=True)
    )

    @abstractmethod
    def derivative(self, z: Tensor) -> Tensor:
        """Return what stands in for d spike / dz, with the shape of z."""

    def value(self, z: Tensor, signals: Mapping[str, Tensor]) -> Tensor:
        """The forward value, given this step's row of each signal."""
        return (z > 0).to(z.dtype)

    def signals(self, t: Tensor, batch: int, size: int) -> Mapping[str, Tensor]:
        """Values known in advance for the steps `t` [T], each broadcastable to [T, B, N]."""
        return {}

    def forward(self, z: Tensor, signals: Mapping[str, Tensor] | None = None) -> Tensor:
        for_inference = torch.compiler.is_compiling() and not torch.is_grad_enabled()
        if for_inference or not is_captured():
            return _Spike.apply(z, self, signals or {})
        # A recorded graph would lose the Function's backward. The term that stands in for it is 0:
        # the integral of the slope from z to z. Each of Gauss's nodes gets two derivatives right.
        fixed = z.detach()
        change = (z - fixed).nan_to_num()
        if (depth := transform_depth()) < _ORDERS_PER_NODE:
            slope = self.derivative(fixed + change / 2)
        else:
            nodes, weights = (part.tolist() for part in leggauss(depth // _ORDERS_PER_NODE + 1))
            slopes = (self.derivative(fixed + change * ((1 + node) / 2)) for node in nodes)
            slope = sum(map(torch.mul, slopes, weights), torch.zeros_like(z)) / 2
        return self.value(fixed, signals or {}).detach() + change * slope


class _Spike(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, surrogate: Surrogate, signals: Mapping[str, Tensor]) -> Tensor:
        ctx.save_for_backward(z)
        ctx.surrogate = surrogate
        return surrogate.value(z, signals)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * ctx.surrogate.derivative(*ctx.saved_tensors), None, None
