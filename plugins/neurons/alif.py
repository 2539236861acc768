import torch
from torch import Tensor, nn

import neurobench_temporal as ntb

SHORTEST_TAU = 0.1


class ALIF(ntb.ResettingNeuron):
    """LIF with an adaptive threshold and learned time constants.

    As in Ma et al., the input is not scaled by 1 − α, and the reset subtracts the new threshold.
    The decays exp(−1/τ) are below 1 only for positive τ, so `bounded` clamps τ.
    """

    name = "alif"
    citation = "Yin, Corradi and Bohté, Nature Machine Intelligence 2021"

    threshold: float = ntb.option(0.5, "Base threshold θ", gt=0, search=ntb.Between(0.1, 1.0))
    adapt_gain: float = ntb.option(1.8, "Weight β of the adaptation in the threshold")
    tau_mem_init: tuple[float, float] = ntb.option((20, 5), "Mean and deviation of `tau_mem`")
    tau_adapt_init: tuple[float, float] = ntb.option((700, 25), "Mean and deviation of `tau_adapt`")
    bounded: bool = ntb.option(
        True, f"Keep the time constants at {SHORTEST_TAU} steps or more", legacy=False
    )

    def build(self) -> None:
        self.tau_mem = self._time_constants(*self.tau_mem_init)
        self.tau_adapt = self._time_constants(*self.tau_adapt_init)

    def _time_constants(self, mean: float, deviation: float) -> nn.Parameter:
        if mean <= 0 or deviation < 0:
            raise ntb.UserError(
                f"alif: a time constant needs a positive mean and a deviation of at least 0, "
                f"not {mean:g}, {deviation:g}."
            )
        # A negative draw would start out clamped, with no gradient, or else be unstable.
        return nn.Parameter((mean + deviation * torch.randn(self.size)).abs())

    def _decay(self, tau: Tensor) -> Tensor:
        return torch.exp(-1 / (tau.clamp(min=SHORTEST_TAU) if self.bounded else tau))

    def initial_state(self, batch: int) -> dict[str, float]:
        return {"v": 0.0, "adapt": 0.01}

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        alpha, rho = self._decay(self.tau_mem), self._decay(self.tau_adapt)
        adapt = rho * state.adapt + (1 - rho) * state.s
        threshold = self.threshold + self.adapt_gain * adapt
        v = alpha * state.v + current - threshold * self.resetting(state.s)
        return self.spike(v - threshold), ntb.State(v=v, adapt=adapt)

    def operations(self, rate: float) -> ntb.Operations:
        return ntb.Operations(macs=3, acs=2 * rate)


@ntb.hookimpl
def register_neurons(register: ntb.Register) -> None:
    register(ALIF)
