"""Learning rules whose memory does not grow with the length of the sequence."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..base.devices import forked_random
from ..base.draws import one_sequence
from ..contracts.rule import LearningRule
from ..contracts.state import detached
from ..data.batches import Batch, padding_mask
from ..plugin.component import option
from .network import PIECE_STEPS, Network
from .readout import pool


class OnlineRule(LearningRule):
    """No gradient passes from step to step, so a sequence is learned from piece by piece.

    The gradients are those of the whole sequence, which is held only where a batch norm or a leaky
    readout at every step needs it.
    """

    update_every_step: bool = option(False, "On a per-step task, update the weights at every step")

    def carry(self, value: Tensor, t: Tensor) -> Tensor:
        return value.detach()

    def train_step(
        self, network: Network, batch: Batch, state: Any, update: Callable[[], None]
    ) -> tuple[Tensor, Any]:
        if self.update_every_step:
            return _per_step_backward(network, batch, state, update)
        per_step = network.task.per_step
        # A backend that takes the whole stack goes window by window itself.
        if network.stacked(batch) or not network.streams or (per_step and network.readout_decay):
            loss, state = network.backward(batch, state)
        elif per_step:
            loss, state = _per_step_backward(network, batch, state, None)
        else:
            loss, state = _pooled_backward(network, batch), None
        update()
        return loss, state


def _per_step_backward(
    network: Network, batch: Batch, state: Any, update: Callable[[], None] | None
) -> tuple[Tensor, Any]:
    """Each piece's loss counts by its share of the targets, also if it is followed by an update."""
    mask = padding_mask(batch.lengths, len(batch.inputs))
    count = batch.targets.numel() if mask is None else int(mask.sum())
    rate_weights, losses = network.rate_weights(batch), []
    with one_sequence():
        for steps, piece in batch.pieces(1 if update else PIECE_STEPS):
            if mask is not None and not mask[steps].any():
                break
            piece = piece._replace(targets=batch.targets[steps])
            with network.penalties(rate_weights[steps]) as penalties:
                logits, targets, state = network.predict(piece, state)
            loss = sum(penalties, network.task.loss(logits, targets) * (len(targets) / count))
            loss.backward()
            losses.append(loss.detach())
            state = detached(state)
            if update:
                update()
    return torch.stack(losses).sum(), state


def _pooled_backward(network: Network, batch: Batch) -> Tensor:
    """The loss is known only at the end, so a first pass finds it and a second learns from it."""
    weights, rate_weights = (
        network.time_weights(batch.inputs, batch.lengths),
        network.rate_weights(batch),
    )
    with forked_random(weights.device), torch.no_grad():
        pooled = network.pool_in_pieces(batch, weights)
    loss = network.task.loss(network.decode(pooled.requires_grad_(), weights), batch.targets)
    loss.backward()
    total, state = loss.detach(), None
    only_the_end_counts = (
        network.readout == "last" and not network.readout_decay and batch.lengths is None
    )
    with one_sequence():
        for steps, piece in batch.pieces(PIECE_STEPS):
            counts = (
                bool(network.rate_penalty) or not only_the_end_counts or steps.stop >= len(weights)
            )
            with (
                torch.set_grad_enabled(counts),
                network.penalties(rate_weights[steps]) as penalties,
            ):
                features, state = network.features(piece.inputs, state, piece.lengths)
            if counts:
                assert pooled.grad is not None
                sum(penalties, (pool(features, weights[steps]) * pooled.grad).sum()).backward()
            total, state = sum(map(Tensor.detach, penalties), total), detached(state)
    return total
