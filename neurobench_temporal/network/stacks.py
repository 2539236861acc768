"""The routes on which one kernel takes each sample through all layers."""

from typing import Any

from torch import Tensor

from ..contracts.backend import CrossEntropyHead, Dropped, LayerCall, Pool, Stack, StepDecoder
from ..data.batches import Batch, padding_mask
from ..data.schema import UNLABELLED
from ..layers.layer import SpikingLayer
from .folding import with_scales
from .model import Model, NetworkState
from .plan import StepPlan
from .readout import real_steps


def predict(
    model: Model, plan: StepPlan, batch: Batch, rate_weights: Tensor | None
) -> tuple[Tensor, Tensor, NetworkState | None, list[Tensor]]:
    """Logits [n, classes], their targets, what else `Model.loss` needs, and the rate penalties."""
    batch = model.encoded(batch)
    backend, stack = _stack(model, plan, batch, rate_weights)
    *rates, logits = backend.pool_stack(stack)
    penalties = [rate.mean(-1).sum() for rate in rates]
    if stack.decoder is None:
        return model.decode(logits, stack.pools[-1].weights), batch.targets, None, penalties
    if model.leaky_filter is None:
        logits, _ = model.filter_steps(logits, None, batch.lengths)
    if model.task.per_step:
        return *real_steps(logits, batch), None, penalties
    pooled, each_step = model.pool_steps(logits, batch.lengths)
    state = None if each_step is None else NetworkState(None, each_step=each_step)
    return pooled, batch.targets, state, penalties


def backward(model: Model, plan: StepPlan, batch: Batch) -> Tensor:
    """Take the cross-entropy inside the kernel, add its gradient to `.grad`, and return it."""
    batch, smoothing = model.encoded(batch), model.task.label_smoothing
    backend, stack = _stack(model, plan, batch, None)
    targets, expected = batch.targets, stack.x.shape[not model.task.per_step : 2]
    if targets.shape != expected:  # A kernel would read past their end.
        raise ValueError(f"Expected targets {list(expected)}, found {list(targets.shape)}.")
    if stack.decoder is None:
        bias = model.pooled_bias(stack.pools[-1].weights)
        head = CrossEntropyHead(model.decoder.weight, bias, targets, smoothing)
        return backend.backward_pooled(stack, head)
    if (mask := padding_mask(batch.lengths, len(targets))) is not None:
        targets = targets.where(mask, UNLABELLED)
    return backend.backward_steps(stack, targets, smoothing)


def _stack(
    model: Model, plan: StepPlan, batch: Batch, rate_weights: Tensor | None
) -> tuple[Any, Stack]:
    """The backend, and the stack whose results are each layer's rate and then the readout's."""
    x, layers = model.embed(batch.inputs), list(plan.layers.values())
    layers[0].layer.check_input(x)
    calls: list[LayerCall] = []
    dropped: dict[int, Dropped] = {}
    part: Any
    for part in plan.chain:  # In order, since layers and dropout may both draw random numbers.
        if isinstance(part, SpikingLayer):
            layers[len(calls)].announce()
            calls.append(layers[len(calls)].layer.plan(len(x), x.shape[1], None, x))
            continue
        keep, scale = part.draw(x.new_empty(()).expand(*x.shape[:2], calls[-1].layer.spec.size))
        if earlier := dropped.get(len(calls) - 1):
            keep, scale = keep & earlier.keep, scale * earlier.scale
        dropped[len(calls) - 1] = Dropped(keep, scale)
    backend: Any = layers[0].backend
    calls = with_scales(calls, x, backend)
    pools = [] if rate_weights is None else [Pool(n, rate_weights) for n in range(len(calls))]
    if model.decodes_each_step:
        return backend, Stack(calls, x, batch.lengths, pools, dropped, _decoder(model))
    pools.append(Pool(len(calls) - 1, model.time_weights(x, batch.lengths)))
    return backend, Stack(calls, x, batch.lengths, pools, dropped)


def _decoder(model: Model) -> StepDecoder:
    weight, bias, leak = model.decoder.weight, model.decoder.bias, model.leaky_filter
    zeros: Tensor = weight.new_zeros(len(weight))
    decay = zeros if leak is None else zeros + leak.kept_share()
    return StepDecoder(weight, zeros if bias is None else bias, decay)
