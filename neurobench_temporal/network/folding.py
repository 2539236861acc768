"""Folds a batch norm into the kernels, as a scale and a shift of the synapses' current.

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
from ..contracts.shortcuts import lapse
from ..data.batches import Batch
from ..layers.layer import SpikingLayer
from ..layers.placement import SCALE, SHIFT, InputPlace
from ..layers.step_numbers import step_numbers
from ..layers.synapses import is_dense

# Each layer repeats those below it, and a covariance costs as much as that many rows per neuron.
_MOST_LAYERS, _FEWEST_ROWS_PER_NEURON = 4, 8


def stacked_place(layer: SpikingLayer) -> InputPlace:
    """Where a stack would run input synapses that are usually outside the time loop."""
    return "folded" if layer.norm is None or lapse(layer.norm, "each_step") else "normed"


def fold_refusal(
    layer: SpikingLayer, chain: Sequence[SpikingLayer], batch: Batch, *, drops: bool
) -> str | None:
    """Why what lies between this layer's synapses and its neurons cannot join a stack, or None."""
    if layer.fuses_input:
        return "its input synapses are faster outside the time loop on so few samples"
    if layer.delayed == "input":
        return "its input synapses have delays"
    if not is_dense(layer.input):
        return "it has no input synapses, or they have a forward of their own"
    if layer.norm is not None and has_stage(type(layer.neuron)):
        return "it has both a normalization and a stage of the neuron"
    if stacked_place(layer) == "normed":
        return None
    if "input" in layer.rule.traced_synapses:
        return "a trace would have to stand in for the spikes in the batch statistics too"
    if drops:
        return "batch statistics would have to include dropout"
    if batch.lengths is not None:
        return "batch statistics would have to leave out padding"
    rows, widest = batch.inputs.shape[:2].numel(), max(other.width for other in chain)
    if len(chain) > _MOST_LAYERS or rows < _FEWEST_ROWS_PER_NEURON * widest:
        return "folding a batch norm is slower for a network this deep or a batch this small"
    return lapse(layer.neuron if layer.norm is None else layer.norm, "scale_and_shift")


def with_scales(calls: Sequence[LayerCall], x: Tensor, backend: StackBackend) -> list[LayerCall]:
    """The calls of a stack, with the scale and shift of each folded layer among its signals."""
    done: list[LayerCall] = []
    for call in calls:
        layer = call.layer
        if layer.input_place == "folded":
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
    mean = weight @ mean if bias is None else torch.addmv(bias, weight, mean)
    return Moments(mean, variance, count)
