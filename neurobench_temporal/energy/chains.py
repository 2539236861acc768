"""Counts the spikes of a plain chain of layers a batch at a time, without watching operators."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..base.torch_private import has_hooks
from ..contracts.backend import Pool, Stack
from ..contracts.encoder import Encoder
from ..contracts.shortcuts import runs_as
from ..data.batches import Batch, padding_mask
from ..layers.activity import recording
from ..layers.layer import SpikingLayer
from ..layers.placement import unplaced
from ..network.folding import with_scales
from ..network.network import Network
from ..network.plan import StepPlan
from ..network.readout import time_weights
from .work import Operand


class Fired(NamedTuple):
    """The counts of a layer's output."""

    rows: Operand
    last: Tensor
    """[lags, N]: each neuron's spikes at a sample's last step, at the one before, and so on."""


def plain_chain(network: Network) -> Sequence[SpikingLayer] | None:
    """The body's layers, if their spikes alone tell all that the network does."""
    has_own_module = network.encoder is not None and not isinstance(network.encoder, Encoder)
    if has_own_module or network.task.continuous or any(map(has_hooks, network.modules())):
        return None
    chain = network.chain() or ()
    is_plain = all(runs_as(layer, SpikingLayer) and layer.delayed != "input" for layer in chain)
    return chain if chain and is_plain else None


def count_in_kernel(plan: StepPlan, batch: Batch, lags: Sequence[int]) -> list[Fired] | None:
    """Count an encoded batch by pooling in the stack. None unless all outputs are 0 or 1."""
    x, layers = batch.inputs, [own.layer for own in plan.layers.values()]
    layers[0].check_input(x)
    backend: Any = next(iter(plan.layers.values())).backend
    calls = with_scales([layer.plan(len(x), x.shape[1], None, x) for layer in layers], x, backend)
    every, ends = time_weights("sum", 0, x, batch.lengths), _ends(x, batch.lengths, max(lags))
    pools = [Pool(n, own) for n, count in enumerate(lags) for own in (every, *ends[:count])]
    with recording([unplaced(layer) for layer in layers]) as activities:
        pooled = iter(backend.pool_stack(Stack(calls, x, batch.lengths, pools)))
    found = []
    for activity, count in zip(activities, lags, strict=True):
        sums = torch.stack([next(pooled) for _ in range(1 + count)]).cpu().double().sum(1)
        tally, total = activity.output, sums[0]
        if tally.analogue or total.sum() != tally.nonzero:  # An output of −1 lowers the sum.
            return None
        found.append(Fired(Operand(total, tally.values // len(total), real=False), sums[1:]))
    return found


def count_by_layer(
    chain: Sequence[SpikingLayer], x: Tensor, lengths: Tensor, lags: Sequence[int]
) -> list[Fired]:
    """Count encoded inputs with padding, all lengths at once."""
    ends, found = _ends(x, lengths, max(lags)), []
    for layer, count in zip(chain, lags, strict=True):
        x, _ = layer(x, None, lengths)
        last = ends[:count].flatten(1) @ (x != 0).flatten(0, 1).float()
        found.append(Fired(real_rows(x, lengths), last.cpu().double()))
    return found


def _ends(x: Tensor, lengths: Tensor | None, lags: int) -> Tensor:
    """Return [lags, T, B], which is 1 where a step lies that many before its sample's last."""
    steps, batch = x.shape[:2]
    t, lag = (torch.arange(size, device=x.device) for size in (steps, lags))
    remaining = (steps if lengths is None else lengths) - 1 - t[:, None]
    return (remaining == lag[:, None, None]).float().expand(lags, steps, batch)


def real_rows(x: Tensor, lengths: Tensor | None) -> Operand:
    """Count x [T, B, features] without its padding."""
    mask = padding_mask(lengths, len(x))
    return Operand.rows(x if mask is None else x[mask])
