"""Takes a batch norm into the kernels, as a scale and a shift of the synapses' current.

The current is linear in the spikes of the layer below, so its mean and variance follow from their
mean and covariance. A pass over the layers below finds those without storing any spikes.
"""

import dataclasses
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ..contracts.backend import LayerCall, StackBackend
from ..contracts.combinations import has_stage
from ..contracts.moments import Moments, mean_and_covariance
from ..data.batches import Batch
from ..layers.layer import SCALE, SHIFT, SpikingLayer
from ..layers.step_numbers import step_numbers
from ..plugin.component import describes

# Each layer repeats those below it, and a covariance costs as much as that many rows per neuron.
_MOST_LAYERS, _FEWEST_ROWS_PER_NEURON = 4, 8


def folded(layers: Sequence[SpikingLayer], batch: Batch) -> list[SpikingLayer] | None:
    """The layers with their synapses in the time loop, if all can be and it pays."""
    if all(layer.fuses_input for layer in layers):
        return list(layers)
    rows, widest = batch.inputs.shape[:2].numel(), max(layer.width for layer in layers)
    pays = len(layers) <= _MOST_LAYERS and rows >= _FEWEST_ROWS_PER_NEURON * widest
    if not pays or batch.lengths is not None or not all(map(_can_fuse, layers)):
        return None
    return [layer if layer.fuses_input else layer.with_input("folded") for layer in layers]


def _can_fuse(layer: SpikingLayer) -> bool:
    if layer.fuses_input:
        return True
    # A trace would have to stand in for the spikes in the gradient of the moments too.
    if layer.input is None or "input" in layer.rule.traced_synapses:
        return False
    if layer.norm is None:
        return describes(type(layer.neuron), "scale_and_shift", "prepare")
    is_affine = describes(type(layer.norm), "scale_and_shift", "forward")
    return is_affine and not has_stage(type(layer.neuron))


def with_scales(calls: Sequence[LayerCall], x: Tensor, backend: StackBackend) -> list[LayerCall]:
    """The calls of a stack, with the scale and shift of each folded layer among its signals."""
    done: list[LayerCall] = []
    for call in calls:
        layer = call.layer
        if layer.is_folded:
            stage = layer.neuron if layer.norm is None else layer.norm
            moments = functools.partial(_moments, layer, tuple(done), x, backend)
            t = step_numbers(call.start, len(x), x.device)
            pair = stage.scale_and_shift(moments, t)
            rows = (value.reshape(-1, 1, *layer.current_shape) for value in pair)
            signals = {**call.signals, **dict(zip((SCALE, SHIFT), rows, strict=True))}
            call = dataclasses.replace(call, signals=signals)
        done.append(call)
    return done


def _moments(
    layer: SpikingLayer, below: Sequence[LayerCall], x: Tensor, backend: StackBackend
) -> Moments:
    assert layer.input is not None
    weight, bias = layer.neuron.input_weight(layer.input.weight), layer.input.bias
    count = x.shape[:2].numel()
    if not below and x.shape[2] > layer.width:
        current = backend.linear(x, weight, bias).flatten(0, 1)
        mean = current.mean(0)
        return Moments(mean, (current - mean).square().mean(0), count)
    mean, covariance = backend.stack_covariance(below, x) if below else mean_and_covariance(x)
    variance = ((weight @ covariance) * weight).sum(1).clamp(min=0)
    return Moments(torch.addmv(bias, weight, mean), variance, count)
