import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

import neurobench_temporal as ntb

Interval = tuple[float, float]


class AdLIF(ntb.ResettingNeuron):
    """LIF with an adaptation current, and a built-in batch norm on its input.

    As in Ma et al., a spike subtracts 1 whatever the threshold. Each learned constant is clamped to
    its range. With the decays α and β, the neuron is stable for β − 1 < p < (1 + α)(1 + β)/(1 − α),
    which includes 0 to 1. Its authors' range for p, −1 to 1, is unstable in its lower half.
    """

    name = "adlif"
    citation = "Bittar and Garner, Frontiers in Neuroscience 2022"
    recurrent_bias = False

    threshold: float = ntb.option(0.5, "Firing threshold θ", gt=0, search=ntb.Between(0.1, 1.0))
    tau_mem_range: Interval = ntb.option((5, 25), "Time constants of the potential")
    tau_adapt_range: Interval = ntb.option((30, 120), "Time constants of the adaptation")
    coupling_range: Interval = ntb.option(
        (0, 1), "Weights p of the potential in the adaptation; negative ones can be unstable"
    )
    jump_range: Interval = ntb.option((0, 2), "Jumps q of the adaptation after a spike")
    zero_init: bool = ntb.option(False, "Start p and q at 0")

    def build(self) -> None:
        if min(*self.tau_mem_range, *self.tau_adapt_range) <= 0:
            raise ntb.UserError("adlif: time constants must be positive.")
        self.norm = ntb.SequenceBatchNorm(self.size, momentum=0.05)
        self.intervals = {
            "mem_decay": sorted(math.exp(-1 / tau) for tau in self.tau_mem_range),
            "adapt_decay": sorted(math.exp(-1 / tau) for tau in self.tau_adapt_range),
            "coupling": sorted(self.coupling_range),
            "jump": sorted(self.jump_range),
        }
        for name, interval in self.intervals.items():
            start = torch.empty(self.size).uniform_(*interval)
            if self.zero_init and name in ("coupling", "jump"):
                start.zero_()
            self.register_parameter(name, nn.Parameter(start))

    def init_synapses(self, input: nn.Linear | None, recurrent: nn.Linear | None) -> None:
        if recurrent is not None:
            nn.init.orthogonal_(recurrent.weight)

    def recurrent_weight(self, weight: Tensor) -> Tensor:
        return weight * (1 - torch.eye(self.size, dtype=weight.dtype, device=weight.device))

    def initial_state(self, batch: int) -> dict[str, float]:
        return {"v": 0.0, "adapt": 0.0}

    def prepare(
        self, current: Tensor, state: ntb.State, mask: Tensor | None
    ) -> tuple[Tensor, ntb.State]:
        return self.norm(current, mask), state

    def scale_and_shift(
        self, moments: Callable[[], ntb.Moments], t: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.norm.scale_and_shift(moments)

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        alpha, beta, p, q = (getattr(self, n).clamp(*ends) for n, ends in self.intervals.items())
        adapt = beta * state.adapt + p * state.v + q * state.s
        v = alpha * (state.v - self.resetting(state.s)) + (1 - alpha) * (current - adapt)
        return self.spike(v - self.threshold), ntb.State(v=v, adapt=adapt)

    def operations(self, rate: float) -> ntb.Operations:
        return ntb.Operations(macs=4, acs=1 + 2 * rate)


@ntb.hookimpl
def register_neurons(register: ntb.Register) -> None:
    register(AdLIF)
