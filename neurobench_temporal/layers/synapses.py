"""Dense and convolutional synapses. A learning rule may take the former's gradient from a trace."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..base.errors import UserError
from ..base.memory import FLOAT_BYTES, require_memory
from ..base.tape import has_torch_function
from ..base.torch_private import is_captured, is_transformed
from ..contracts.backend import Backend
from ..contracts.shortcuts import runs_as
from .backend_choice import AUTO, product_backend

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class Synapses(nn.Linear):
    """An `nn.Linear` whose product a backend computes, which on the CPU skips inputs that are 0.

    Use it in an architecture wherever spikes pass dense weights.
    """

    backend: str | type[Backend] = AUTO

    def forward(self, input: Tensor) -> Tensor:
        if _is_followed(input, self.weight):
            return super().forward(input)
        return product_backend(self.backend, input).linear(input, self.weight, self.bias)


class ConvSynapses(nn.Conv2d):
    """An `nn.Conv2d` that a backend computes, which on the CPU skips inputs that are 0.

    That takes pictures with the channels last in memory, and neither dilation nor groups.
    """

    backend: str | type[Backend] = AUTO

    def forward(self, input: Tensor) -> Tensor:
        is_plain = (self.dilation, self.groups, self.padding_mode) == ((1, 1), 1, "zeros")
        if not is_plain or isinstance(self.padding, str) or _is_followed(input, self.weight):
            return super().forward(input)
        backend = product_backend(self.backend, input)
        return backend.convolve(input, self.weight, self.bias, self.stride, self.padding)


def _is_followed(*tensors: Tensor) -> bool:
    """Whether a tracer, a mode or a tensor's own class must see PyTorch's operator."""
    return is_transformed() or has_torch_function(tensors)


def is_dense(module: nn.Module | None) -> bool:
    """Whether calling the module is exactly x · weightᵀ + bias, so that a kernel may do it."""
    return module is not None and runs_as(module, Synapses, nn.Linear)


class RedirectedProduct(TorchFunctionMode):
    """Applies the neuron's mask and the rule's trace to the product in a user's synapse module."""

    def __init__(
        self, name: str, shape: tuple[int, int], weight_of: Callable[..., Tensor], trace: Any
    ) -> None:
        self.name, self.shape, self.weight_of, self.trace = name, shape, weight_of, trace
        self.products = 0

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        given = dict(zip(("input", "weight", "bias"), args, strict=False), **(kwargs or {}))
        if function is not functional.linear or given["weight"].shape != self.shape:
            return function(*args, **(kwargs or {}))
        self.products += 1
        weight = self.weight_of(given["weight"])
        return transmit(given["input"], weight, given.get("bias"), self.trace)

    def __exit__(self, failure: Any, *details: Any) -> None:
        super().__exit__(failure, *details)
        if not failure and self.products != 1:
            raise UserError(
                f"The neuron or the rule acts on the weights of the {self.name} synapses, so that "
                f"module must call torch.nn.functional.linear once with weights "
                f"{list(self.shape)}. It made {self.products} such calls."
            )


def require_synapses(sources: int, targets: int) -> None:
    """Raise a `UserError` if that many weights cannot be trained in this machine's memory."""
    require_memory(
        4 * FLOAT_BYTES * sources * targets,  # Weights, gradients and an optimiser's two moments.
        f"Training {sources:,} × {targets:,} synapses",
        "Make the layer narrower.",
    )


def make_synapses(sources: int, targets: int, *, bias: bool = True) -> nn.Linear:
    """Return `Synapses(sources, targets)`, or raise a `UserError` if they cannot fit in memory."""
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
    if is_captured():
        traced = functional.linear(trace, weight)
        current = functional.linear(x, weight.detach()) + (traced - traced.detach())
    else:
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
