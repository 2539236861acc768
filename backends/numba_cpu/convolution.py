"""Convolutions as products of a matrix of patches, which skip the zeros of the pictures.

Pictures are [N, C, H, W] with the channels last in memory, so that a patch is a few long runs.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from .linear import Matrix, product
from .products import PANEL

_SAMPLED_VALUES = 2048
_FIXED_COST = 0.3
"""That of copying patches and finding their zeros, as a share of a dense product of one panel."""


def pays(x: Tensor, weight: Tensor) -> bool:
    """Whether x has its channels last, and so many zeros that PyTorch would be slower."""
    if x.stride(1) != 1 or torch.is_autocast_enabled("cpu"):
        return False
    sample = x.detach().permute(0, 2, 3, 1).flatten()[:: x.numel() // _SAMPLED_VALUES | 1]
    return _FIXED_COST + int(sample.count_nonzero()) / len(sample) < min(1, len(weight) / PANEL)


def _patches(x: Tensor, weight: Tensor, stride: Any, padding: Any) -> tuple[Matrix, torch.Size]:
    """The patches of x as rows, and the shape [N, H', W'] of their places."""
    (channels, height, width), (above, beside) = weight.shape[1:], padding
    x = functional.pad(x.permute(0, 2, 3, 1), (0, 0, beside, beside, above, above)).contiguous()
    corners = x.unfold(1, height, stride[0]).unfold(2, width, stride[1])[..., 0, 0, 0]
    starts = sum(map(np.multiply, np.indices(corners.shape, sparse=True), corners.stride()))
    return Matrix(x, np.ravel(starts), width * channels, height, x.stride(1)), corners.shape


class Convolution(torch.autograd.Function):
    """`conv2d` without dilation or groups. The gradient of x is dense, and PyTorch computes it."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.spacing = stride, padding
        patches, places = _patches(x, weight, stride, padding)
        y = product(patches, weight.permute(0, 2, 3, 1).flatten(1).T, bias)
        # Detached, since autograd forbids changing a view from a custom function in place.
        return y.view(*places, -1).permute(0, 3, 1, 2).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted = ctx.saved_tensors, ctx.needs_input_grad
        rows, second_order = gradient.permute(0, 2, 3, 1).flatten(0, 2), torch.is_grad_enabled()
        x_gradient = weight_gradient = None
        if wanted[0] or second_order:
            which = wanted[0], second_order, False
            x_gradient, weight_gradient, _ = torch.ops.aten.convolution_backward(
                gradient, x, weight, None, *ctx.spacing, (1, 1), False, (0, 0), 1, which
            )
        if wanted[1] and not second_order:
            found = product(_patches(x, weight, *ctx.spacing)[0].T, rows, transposed=True)
            weight_gradient = found.view(len(weight), *weight.shape[2:], -1).permute(0, 3, 1, 2)
        return x_gradient, weight_gradient, rows.sum(0) if wanted[2] else None, None, None
