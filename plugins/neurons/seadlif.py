from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

import neurobench_temporal as ntb

from .clamping import within

Interval = tuple[float, float]

_HIGHEST = {"mem_position": 1.0, "adapt_position": 1.0, "coupling": 1.0, "jump": 2.0}
"""Each parameter lies between 0 and this."""


class SEAdLIF(ntb.Neuron):
    """Adaptive LIF under symplectic Euler: the adaptation reads the potential of the same step.

    Each time constant is learned as a position from 0 to 1 within its range. The parameters are
    clipped after each update, so none gets stuck outside. `v` is stored after the reset, which
    passes no gradient.
    """

    name = "seadlif"
    citation = "Baronig et al., Nature Communications 2025"
    recurrent_bias = False
    default_methods: ClassVar[Mapping[str, str]] = {"surrogate": "exponential"}

    threshold: float = ntb.option(1.0, "Firing threshold θ", gt=0, search=ntb.Between(0.1, 1.0))
    tau_mem_range: Interval = ntb.option((5, 25), "Time constants of the potential")
    tau_adapt_range: Interval = ntb.option((60, 300), "Time constants of the adaptation")
    adapt_scale: float = ntb.option(120.0, "Factor Q on the coupling p and the jump q", ge=0)

    def build(self) -> None:
        if min(*self.tau_mem_range, *self.tau_adapt_range) <= 0:
            raise ntb.UserError("seadlif: time constants must be positive.")
        for name, highest in _HIGHEST.items():
            self.register_parameter(name, nn.Parameter(highest * torch.rand(self.size)))

    def init_synapses(self, input: nn.Linear | None, recurrent: nn.Linear | None) -> None:
        if input is not None:
            input.bias.zero_()
        if recurrent is not None:
            nn.init.orthogonal_(recurrent.weight)

    def after_update(self) -> None:
        for name, highest in _HIGHEST.items():
            getattr(self, name).clamp_(0, highest)

    def initial_state(self, batch: int) -> dict[str, float]:
        return {"v": 0.0, "adapt": 0.0}

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        # Clamped here too, for a training loop that does not call `after_update`.
        m, n, p, q = (within(getattr(self, name), 0, high) for name, high in _HIGHEST.items())
        alpha, beta = _decay(m, *self.tau_mem_range), _decay(n, *self.tau_adapt_range)
        u = alpha * state.v + (1 - alpha) * (current - state.adapt)
        s = self.spike(u - self.threshold)
        v = u * (1 - s.detach())
        gain = (1 - beta) * self.adapt_scale
        return s, ntb.State(v=v, adapt=beta * state.adapt + gain * p * v + gain * q * s)

    def operations(self, rate: float) -> ntb.Operations:
        return ntb.Operations(macs=4, acs=1 + rate)


def _decay(position: Tensor, low: float, high: float) -> Tensor:
    return torch.exp(-1 / (low + position * (high - low)))


@ntb.hookimpl
def register_neurons(register: ntb.Register) -> None:
    register(SEAdLIF)
