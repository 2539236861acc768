import torch
from torch import Tensor, nn

import neurobench_temporal as ntb


class LTC(ntb.ResettingNeuron):
    """Liquid time constants: both decays are gates computed from the input and the state."""

    name = "ltc"
    citation = "Yin, Corradi and Bohté, Nature Machine Intelligence 2023"

    threshold: float = ntb.option(0.5, "Base threshold θ", gt=0, search=ntb.Between(0.1, 1.0))
    adapt_gain: float = ntb.option(0.2, "Weight of the adaptation in the threshold")

    def build(self) -> None:
        self.mem_gate = ntb.make_synapses(2 * self.size, self.size)
        self.adapt_gate = ntb.make_synapses(2 * self.size, self.size)
        for gate in (self.mem_gate, self.adapt_gate):
            nn.init.xavier_normal_(gate.weight)
            nn.init.zeros_(gate.bias)

    def initial_state(self, batch: int) -> dict[str, float]:
        return {"v": 0.0, "adapt": self.threshold}

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        alpha = torch.sigmoid(self.mem_gate(torch.cat([current, state.v], -1)))
        rho = torch.sigmoid(self.adapt_gate(torch.cat([current, state.adapt], -1)))
        adapt = rho * state.adapt + (1 - rho) * state.s
        u = state.v + alpha * (current - state.v)
        s = self.spike(u - (self.threshold + self.adapt_gain * adapt))
        return s, ntb.State(v=(1 - self.resetting(s)) * u, adapt=adapt)

    def operations(self, rate: float) -> ntb.Operations:
        return ntb.Operations(macs=4 * self.size + 3, acs=1 + rate)


@ntb.hookimpl
def register_neurons(register: ntb.Register) -> None:
    register(LTC)
