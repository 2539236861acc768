import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from torch import Tensor

import neurobench_temporal as ntb

from .filters import strided
from .inner_axis import InnerAxisModel, fire, inner_mean
from .tcn import TCN, Block


class SpikingBlock(Block):
    def __init__(self, neurons: Callable[[int], ntb.SpikingLayer], *shape: Any) -> None:
        super().__init__(*shape)
        width = self.second.out_channels
        self.first_neurons, self.second_neurons = neurons(width), neurons(width)
        self.skip_neurons = None if self.skip is None else neurons(width)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, *, dilation: int | None = None, stride: int = 1
    ) -> Tensor:
        a = self.dropout(fire(self.first_neurons, self.first(x, dilation), mask))
        c = self.dropout(fire(self.second_neurons, self.second(a, dilation, stride), mask))
        x = strided(x, stride)
        if self.skip is None or self.skip_neurons is None:
            return c + x
        return c + fire(self.skip_neurons, self.skip(x), mask)


class SpikingTCN(InnerAxisModel, TCN):
    """The TCN with spiking neurons for its activations. They run along an inner axis."""

    name = "spiking-tcn"
    citation = "Ma et al., Spiking Neural Networks for Temporal Processing"
    default_options: ClassVar[Mapping[str, Any]] = {"lif.decay": 0.5, "lif.threshold": 0.5}

    def block(self, blueprint: ntb.Blueprint, *shape: Any) -> Block:
        return SpikingBlock(functools.partial(self.neurons, blueprint), *shape)

    def forward(self, x: Tensor, state: Any, lengths: Tensor | None) -> tuple[Tensor, None]:
        mask, x = ntb.padding_mask(lengths, len(x)), x[None]
        for block in self.blocks:
            x = block(x, mask)
        return inner_mean(x), None

    last_output = TCN.last_output

    def energy_formula(self, firing: ntb.Firing) -> Iterator[tuple[float, ntb.Rate]]:
        rate = firing.input
        for block in self.blocks:
            reading_input, inner = block.synapse_counts()
            yield self.t_in * reading_input, rate
            yield self.t_in * inner, firing.layers[block.first_neurons]
            # A block's output counts spikes, and each of them costs an accumulate.
            skipped = firing.layers.get(block.skip_neurons, rate)
            added = firing.layers[block.second_neurons]
            rate = None if skipped is None or added is None else skipped + added
        yield self.t_in * self.decays(sum(layer.spec.size for layer in firing.layers)), None


@ntb.hookimpl
def register_architectures(register: ntb.Register) -> None:
    register(SpikingTCN)
