"""The operators that tracing replaces by simpler ones, which `operators.RULES` can lower."""

import functools
from typing import Any

import torch

from ..base.torch_private import decomposition_table, schema
from .operators import RULES


@functools.cache
def decompositions() -> dict[Any, Any]:
    """Return the decomposition table for `make_fx`."""
    aten = torch.ops.aten
    activations = ("softplus", "elu", "leaky_relu", "hardtanh", "hardsigmoid", "silu", "gelu")
    named = {*activations, *(f"{name}_backward" for name in activations), "heaviside"}
    table = {
        op: function
        for op, function in decomposition_table().items()
        if schema(op)
        and (name := op.overloadpacket.__name__) not in (*RULES, "clone")
        and (torch.Tag.pointwise in op.tags or name in named)
        and not schema(op).is_mutable
    }
    table[aten.addmm.default] = lambda bias, x, y, beta=1, alpha=1: x @ y * alpha + bias * beta
    table[aten.mean.dim] = lambda x, dims, keepdim=False: (
        (total := x.sum(dims, keepdim)) / (x.numel() // total.numel())
    )
    return table
