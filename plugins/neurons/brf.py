import math
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

import neurobench_temporal as ntb

from .clamping import within

Interval = tuple[float, float]

DT = 0.01
REFRACTORY_DECAY = 0.9
HIGHEST_FREQUENCY = 0.99 / DT


class BRF(ntb.Neuron):
    """Balanced resonate-and-fire: a complex oscillator whose spikes damp it and raise θ.

    A step is Euler's, of length δ = 0.01, with the damping that keeps an oscillation of frequency ω
    steady, plus the learned b. The input is scaled by δ too, so weights must grow large: its
    authors train at a rate of 0.1. Their form gives NaN for ω > 100, and runs away for a large b.
    """

    name = "brf"
    citation = "Higuchi et al., ICML 2024"
    input_bias = recurrent_bias = False
    default_methods: ClassVar[Mapping[str, str]] = {"surrogate": "double-gaussian"}

    threshold: float = ntb.option(1.0, "Base threshold θ", gt=0, search=ntb.Between(0.1, 1.0))
    frequency_range: Interval = ntb.option(
        (5, 10), "Initial frequencies ω, in radians per 1 / δ steps"
    )
    damping_range: Interval = ntb.option((2, 3), "Initial dampings b")
    bounded: bool = ntb.option(
        True, f"Keep ω at {HIGHEST_FREQUENCY:g} or less, and b where the oscillation cannot grow"
    )

    def build(self) -> None:
        if max(map(abs, self.frequency_range)) > 1 / DT:
            raise ntb.UserError(
                f"brf.frequency_range = {self.frequency_range}: the equations have no value for a "
                f"frequency above {1 / DT:g}. Lower the range."
            )
        self.frequency = nn.Parameter(
            torch.empty(self.size).uniform_(*sorted(self.frequency_range))
        )
        self.damping = nn.Parameter(torch.empty(self.size).uniform_(*sorted(self.damping_range)))

    def init_synapses(self, input: nn.Linear | None, recurrent: nn.Linear | None) -> None:
        # Xavier's rule, for the input and recurrent weights as one matrix.
        present = [synapses for synapses in (input, recurrent) if synapses is not None]
        limit = math.sqrt(6 / (sum(synapses.in_features for synapses in present) + self.size))
        for synapses in present:
            synapses.weight.uniform_(-limit, limit)

    def after_update(self) -> None:
        if self.bounded:
            self.frequency.clamp_(-HIGHEST_FREQUENCY, HIGHEST_FREQUENCY)

    def initial_state(self, batch: int) -> dict[str, complex]:
        return {"v": 0j, "refractory": 0.0}

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        omega, b = self.frequency.abs(), self.damping.abs()
        if self.bounded:
            omega = within(omega, 0, HIGHEST_FREQUENCY)
        cosine = torch.sqrt(1 - (DT * omega) ** 2)
        if self.bounded:  # Stable while δ (b + r) ≤ 2 cosine, and r stays below 10.
            b = torch.minimum(b, 2 * cosine / DT - 1 / (1 - REFRACTORY_DECAY))
        g = (cosine - 1) / DT - b - state.refractory
        x, y = state.v.real, state.v.imag
        x, y = x + DT * (g * x - omega * y + current), y + DT * (omega * x + g * y)
        s = self.spike(x - self.threshold - state.refractory)
        refractory = REFRACTORY_DECAY * state.refractory + s
        return s, ntb.State(v=torch.complex(x, y), refractory=refractory)

    def operations(self, rate: float) -> ntb.Operations:
        # With δ folded into the constants and weights: the complex product, its factor, r's decay.
        return ntb.Operations(macs=6, acs=1 + rate)


@ntb.hookimpl
def register_neurons(register: ntb.Register) -> None:
    register(BRF)
