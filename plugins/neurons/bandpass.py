import math

import torch
from torch import Tensor, nn

import neurobench_temporal as ntb

from .normalized import capped_exp

_USUAL_STEPS = 256
_MEASURED = 48
_JITTER = 1e-3
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.1, 0.6  # As shares of a sequence.
_LATE_SHARE = 0.15  # Of the timed neurons.
_NEVER = 1e30


class Bandpass(ntb.Neuron):
    """Two equal resonators in series. It fires while their output is above its level: no reset.

    With p = exp(−b + iω), z₁ ← p z₁ + (1 − |p|) I and z₂ ← p z₂ + (1 − |p|) z₁. The potential is
    Re(z₂ exp(iφ)), times a gain. Each neuron learns its own ω, b, φ and level. Periods start
    log-uniform from 2 steps to the length of a sequence. A timed neuron may fire only within one
    interval of steps, so that its rate says where in a sequence something happens. Some of these
    are late: their interval opens just before the usual end of a sequence, and never closes.
    """

    name = "bandpass"
    citation = "After Izhikevich, Neural Networks 2001, and Dempster et al., KDD 2021"
    input_bias = recurrent_bias = False

    threshold: float = ntb.option(0.0, "Added to every neuron's level", ge=0)
    change_share: float = ntb.option(
        0.7,
        "Share of neurons whose input I is the current's change since the last step",
        ge=0,
        le=1,
    )
    least_damping: float = ntb.option(0.05, "Of the initial b / ω, which is log-uniform", gt=0)
    most_damping: float = ntb.option(2.0, "The other end of that range", gt=0)
    timed_share: float = ntb.option(0.0, "Share of neurons that are timed", ge=0, le=1, legacy=0.0)

    def build(self) -> None:
        size, longest = self.size, self.usual_steps
        evenly = (torch.randperm(size) + torch.rand(size)) / size
        log_frequency = math.log(math.pi) - evenly * math.log(longest / 2)
        ratio = self.least_damping * (self.most_damping / self.least_damping) ** torch.rand(size)
        self.log_frequency = nn.Parameter(log_frequency)
        self.log_damping = nn.Parameter(log_frequency + ratio.log())
        self.phase = nn.Parameter(2 * math.pi * torch.rand(size))
        self.level = nn.Parameter(torch.full((size,), 0.1))
        self.gain = nn.Buffer(torch.ones(size))
        self.sees_change = nn.Buffer((torch.rand(size) < self.change_share).float())
        if self.timed_share:
            self.opens, self.closes = map(nn.Buffer, self._draw_intervals())

    def _draw_intervals(self) -> tuple[Tensor, Tensor]:
        steps, (kind, place, width) = self.usual_steps, torch.rand(3, self.size)
        is_timed, is_late = kind < self.timed_share, kind < _LATE_SHARE * self.timed_share
        share = _SHORTEST_INTERVAL * (_LONGEST_INTERVAL / _SHORTEST_INTERVAL) ** width
        reach = (share * steps / 2).clamp(min=1)
        opens = (place * steps - reach).ceil().clamp(min=0).where(is_timed, 0)
        closes = (place * steps + reach).ceil().where(is_timed & ~is_late, _NEVER)
        # A filter answers after its input, so what comes last moves only a few spikes.
        last_steps = (max(1, _SHORTEST_INTERVAL * steps) ** width).round()
        return (steps - last_steps).where(is_late, opens), closes

    @property
    def usual_steps(self) -> int:
        return max(4, self.spec.max_steps or _USUAL_STEPS)

    @property
    def intervals(self) -> tuple[Tensor, Tensor]:
        """The steps at which each neuron opens and closes, whether or not any is timed."""
        if self.timed_share:
            return self.opens, self.closes
        return torch.zeros_like(self.gain), torch.full_like(self.gain, _NEVER)

    @property
    def is_timed(self) -> Tensor:
        opens, closes = self.intervals
        return (opens > 0) | (closes < _NEVER)

    @property
    def is_late(self) -> Tensor:
        opens, closes = self.intervals
        return (opens > 0) & (closes == _NEVER)

    @property
    def open_share(self) -> Tensor:
        """The share of a usual sequence in which each neuron may fire."""
        opens, closes = self.intervals
        return (closes.clamp(max=self.usual_steps) - opens) / self.usual_steps

    def initial_state(self, batch: int) -> dict[str, float]:
        return dict.fromkeys(("previous", "x1", "y1", "x2", "y2"), 0.0)

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        potential, after = self._filter(current, state)
        excess = self.gain * potential - self.level - self.threshold
        if self.timed_share:
            excess = excess.where((self.opens <= state.t) & (state.t < self.closes), -1.0)
        return self.spike(excess), after

    def _filter(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        kept, turn = torch.exp(-capped_exp(self.log_damping)), capped_exp(self.log_frequency)
        real, imaginary = kept * turn.cos(), kept * turn.sin()
        previous = torch.where(state.t > 0, state.previous, current)  # The start is no change.
        drive = current - self.sees_change * previous
        x1 = real * state.x1 - imaginary * state.y1 + (1 - kept) * drive
        y1 = real * state.y1 + imaginary * state.x1
        x2 = real * state.x2 - imaginary * state.y2 + (1 - kept) * x1
        y2 = real * state.y2 + imaginary * state.x2 + (1 - kept) * y1
        potential = self.phase.cos() * x2 - self.phase.sin() * y2
        return potential, ntb.State(previous=current, x1=x1, y1=y1, x2=x2, y2=y2)

    @torch.no_grad()
    def calibrate(self, currents: Tensor, lengths: Tensor) -> None:
        """Scale each potential to deviation 1, and put its level at a random quantile.

        Neuron n is measured on the first `lengths[n]` steps of `currents[:, n]`, and within its
        interval if those reach it.
        """
        state = ntb.State({name: torch.zeros(self.size) for name in self.initial_state(1)})
        potentials = torch.empty_like(currents)
        for t, current in enumerate(currents):
            potentials[t], state = self._filter(current, ntb.State(state, t=torch.tensor(t)))
        places = (torch.arange(_MEASURED)[:, None] + torch.rand(self.size)) / _MEASURED
        opens, closes = self.intervals
        is_reached = opens + 1 < lengths
        start = opens.where(is_reached, 0)
        stop = closes.minimum(lengths).where(is_reached, lengths)
        measured = potentials.gather(
            0, (start + places * (stop - start)).long().minimum(lengths - 1)
        )
        deviation = measured.std(0)
        self.gain.copy_(deviation.where(deviation > 1e-12, 1).reciprocal())
        ranks = torch.randint(_MEASURED, (1, self.size))
        quantiles = measured.sort(0).values.gather(0, ranks)[0]
        # On a plateau of the signal, a level exactly there would leave the spikes to rounding.
        self.level.copy_(self.gain * quantiles + _JITTER * torch.randn(self.size))

    def operations(self, rate: float) -> ntb.Operations:
        # With the gains folded into the weights: two complex products, and the phase.
        return ntb.Operations(macs=10, acs=self.change_share)


@ntb.hookimpl
def register_neurons(register: ntb.Register) -> None:
    register(Bandpass)
