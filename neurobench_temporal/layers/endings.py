"""Ends each sample of a padded batch at its own length, from the record of all its steps."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..base.errors import unknown
from ..contracts.handles import SpikingLayer
from ..contracts.state import HISTORY, RECORDED, State
from ..data.batches import padding_mask
from .currents import trace_decay


def recorded_names(
    layer: SpikingLayer, state: Iterable[str], record: bool | tuple[str, ...]
) -> tuple[str, ...]:
    """The neuron's variables that `record` asks for, in the order of the state."""
    if not record:
        return ()
    own = tuple(name for name in state if name != "s" and name not in layer.beside_the_neuron)
    for name in () if record is True else record:
        if name not in own:
            raise unknown("variable to record", name, own)
    return tuple(name for name in own if record is True or name in record)


def without_padding(values: Tensor, mask: Tensor) -> Tensor:
    """Values [T, B, ...] with 0 where `mask` [T, B] is False, whatever was there."""
    return values.where(_spread(mask, values), 0)


def at_own_ends(
    layer: SpikingLayer,
    first: State,
    x: Tensor,
    spikes: Tensor,
    final: State,
    lengths: Tensor,
    kept: tuple[str, ...],
) -> tuple[Tensor, State]:
    """The spikes and the `kept` records without padding, and each sample's own final state.

    `final` has the record of every variable of the neuron, and `x` is 0 in the padding.
    """
    mask, samples = padding_mask(lengths, len(x)), torch.arange(x.shape[1], device=x.device)
    assert mask is not None

    def sent(synapses: str) -> Tensor:
        if synapses == "input":
            return x
        return without_padding(torch.cat([first.s[None], spikes[:-1]]), mask)

    own = State()
    for name, before in first.items():
        if name not in layer.beside_the_neuron:
            last = (spikes if name == "s" else final[RECORDED + name])[lengths - 1, samples]
            own[name] = last.where(_spread(lengths > 0, last), before)
        elif name == HISTORY:
            past = torch.cat([before.flip(1).transpose(0, 1), sent(layer.delayed)])
            oldest_last = torch.arange(before.shape[1], device=x.device).flip(0)
            own[name] = past[lengths[:, None] + oldest_last, samples[:, None]]
        else:
            arrived = torch.cat([before[None], sent(name.removesuffix("_trace"))])
            ages = (lengths - torch.arange(len(arrived), device=x.device)[:, None]).clamp(min=0)
            own[name] = (trace_decay(layer) ** ages[..., None].to(x) * arrived).sum(0).detach()
    own.update({RECORDED + name: without_padding(final[RECORDED + name], mask) for name in kept})
    return without_padding(spikes, mask), own


def _spread(mask: Tensor, like: Tensor) -> Tensor:
    return mask.reshape(*mask.shape, *[1] * (like.dim() - mask.dim()))
