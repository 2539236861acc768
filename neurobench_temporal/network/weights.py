"""The synaptic weights that `weight_bits` and `sparsity` act on, and the bytes that they take."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..base.errors import Incompatible
from ..base.memory import FLOAT_BITS, FLOAT_BYTES
from ..base.torch_private import normed_direction
from ..contracts.architecture import CountedModule
from ..contracts.neuron import Neuron
from ..contracts.normalization import Normalization
from ..contracts.synapse_model import SynapseModel
from ..layers.layer import SpikingLayer
from .model import Model

_DENSE = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d),
    *(nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
)
_WITHOUT_SYNAPSES = (Neuron, Normalization, SynapseModel, CountedModule, nn.Embedding, nn.LayerNorm)
"""Modules whose own matrices are known to be no synaptic weights."""


class Weights(NamedTuple):
    """One tensor of synaptic weights."""

    values: nn.Parameter
    exists: Tensor
    """False where a neuron's mask rules the synapse out."""
    is_normed: bool
    """Whether each row is divided by its length, so that none may be all zeros."""


def synaptic_weights(network: Model) -> list[Weights]:
    """Return every tensor of synaptic weights once.

    Raises `Incompatible` for weights that would not stay quantised or pruned in the computation.
    """
    masks = {w: mask for name, a in network.spiking_layers().items() for w, mask in _masks(name, a)}
    found: dict[Tensor, Weights] = {}
    for path, module in network.named_modules():
        for values, is_normed in _own_weights(path, module):
            exists = masks.get(values, torch.ones_like(values, dtype=torch.bool))
            found[values] = Weights(values, exists, is_normed)
    modules = list(network.body.modules())
    known = {p for m in modules if isinstance(m, _WITHOUT_SYNAPSES) for p in m.parameters()}
    for name, parameter in network.body.named_parameters("body"):
        if parameter.squeeze().dim() > 1 and parameter not in found and parameter not in known:
            raise _refusal(
                f"{network.body.name} does not say whether {name} holds synaptic weights. Keep "
                "weights in ntb.Synapses or a convolution, a table in nn.Embedding, and anything "
                "else in an ntb.CountedModule"
            )
    return list(found.values())


def _own_weights(path: str, module: nn.Module) -> Iterator[tuple[nn.Parameter, bool]]:
    if isinstance(module, CountedModule):
        if not (declared := module.weights()) and module.synapses() is not None:
            raise _refusal(f"{path} has synapses, and does not define `weights`")
        yield from ((values, False) for values in declared)
    elif isinstance(module, nn.RNNBase | nn.RNNCellBase | nn.MultiheadAttention):
        own = module.named_parameters(recurse=False)
        yield from ((values, False) for name, values in own if "weight" in name)
    elif isinstance(module, _DENSE):
        values: Tensor | None
        if parametrize.is_parametrized(module, "weight"):
            values, is_normed = normed_direction(module), True
        elif module.weight.numel():
            values, is_normed = module.weight, False
        else:
            return
        if not isinstance(values, nn.Parameter):
            raise _refusal(f"{path}.weight is no parameter, nor one under PyTorch's weight_norm")
        yield values, is_normed


@torch.no_grad()
def _masks(path: str, layer: SpikingLayer) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield each of a layer's weights with the neuron's mask on it."""
    for part in ("input", "recurrent"):
        if isinstance(synapses := getattr(layer, part), nn.Linear):
            weight, as_used = synapses.weight, getattr(layer.neuron, f"{part}_weight")
            mask = as_used(torch.ones_like(weight)) != 0
            probe = torch.linspace(-2, 2, weight.numel()).to(weight).view_as(weight)
            if not torch.equal(as_used(probe), probe * mask):
                raise _refusal(
                    f"{layer.neuron.name}.{part}_weight does more than mask the weights of {path}"
                )
            yield weight, mask


def _refusal(reason: str) -> Incompatible:
    return Incompatible(f"weight_bits and sparsity do not apply: {reason}.")


def weight_bits(network: Model) -> int:
    """The bits of a synaptic weight: the run's, unless the weights have left its levels since."""
    bits = network.weight_bits
    if bits < FLOAT_BITS and all(
        len(weights.values.detach().unique()) < 2**bits for weights in synaptic_weights(network)
    ):
        return bits
    return FLOAT_BITS


def footprint(network: Model) -> int:
    """The bytes of all parameters and buffers, with quantised or pruned weights packed.

    Quantised weights add a float for each tensor's scale. A pruned tensor is a bit for each place
    and its non-zero values, if that is smaller than all its values.
    """
    sizes = {tensor: tensor.nbytes for tensor in (*network.parameters(), *network.buffers())}
    bits = weight_bits(network)
    for values, _, _ in synaptic_weights(network) if bits < FLOAT_BITS or network.sparsity else ():
        packed = bits * values.numel()
        if network.sparsity:
            packed = min(packed, values.numel() + bits * int(values.count_nonzero()))
        sizes[values] = math.ceil(packed / 8) + (FLOAT_BYTES if bits < FLOAT_BITS else 0)
    return sum(sizes.values())
