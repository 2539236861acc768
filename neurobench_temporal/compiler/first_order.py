"""Makes second derivatives through a kernel an error, where they would silently be missing."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.errors import UserError


def first_order_only(backward: Callable[..., Sequence[Tensor | None]]) -> Callable[..., Any]:
    """Decorate the `backward` of an autograd Function that computes first derivatives only.

    It is called as `backward(ctx, ctx.saved_tensors, *gradients)`, and `forward` must have saved
    every input that requires a gradient. `create_graph=True` works, but differentiating the
    resulting gradients raises `UserError`.
    """

    @functools.wraps(backward)
    def wrapper(ctx: Any, *gradients: Tensor | None) -> Any:
        saved = ctx.saved_tensors  # Under activation checkpointing, these can be read only once.
        run = functools.partial(backward, ctx, saved, *gradients)
        return _Gradients.apply(run, *saved, *gradients) if torch.is_grad_enabled() else (*run(),)

    return wrapper


class _Gradients(torch.autograd.Function):
    """Links gradients to all that they depend on, so that autograd cannot skip the error."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], Sequence[Tensor | None]], *_: Tensor | None) -> Any:
        return tuple(None if gradient is None else gradient.detach() for gradient in run())

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> Any:
        raise UserError(
            "A gradient was differentiated again, but this backend's kernels give first "
            'derivatives only. Use backend="torch" for second derivatives.'
        )
