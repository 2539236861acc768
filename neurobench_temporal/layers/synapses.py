"""Linear synapses, with a weight gradient that a learning rule may take from a trace."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..base.memory import FLOAT_BYTES, require_memory
from ..contracts.backend import Backend
from .backend_choice import AUTO, product_backend

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class Synapses(nn.Linear):
    """An `nn.Linear` whose product the backend computes, which may skip silent inputs."""

    backend: str | type[Backend] = AUTO

    def forward(self, input: Tensor) -> Tensor:
        if torch.compiler.is_compiling():
            return super().forward(input)
        return product_backend(self.backend, input).linear(input, self.weight, self.bias)


def require_synapses(sources: int, targets: int) -> None:
    require_memory(
        4 * FLOAT_BYTES * sources * targets,  # Weights, gradients and an optimiser's two moments.
        f"Training {sources:,} × {targets:,} synapses",
        "Make the layer narrower.",
    )


def make_synapses(sources: int, targets: int, *, bias: bool = True) -> nn.Linear:
    require_synapses(sources, targets)
    return Synapses(sources, targets, bias=bias)


def transmit(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    trace: Tensor | None,
    linear: Linear = functional.linear,
) -> Tensor:
    """x · weightᵀ + bias. With a `trace`, the weight's gradient sees that in place of x."""
    if trace is None:
        return linear(x, weight, bias)
    current = _TracedProduct.apply(x, weight, trace)
    return current if bias is None else current + bias


def advance_trace(trace: Tensor, x: Tensor, decay: float | Tensor) -> Tensor:
    return (decay * trace + x).detach()


class _TracedProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, trace: Tensor) -> Tensor:
        ctx.save_for_backward(weight, trace)
        return functional.linear(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, Tensor, None]:
        weight, trace = ctx.saved_tensors
        x_gradient = gradient @ weight if ctx.needs_input_grad[0] else None
        return x_gradient, gradient.flatten(0, -2).T @ trace.flatten(0, -2), None
