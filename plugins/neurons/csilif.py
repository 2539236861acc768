import math

import torch
from torch import Tensor, nn

import neurobench_temporal as ntb

from .normalized import NormalizedNeuron, capped_exp

SHORTEST_DT = 0.01


class CSiLIF(NormalizedNeuron):
    """Complex SiLIF: one mode of a state-space model, which fires on twice its real part.

    It has a built-in batch norm on its input. Its authors draw the first state at random, which is
    `state_init=uniform`.
    """

    name = "csilif"
    citation = "Fabre et al., arXiv 2506.06374"
    input_bias = False
    scale_and_shift = NormalizedNeuron.scale_and_shift

    threshold: float = ntb.option(1.0, "Firing threshold θ", gt=0, search=ntb.Between(0.1, 1.0))
    dt_max: float = ntb.option(
        0.5, f"Initial step lengths are log-uniform from {SHORTEST_DT} to this", ge=SHORTEST_DT
    )

    def build(self) -> None:
        super().build()
        log_dt = torch.empty(self.size).uniform_(math.log(SHORTEST_DT), math.log(self.dt_max))
        self.log_damping = nn.Parameter(torch.full((self.size,), math.log(0.5)))
        self.frequency = nn.Parameter(torch.full((self.size,), math.pi))
        self.log_dt = nn.Parameter(log_dt)
        self.input_gain = nn.Parameter(torch.rand(self.size))

    def initial_state(self, batch: int) -> dict[str, complex | Tensor]:
        return {
            "s": self.first_value(batch),
            "v": self.first_value(batch) + 1j * self.first_value(batch),
        }

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        dt = capped_exp(self.log_dt)
        alpha = torch.exp(torch.complex(-dt * capped_exp(self.log_damping), dt * self.frequency))
        v = alpha * (state.v - self.resetting(state.s) / 2) + self.input_gain * current
        return self.spike(2 * v.real - self.threshold), ntb.State(v=v)

    def operations(self, rate: float) -> ntb.Operations:
        return ntb.Operations(macs=5, acs=rate)


@ntb.hookimpl
def register_neurons(register: ntb.Register) -> None:
    register(CSiLIF)
