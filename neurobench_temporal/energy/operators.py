"""What each of PyTorch's operators costs.

An operator that PyTorch composes of others needs no entry: its parts are counted.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..contracts.neuron import Operations
from .work import Operand, Products, Work

MAC, AC = Operations(1, 0), Operations(0, 1)

_FREE = {
    "moving data": """
        alias cat clone col2im constant_pad_nd copy detach embedding fill flip gather im2col index
        index_copy index_put index_select masked_fill masked_select pixel_shuffle pixel_unshuffle
        reflection_pad1d reflection_pad2d repeat replication_pad1d replication_pad2d roll scatter
        select_scatter slice_scatter split_with_sizes_copy stack tril triu unsafe_split
        upsample_nearest1d upsample_nearest2d where zero _local_scalar_dense _pack_padded_sequence
        _to_copy _unsafe_index _unsafe_view
    """,
    "comparisons": """
        abs adaptive_max_pool2d all amax amin any argmax argmin bitwise_and bitwise_not bitwise_or
        clamp clamp_max clamp_min eq equal ge gt heaviside le logical_and logical_not logical_or lt
        max max_pool1d max_pool2d max_pool3d maximum min minimum ne neg sign
    """,
    "normalization": "batch_norm group_norm instance_norm layer_norm rms_norm",
    "activation functions": """
        elu gelu hardsigmoid hardswish hardtanh leaky_relu log_softmax mish relu sigmoid silu
        softmax softplus tanh threshold
    """,
}
FREE = frozenset(name for names in _FREE.values() for name in names.split())
"""Operators that the energy model leaves out on purpose."""


@dataclass(frozen=True)
class Call:
    """An operator that has just run."""

    arguments: Mapping[str, Any]
    output: Any
    work: Work
    place: Hashable
    """Distinguishes this call from the other matrix products of its module."""
    is_constant: Callable[[Tensor], bool]

    def products(self, part: str, *within: Hashable, weighted: bool = True) -> Products:
        return self.work.products(part, (self.place, *within), weighted=weighted)

    def read_bias(self) -> None:
        if self.arguments.get("bias") is not None:
            self.work.words += self.output.numel()


def _linear(call: Call) -> None:
    _multiply(call, call.arguments["input"], call.arguments["weight"].t())
    call.read_bias()


def _matrix_product(call: Call) -> None:
    *added, left, right = (a for a in call.arguments.values() if isinstance(a, Tensor))
    _multiply(call, left, right)
    if added:
        call.work.words += call.output.numel()


def _multiply(call: Call, left: Tensor, right: Tensor) -> None:
    left, right = torch.atleast_2d(left), right if right.dim() > 1 else right[:, None]
    if call.is_constant(left) and not call.is_constant(right):
        left, right = right.mT, left.mT
    weighted = call.is_constant(right)
    products = call.products("input" if weighted else "attention", weighted=weighted)
    sources = Operand.rows(left) if right.dim() == 2 else Operand.along(left, -2)
    products.add(sources, Operand.along(right, -1, real=weighted))


def _convolution(call: Call) -> None:
    x, weight, groups = (call.arguments[name] for name in ("input", "weight", "groups"))
    geometry = [
        call.arguments[name]
        for name in ("stride", "padding", "dilation", "transposed", "output_padding")
    ]

    def fan_out(counts: Tensor) -> Tensor:
        """Return how many weights multiply each value of a sample, padding excluded."""
        if call.arguments["transposed"]:
            counts = counts.sum(1, keepdim=True)
        else:
            counts = counts.unflatten(0, (groups, -1)).sum(1)
        ones = counts.new_ones(1, groups, *call.output.shape[2:])
        sample = counts.new_empty(1, *x.shape[1:])
        found = torch.ops.aten.convolution_backward(
            ones, sample, counts, None, *geometry, groups, [True, False, False]
        )
        return found[0][0].round().cpu()

    sources, products = Operand.along(x, 0), call.products("input")
    live = fan_out((weight != 0).float())
    dense = live if weight.all() else fan_out(torch.ones_like(weight, dtype=torch.float32))
    products.dense += len(x) * float(dense.sum(dtype=torch.float64))
    products.right += len(x) * float(live.sum(dtype=torch.float64))
    products.both += float((sources.nonzero * live).sum())
    products.left_real |= sources.real
    call.read_bias()


def _attention(call: Call) -> None:
    query, key, value = (call.arguments[name] for name in ("query", "key", "value"))
    queries, keys = query.shape[-2], key.shape[-2]
    pairs = float(query.shape[:-1].numel() * keys)
    if (mask := call.arguments["attn_mask"]) is not None:
        allowed = mask if mask.dtype == torch.bool else mask.isfinite()
        pairs = pairs * int(allowed.count_nonzero()) / allowed.numel()
    elif call.arguments["is_causal"]:
        seen = sum(min(step + 1, keys) for step in range(queries))
        pairs = query.shape[:-2].numel() * seen
    count = pairs * (query.shape[-1] + value.shape[-1])
    call.products("attention", weighted=False).add_real(count, count)


def _recurrent(gate_products: int, states: int) -> Callable[[Call], None]:
    def count(call: Call) -> None:
        arguments = call.arguments
        x = arguments["input"] if "input" in arguments else arguments["data"]
        sources, parameters = Operand.rows(x), arguments["params"]
        directions = 1 + arguments["bidirectional"]
        per_cell = len(parameters) // (arguments["num_layers"] * directions)
        for number, parameter in enumerate(parameters):
            cell, role = divmod(number, per_cell)
            if parameter.dim() == 1:
                call.work.words += sources.size * len(parameter)
            elif role == 0 and cell < directions:
                call.products("input").add(sources, Operand.weights(parameter))
            else:  # The inputs of these weights are internal to the operator.
                call.products("recurrent" if role else "input", "inside").add_real(
                    sources.size * parameter.numel(), sources.size * int(parameter.count_nonzero())
                )
        last = call.output[-1]  # [cells, B, units]
        updates = sources.size * len(last) * last.shape[-1]
        call.work.charge("neurons", MAC, gate_products * updates)
        call.work.words += 2 * states * updates

    return count


def _each_output(operations: Operations) -> Callable[[Call], None]:
    return lambda call: call.work.charge("elementwise", operations, call.output.numel())


def _each_input(call: Call) -> None:
    call.work.charge("elementwise", AC, call.arguments["self"].numel())


def _sum_of_two(call: Call) -> None:
    _each_output(AC if call.arguments["alpha"] == 1 else MAC)(call)


def _for(names: str, rule: Callable[[Call], None]) -> dict[str, Callable[[Call], None]]:
    return dict.fromkeys(names.split(), rule)


PRODUCTS = {
    "linear": _linear,
    **_for("matmul mm bmm mv dot addmm addmv baddbmm", _matrix_product),
    "convolution": _convolution,
    "scaled_dot_product_attention": _attention,
    "lstm": _recurrent(gate_products=3, states=2),
    "gru": _recurrent(gate_products=3, states=1),
    **_for("rnn_tanh rnn_relu", _recurrent(gate_products=0, states=1)),
}
RULES = {
    **PRODUCTS,
    **_for("add sub rsub", _sum_of_two),
    **_for("mul div square addcmul lerp glu", _each_output(MAC)),
    **_for("sum mean cumsum avg_pool1d avg_pool2d avg_pool3d", _each_input),
    **_for("adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d", _each_input),
}
