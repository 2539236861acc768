"""Spiking layers that run along an inner axis, afresh at each position of the sequence."""

from collections.abc import Mapping
from typing import ClassVar

from torch import Tensor

import neurobench_temporal as ntb

from ..neurons.lif import LIF


class _Afresh(ntb.LearningRule):
    name = "one inner step"
    keeps_state = False


class InnerAxisModel(ntb.Architecture):
    """A model on [t_in, T, B, features], whose neurons carry nothing along T."""

    uses: ClassVar[tuple[str, ...]] = ("neuron", "surrogate")
    default_methods: ClassVar[Mapping[str, str]] = {"surrogate": "triangle"}
    takes_recurrent = False
    feeds_currents = True

    t_in: int = ntb.option(1, "Inner steps that the neurons take at each position", gt=0, le=64)

    def neurons(
        self, blueprint: ntb.Blueprint, size: int, in_features: int | None = None
    ) -> ntb.SpikingLayer:
        """A layer for `fire`."""
        layer = blueprint.spiking_layer(size, in_features, max_steps=self.t_in)
        # One inner step is a pass along T that forgets at every step, which spares the kernel a
        # state for each position. It is the same only for methods that ignore the step's index.
        timeless = (
            type(layer.neuron) is LIF and type(layer.surrogate).signals is ntb.Surrogate.signals
        )
        if self.t_in == 1 and timeless:
            layer.rule = _Afresh()
        return layer

    def decays(self, neurons: int) -> int:
        """The products of an inner step. If it is the only one, nothing decays."""
        return neurons if self.t_in > 1 else 0


def fire(layer: ntb.SpikingLayer, x: Tensor, mask: Tensor | None) -> Tensor:
    """The spikes for x [t_in or 1, T, B, features]. `mask` [T, B] is False on padding."""
    if not layer.rule.keeps_state:
        return layer(x.squeeze(0), None, None if mask is None else mask.sum(0))[0][None]
    t_in = layer.spec.max_steps or len(x)
    lengths = None if mask is None else t_in * mask.flatten()
    spikes, _ = layer(x.flatten(1, 2).expand(t_in, -1, -1), None, lengths)
    return spikes.unflatten(1, x.shape[1:3])


def inner_mean(x: Tensor) -> Tensor:
    return x.mean(0) if len(x) > 1 else x.squeeze(0)
