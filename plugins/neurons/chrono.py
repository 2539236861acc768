import math

import torch
from torch import Tensor, nn

import neurobench_temporal as ntb

_LOG_MEMORY_PER_HORIZON = 2.0
"""The logarithm of the leak's time constant, measured in horizons."""


class Chrono(ntb.Neuron):
    """A slowly leaking potential with an input gate, for long sequences. Not in Ma et al.

    v ← λ v + σ(gate) · value, with no reset. Each neuron draws a horizon H, log-uniform from one
    step to several times the sequence. Its gate starts at about 1 / H and its leak at about
    1 / 7H, so the potential keeps a value while the gate shuts out later inputs.
    """

    name = "chrono"
    citation = "This project, with the horizons of Tallec and Ollivier, ICLR 2018"

    threshold: float = ntb.option(0.5, "Firing threshold θ", gt=0, search=ntb.Between(0.1, 1.0))
    longest_horizon: float | None = ntb.option(
        None, "In steps; by default four times the sequence", ge=1
    )
    weight_gain: float = ntb.option(
        6.0,
        "Initial input weights have a deviation of this / √inputs, so some gates start selective",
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
