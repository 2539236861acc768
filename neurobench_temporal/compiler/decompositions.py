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


@functools.cache
def decompositions() -> dict[Any, Any]:
    """Return the decomposition table for `make_fx`."""
    aten = torch.ops.aten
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
        aten.log_sigmoid_backward.default: lambda gradient, x, _: gradient * torch.sigmoid(-x),
        aten.new_zeros.default: functools.partial(_full, value=0),
        aten.new_ones.default: functools.partial(_full, value=1),
        aten.new_full.default: _full,
    }
