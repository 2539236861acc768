from typing import Any

import torch
from torch import Tensor, nn

import neurobench_temporal as ntb

from .leaky_nodes import as_snntorch_leaky, as_spikingjelly_node
from .nir_forms import leaky_node


class PLIF(ntb.ResettingNeuron):
    """LIF with one learned decay for the layer.

    As in Ma et al., the input is not scaled by 1 − λ.
    """

    name = "plif"
    citation = "Fang et al., ICCV 2021"

    threshold: float = ntb.option(0.5, "Firing threshold θ", gt=0, search=ntb.Between(0.1, 1.0))
    decay_logit_init: float = ntb.option(0.0, "Initial logit of the decay λ")

    def build(self) -> None:
        self.decay_logit = nn.Parameter(torch.tensor(self.decay_logit_init))

    def initial_state(self, batch: int) -> dict[str, float]:
        return {"v": 0.0}

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        v = torch.sigmoid(self.decay_logit) * state.v * (1 - self.resetting(state.s)) + current
        return self.spike(v - self.threshold), ntb.State(v=v)

    def nir_node(self, dt: float) -> Any:
        return leaky_node(self.size, self.trace_decay().item(), self.threshold, dt)

    def trace_decay(self) -> Tensor:
        return torch.sigmoid(self.decay_logit)

    def operations(self, rate: float) -> ntb.Operations:
        return ntb.Operations(macs=1, acs=0)

    def implementations(self) -> dict[str, ntb.LibraryNode]:
        return {
            "snntorch": as_snntorch_leaky(self, "zero"),
            "spikingjelly": as_spikingjelly_node(
                self, "ParametricLIFNode", lambda: {"w": -self.decay_logit}
            ),
        }


@ntb.hookimpl
def register_neurons(register: ntb.Register) -> None:
    register(PLIF)
