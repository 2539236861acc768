"""The operators that tracing replaces by simpler ones, which `operators.RULES` can lower."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..base.torch_private import decomposition_table, schema
from .operators import RULES

_ACTIVATIONS = {
    *("softplus", "elu", "leaky_relu", "hardtanh", "hardsigmoid", "hardswish", "silu", "gelu"),
    *("mish", "hardshrink", "softshrink", "threshold", "log_sigmoid_forward", "_prelu_kernel"),
}
"""PyTorch does not tag all of these, or their backward operators, as pointwise."""


def _full(
    x: Tensor, size: Sequence[int], value: float, dtype: Any = None, **options: Any
) -> Tensor:
    return torch.full(size, value, dtype=dtype or x.dtype, device=options.get("device") or x.device)


def _variance(x: Tensor, dim: Any = None, *, correction: Any = None, keepdim: bool = False) -> Any:
    if not dim:
        return NotImplemented
    total = (x - x.mean(dim, True)).square().sum(dim, keepdim)
    return total / (x.numel() // total.numel() - (1 if correction is None else correction))


def _deviation(*args: Any, **options: Any) -> Any:
    variance = _variance(*args, **options)
    return variance if variance is NotImplemented else variance.sqrt()


def _layer_norm(x: Tensor, shape: Sequence[int], weight: Any, bias: Any, eps: float) -> Any:
    axes = list(range(-len(shape), 0))
    mean = x.mean(axes, True)
    scale = ((x - mean).square().mean(axes, True) + eps).rsqrt()
    y = (x - mean) * scale
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, mean, scale


def _softmax(x: Tensor, dim: int, _: bool) -> Tensor:
    powers = (x - x.amax(dim, True)).exp()
    return powers / powers.sum(dim, True)


def _assign(x: Tensor, indices: Sequence[Any], value: Tensor, accumulate: bool = False) -> Any:
    """`x[mask] = number`, for a mask of the shape of x."""
    mask, *others = indices
    if others or mask is None or (mask.dtype, mask.shape, value.dim()) != (torch.bool, x.shape, 0):
        return NotImplemented
    return torch.where(mask, x + value if accumulate else value, x)


@functools.cache
def decompositions() -> dict[Any, Any]:
    """Return the decomposition table for `make_fx`."""
    aten = torch.ops.aten
    norm_backward = aten.native_layer_norm_backward.default
    table = {
        op: function
        for op, function in decomposition_table().items()
        if schema(op)
        and (name := op.overloadpacket.__name__) not in (*RULES, "clone")
        and (torch.Tag.pointwise in op.tags or name.removesuffix("_backward") in _ACTIVATIONS)
        and not schema(op).is_mutable
    }
    return table | {
        aten.addmm.default: lambda bias, x, y, beta=1, alpha=1: x @ y * alpha + bias * beta,
        aten.mean.dim: lambda x, dims, keepdim=False: (
            (total := x.sum(dims, keepdim)) / (x.numel() // total.numel())
        ),
        aten.var.correction: _variance,
        aten.std.correction: _deviation,
        aten.native_layer_norm.default: _layer_norm,
        norm_backward: decomposition_table()[norm_backward],
        aten._softmax.default: _softmax,
        aten._softmax_backward_data.default: lambda gradient, y, dim, _: (
            y * (gradient - (gradient * y).sum(dim, True))
        ),
        aten.index_put.default: _assign,
        aten.log_sigmoid_backward.default: lambda gradient, x, _: gradient * torch.sigmoid(-x),
        aten.new_zeros.default: functools.partial(_full, value=0),
        aten.new_ones.default: functools.partial(_full, value=1),
        aten.new_full.default: _full,
    }
