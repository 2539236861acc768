import math
from collections.abc import Mapping
from typing import ClassVar

import torch
from torch import Tensor, nn

import neurobench_temporal as ntb

from .normalized import capped_exp

_USUAL_STEPS = 256
_SHORTEST_HORIZON = 2.0
_FATIGUE_DECAY = 0.8
_TABLE = "chime.table"
_TABLE_DEVIATION = 0.1
_TABLE_GAIN = 9.0


class Chime(ntb.Neuron):
    """A resonator whose input gates its own damping, with no reset. Not in Ma et al.

    With the gate g = κ σ(a I − log H), z ← (1 − g) exp(iω) z + g I. An open gate overwrites z, and
    a shut one lets it ring. The neuron fires while a projection of z is above its level, which its
    recent spikes raise. Parameters are changes from the first values, so weight decay keeps the
    spread of horizons H and frequencies ω.
    """

    name = "chime"
    citation = "This project, after Orvieto et al., ICML 2023, and Feng et al., arXiv 2410.01201"
    recurrent_bias = False
    default_methods: ClassVar[Mapping[str, str]] = {"surrogate": "arctan"}

    threshold: float = ntb.option(0.5, "The first level θ", gt=0, search=ntb.Between(0.1, 1.0))
    fatigue: float = ntb.option(
        2.0, "Rise ρ of the level at a firing rate of 1, which makes the rate graded", ge=0
    )
    gate_limit: float = ntb.option(
        1.0,
        "The gate κ when fully open. At 1 an input overwrites z; near 0 inputs add up",
        gt=0,
        le=1,
    )
    longest_horizon: float | None = ntb.option(
        None,
        "Horizons start log-uniform from 2 steps to this; by default the sequence",
        ge=_SHORTEST_HORIZON,
        le=1e12,
    )
    resonance: float = ntb.option(12.0, "The largest first ω H: radians in one horizon", gt=0)
    weight_gain: float = ntb.option(
        1.0,
        "Initial input weights have a deviation of this / √inputs",
        gt=0,
        search=ntb.Between(0.5, 8.0, log=True),
    )
    period: int = ntb.option(
        0,
        "The first layer learns a factor on I for each step of a cycle this long; 0 is none",
        ge=0,
    )

    def build(self) -> None:
        size, spec = self.size, self.spec
        longest = self.longest_horizon or max(_SHORTEST_HORIZON, spec.max_steps or _USUAL_STEPS)
        horizon = _SHORTEST_HORIZON * (longest / _SHORTEST_HORIZON) ** torch.rand(size)
        turn = (self.resonance * torch.rand(size) ** 2).minimum(math.pi * horizon)
        # For a potential of about 1, given white noise on a constant of the same size.
        gain = (1 / (2 * horizon) + 1 / (1 + turn**2)).rsqrt()
        self.slope = nn.Parameter(torch.randn(size))
        self.has_table = self.period > 0 and _TABLE not in spec.shared
        if self.has_table:  # These neurons start as plain sums over a whole cycle.
            cells = self.period * size
            ntb.require_memory(16 * cells, f"A table of {cells:,} factors", "Lower period.")
            table = _TABLE_DEVIATION * torch.randn(self.period, size)
            self.table = spec.shared[_TABLE] = nn.Parameter(table)
            horizon, turn = torch.full((size,), 2.0 * self.period), torch.rand(size) ** 2
            gain = _TABLE_GAIN * horizon / math.sqrt(self.period)
            nn.init.zeros_(self.slope)
        self.first_horizon, self.first_turn = nn.Buffer(horizon), nn.Buffer(turn)
        self.first_gain = nn.Buffer(gain)
        self.first_phase = nn.Buffer(2 * math.pi * torch.rand(size) * (turn > 1))
        self.log_horizon, self.turn, self.log_gain, self.phase, self.direct, self.level = (
            nn.Parameter(torch.zeros(size)) for _ in range(6)
        )

    def init_synapses(self, input: nn.Linear | None, recurrent: nn.Linear | None) -> None:
        if input is not None:
            input.weight.normal_()
            if self.has_table:  # A weight near 0 would waste its neuron's column of the table.
                input.weight.sign_()
            input.weight.mul_(self.weight_gain / math.sqrt(input.in_features))
            input.bias.zero_()
        if recurrent is not None:
            recurrent.weight.zero_()  # Feedback at a resonance makes gradients explode.

    def initial_state(self, batch: int) -> dict[str, float]:
        return {"x": 0.0, "y": 0.0, "recent": 0.0}

    def signals(self, t: Tensor, batch: int) -> dict[str, Tensor]:
        if not self.has_table:
            return {}
        return {"factor": self.table[t % self.period][:, None]}

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        log_horizon = self.first_horizon.log() + self.log_horizon
        gate = self.gate_limit * torch.sigmoid(self.slope * current - log_horizon)
        value = current * state.factor if self.has_table else current
        frequency = (self.first_turn + self.turn) / self.first_horizon
        cos, sin = frequency.cos(), frequency.sin()
        x = (1 - gate) * (cos * state.x - sin * state.y) + gate * value
        y = (1 - gate) * (sin * state.x + cos * state.y)
        gain, phase = self.first_gain * capped_exp(self.log_gain), self.first_phase + self.phase
        potential = gain * phase.cos() * x + gain * phase.sin() * y + self.direct * current
        recent = (_FATIGUE_DECAY * state.recent + (1 - _FATIGUE_DECAY) * state.s).detach()
        s = self.spike(potential - (self.threshold + self.level) - self.fatigue * recent)
        return s, ntb.State(x=x, y=y, recent=recent)

    def operations(self, rate: float) -> ntb.Operations:
        # Gate 1, rotation 4, mixing 3, potential 3 and fatigue 1, with ρ folded into its jump.
        return ntb.Operations(macs=12 + self.has_table, acs=2 + rate)


@ntb.hookimpl
def register_neurons(register: ntb.Register) -> None:
    register(Chime)
