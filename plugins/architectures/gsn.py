import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

import neurobench_temporal as ntb

from .mlp import MLP


class GatedCell(ntb.Neuron):
    """Two currents: one gates how much of the other replaces the potential. There is no reset."""

    name = "gated spiking neuron"
    threshold: float = ntb.option(0.5, "Firing threshold θ")

    @property
    def branch_count(self) -> int:
        return 2

    def init_synapses(self, input: nn.Linear | None, recurrent: nn.Linear | None) -> None:
        for synapses in filter(None, (input, recurrent)):
            for parameter in synapses.parameters():
                parameter.uniform_(-(self.size**-0.5), self.size**-0.5)

    def initial_state(self, batch: int) -> dict[str, float]:
        return {"c": 0.0}

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        keep = torch.sigmoid(current[..., 0])
        c = keep * state.c + (1 - keep) * current[..., 1]
        return 1 - self.spike(self.threshold - c), ntb.State(c=c)  # Fires at the threshold too.

    def operations(self, rate: float) -> ntb.Operations:
        return ntb.Operations(macs=2, acs=1)


class GSN(MLP):
    """Recurrent layers of gated spiking neurons."""

    name = "gsn"
    citation = "Hao et al. 2024, Spiking-FullSubNet"
    uses = ("surrogate",)
    default_methods: ClassVar[Mapping[str, str]] = {"surrogate": "triangle"}
    takes_recurrent = False
    streams = True
    chain = MLP.chain

    threshold: float = ntb.option(0.5, "Firing threshold θ", ge=0)

    def build(self, blueprint: ntb.Blueprint) -> None:
        gated = functools.partial(
            blueprint.spiking_layer, neuron=GatedCell, threshold=self.threshold
        )
        super().build(
            dataclasses.replace(blueprint, spiking_layer=gated, recurrent=True, recurrent_last=True)
        )

    def energy_formula(self, firing: ntb.Firing) -> Iterator[tuple[float, ntb.Rate]]:
        source = firing.input
        for layer, rate in firing.layers.items():
            m, n = layer.spec.in_features or 0, layer.spec.size
            yield from ((2 * m * n, source), (2 * n * n, rate), (5 * n, None))
            source = rate


@ntb.hookimpl
def register_architectures(register: ntb.Register) -> None:
    register(GSN)
