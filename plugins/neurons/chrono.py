import math

import torch
from torch import Tensor, nn

import neurobench_temporal as ntb

_LOG_MEMORY_PER_HORIZON = 2.0


class Chrono(ntb.Neuron):
    """A slow potential that an input-dependent gate writes to. Ours: it is not in Ma et al.

    v ← λ v + σ(gate) · value, with no reset. Each neuron draws a horizon H, log-uniform from one
    step to several times the sequence. Its gate starts open by about 1 / H and its leak smaller
    still, so that what an input has written outlasts the inputs that the gate ignores.
    """

    name = "chrono"
    citation = "This project, with the horizons of Tallec and Ollivier, ICLR 2018"

    threshold: float = ntb.option(0.5, "Firing threshold θ", gt=0, search=ntb.Between(0.1, 1.0))
    longest_horizon: float | None = ntb.option(
        None, "In steps; by default four times the sequence", ge=1
    )
    weight_gain: float = ntb.option(
        6.0,
        "Initial input weights are this over √inputs, so that some gates start selective",
        gt=0,
        search=ntb.Between(0.5, 8.0, log=True),
    )

    @property
    def branch_count(self) -> int:
        return 2

    def build(self) -> None:
        longest = self.longest_horizon or 4 * self.spec.require_max_steps(self.name)
        log_horizon = torch.empty(self.size).uniform_(0, math.log(longest))
        self.leak_logit = nn.Parameter(-log_horizon - _LOG_MEMORY_PER_HORIZON)

    def init_synapses(self, input: nn.Linear | None, recurrent: nn.Linear | None) -> None:
        if input is not None:
            input.weight.normal_(0, self.weight_gain / math.sqrt(input.in_features))
            input.bias[0::2] = self.leak_logit + _LOG_MEMORY_PER_HORIZON

    def initial_state(self, batch: int) -> dict[str, float]:
        return {"v": 0.0}

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        gate, value = current.unbind(-1)
        v = (1 - torch.sigmoid(self.leak_logit)) * state.v + torch.sigmoid(gate) * value
        return self.spike(v - self.threshold), ntb.State(v=v)

    def operations(self, rate: float) -> ntb.Operations:
        return ntb.Operations(macs=2, acs=0)


@ntb.hookimpl
def register_neurons(register: ntb.Register) -> None:
    register(Chrono)
