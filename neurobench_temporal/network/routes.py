"""Carries out a `StepPlan`. Nothing here decides which route is taken."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..base.devices import forked_random
from ..base.draws import one_sequence
from ..base.precision import dense_products
from ..base.snapshot import undoing
from ..contracts.state import detached
from ..data.batches import Batch, padding_mask
from ..data.schema import UNLABELLED
from . import stacks
from .model import Model, NetworkState
from .plan import LAST_STEP, STACK, StepPlan
from .readout import pool, real_steps
from .step_loss import loss_and_gradient

Carried = NetworkState | None
_LONGER_CHUNKS_ON_A_GPU = 5


def inference_chunk(model: Model) -> int:
    """The chunk length without gradients. On a GPU, launch overhead dominates short chunks."""
    return model.chunk_steps * (1 if model.decoder.weight.is_cpu else _LONGER_CHUNKS_ON_A_GPU)


def predict(
    model: Model, plan: StepPlan, batch: Batch, state: Carried
) -> tuple[Tensor, Tensor, Carried]:
    """Logits [n, classes], their n targets without padding, and any state that is needed later."""
    if plan.body == STACK:
        logits, targets, state, _ = stacks.predict(model, plan, batch, None)
        return logits, targets, state
    if model.task.per_step:
        logits, state = model(batch.inputs, state, batch.lengths)
        return *real_steps(logits, batch), state
    if plan.body == "layers" and plan.time == "whole":
        logits, state = model(batch.inputs, None, batch.lengths)
        return logits, batch.targets, state if model.readout == "step-loss" else None
    batch = model.encoded(batch)
    weights = model.time_weights(batch.inputs, batch.lengths)
    if plan.body == LAST_STEP:
        x = model.embed(batch.inputs)
        with dense_products(model.precision, x.device):
            pooled = model.body.last_output(x).to(model.decoder.weight.dtype)
    else:
        pooled = _pool_in_chunks(model, batch, weights, inference_chunk(model))
    return model.decode(pooled, weights), batch.targets, None


def backward(
    model: Model, plan: StepPlan, batch: Batch, state: Carried, update: Callable[[], None]
) -> tuple[Tensor, Carried]:
    """Add the gradient of the batch's loss to `.grad`, and return that loss and the state."""
    if plan.time != "whole" and model.task.per_step:
        return _per_step_in_chunks(model, plan, batch, state, update)
    if plan.time != "whole":
        return _pooled_in_chunks(model, batch), None
    if plan.loss == "chunks":
        return _loss_in_chunks(model, batch, state)
    if plan.loss == "fused":
        return stacks.backward(model, plan, batch), None
    if plan.body == STACK:
        weights = model.rate_weights(batch)
        logits, targets, state, penalties = stacks.predict(model, plan, batch, weights)
    else:
        with model.penalties(model.rate_weights(batch)) as penalties:
            logits, targets, state = predict(model, plan, batch, state)
    loss = sum(penalties, model.loss(logits, targets, state, batch.lengths))
    loss.backward()
    return loss.detach(), state if model.task.per_step else None


def _loss_in_chunks(model: Model, batch: Batch, state: Carried) -> tuple[Tensor, NetworkState]:
    with model.penalties(model.rate_weights(batch)) as penalties:
        features, final = model.features(batch.inputs, state and state.body, batch.lengths)
    targets = batch.targets
    if (mask := padding_mask(batch.lengths, len(targets))) is not None:
        targets = targets.where(mask, UNLABELLED)
    classes, smoothing = model.decoder.out_features, model.task.label_smoothing
    loss, gradient = loss_and_gradient(model.decode_steps, features, targets, classes, smoothing)
    if features.requires_grad:  # The body may be frozen.
        sum(penalties, (features * gradient).sum()).backward()
    return sum(penalties, loss).detach(), NetworkState(final)


def _per_step_in_chunks(
    model: Model, plan: StepPlan, batch: Batch, state: Carried, update: Callable[[], None]
) -> tuple[Tensor, Carried]:
    """Each chunk's loss counts by its share of the targets, also if an update follows it."""
    mask = padding_mask(batch.lengths, len(batch.inputs))
    weights = model.task.target_objective.loss_weights(batch.targets.flatten(0, 1))
    weights = weights.view(batch.targets.shape[:2])
    counts = (weights if mask is None else weights * mask).sum(1)
    shares = (counts / counts.sum()).nan_to_num()  # The whole batch may be unlabelled.
    rate_weights, losses = model.rate_weights(batch), []
    with one_sequence():
        for steps, chunk in batch.pieces(1 if plan.time == "steps" else model.chunk_steps):
            if mask is not None and not mask[steps].any():
                break
            chunk, share = chunk._replace(targets=batch.targets[steps]), shares[steps].sum()
            within = slice(model.body_steps(steps.start), model.body_steps(steps.stop))
            with model.penalties(rate_weights, within) as penalties:
                logits, targets, state = predict(model, plan, chunk, state)
            # A task's own loss may be NaN for a chunk without labels.
            loss = sum(penalties, model.task.loss(logits, targets).where(share > 0, 0) * share)
            loss.backward()
            losses.append(loss.detach())
            state = detached(state)
            if plan.time == "steps":
                update()
    return torch.stack(losses).sum(), state


def _pool_in_chunks(model: Model, batch: Batch, weights: Tensor, size: int) -> Tensor:
    pooled: Any = 0
    state = None
    with one_sequence():
        for steps, chunk in batch.pieces(size):
            features, state = model.features(chunk.inputs, state, chunk.lengths)
            pooled = pooled + pool(features, weights[steps])
    return pooled


def _pooled_in_chunks(model: Model, batch: Batch) -> Tensor:
    """The loss is known only at the end, so a first pass finds it and a second learns from it."""
    rate_weights, batch = model.rate_weights(batch), model.encoded(batch)
    weights, size = model.time_weights(batch.inputs, batch.lengths), model.chunk_steps
    # Both passes must draw the same random numbers.
    with forked_random(weights.device), undoing(model.body), torch.no_grad():
        pooled = _pool_in_chunks(model, batch, weights, size)
    loss = model.task.loss(model.decode(pooled.requires_grad_(), weights), batch.targets)
    loss.backward()
    total, state = loss.detach(), None
    only_the_end_counts = model.readout == "last" and not (
        model.readout_decay or model.rate_penalty or batch.lengths is not None
    )
    with one_sequence():
        for steps, chunk in batch.pieces(size):
            counts = not only_the_end_counts or steps.stop >= len(weights)
            with torch.set_grad_enabled(counts), model.penalties(rate_weights, steps) as penalties:
                features, state = model.features(chunk.inputs, state, chunk.lengths)
            if features.requires_grad:
                assert pooled.grad is not None
                sum(penalties, (pool(features, weights[steps]) * pooled.grad).sum()).backward()
            total, state = sum(map(Tensor.detach, penalties), total), detached(state)
    return total
