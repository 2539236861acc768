"""Filters that the decoder's output z passes, step by step, before the readout pools it."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..contracts.neuron import Operations
from ..layers.batch_norm import SequenceBatchNorm

Decay = float | Tensor
"""One for all classes, or [classes]."""
FilterState = tuple[Tensor, ...]

_BLOCK_STEPS = 32


def leaky_sum(x: Tensor, decay: Decay, previous: Tensor | None) -> Tensor:
    """y[t] = decay · y[t−1] + x[t] for x [T, B, classes], going on from `previous` or from 0."""
    if previous is not None:
        x = torch.cat([x[:1] + decay * previous, x[1:]])
    per_class = decay[:, None, None] if isinstance(decay, Tensor) else decay
    return _scan(x.permute(2, 1, 0), per_class).permute(2, 1, 0)


def _scan(x: Tensor, decay: Decay) -> Tensor:
    """The leaky sum along x [classes, B, T]: a product within blocks, then a sum over blocks."""
    if (steps := x.shape[2]) == 1:
        return x
    size = min(steps, _BLOCK_STEPS)
    index = torch.arange(size, dtype=x.dtype, device=x.device)
    blocks = functional.pad(x, (0, -steps % size)).reshape(len(x), -1, size)
    y = blocks @ (decay ** (index - index[:, None]).clamp(min=0)).triu()
    if steps > size:
        ends = _scan(y[..., -1].view(*x.shape[:2], -1), decay**size)
        y = y.addcmul(functional.pad(ends, (1, -1)).reshape(len(x), -1, 1), decay ** (index + 1))
    return y.view(*x.shape[:2], -1)[..., :steps]


class Filter(nn.Module):
    """Base of filters. By default a leaky integrator, y[t] = κ y[t−1] + (1 − κ) z[t]."""

    name: str
    """Its value of the key `readout_filter`."""
    state_size = 1
    """The values that it keeps for a class."""

    def kept_share(self) -> Decay:
        """κ."""
        raise NotImplementedError

    def forward(
        self, z: Tensor, state: FilterState | None, mask: Tensor | None
    ) -> tuple[Tensor, FilterState]:
        """Return y [T, B, classes] and the state. `mask` [T, B] is false on padding."""
        decay = self.kept_share()
        y = leaky_sum((1 - decay) * z, decay, state[0] if state else None)
        return y, (y[-1],)

    def operations(self, classes: int) -> Operations:
        """The work of one step."""
        return Operations(self.state_size * classes, 0)


class FixedFilter(Filter):
    """A leaky integrator with one constant κ."""

    name = "fixed"

    def __init__(self, decay: float) -> None:
        super().__init__()
        self.decay = decay

    def kept_share(self) -> float:
        return self.decay


class LearnedTauFilter(Filter):
    """A leaky integrator with κ = exp(−1 / |τ|), where each class learns τ from a normal start."""

    name = "learned-tau"

    def __init__(self, classes: int, mean: float, deviation: float) -> None:
        super().__init__()
        self.tau = nn.Parameter(torch.empty(classes).normal_(mean, deviation))

    def kept_share(self) -> Tensor:
        return torch.exp(-1 / self.tau.abs())


class LearnedDecayFilter(Filter):
    """A batch norm, then a leaky integrator where each class learns κ, for 5 to 25 steps."""

    name = "learned-decay"
    bounds = (math.exp(-1 / 5), math.exp(-1 / 25))

    def __init__(self, classes: int, random_state: bool) -> None:
        super().__init__()
        self.decay = nn.Parameter(torch.empty(classes).uniform_(*self.bounds))
        self.norm = SequenceBatchNorm(classes, momentum=0.05)
        self.random_state = random_state

    def kept_share(self) -> Tensor:
        return self.decay.clamp(*self.bounds)

    def forward(
        self, z: Tensor, state: FilterState | None, mask: Tensor | None
    ) -> tuple[Tensor, FilterState]:
        if state is None and self.random_state:
            state = (torch.rand_like(z[0]),)
        return super().forward(self.norm(z, mask), state, mask)


class DoubleFilter(Filter):
    """A current f[t] = α f[t−1] + z[t], which drives y[t] = β y[t−1] + f[t−1]."""

    name = "double"
    state_size = 2

    def __init__(self, syn_decay: float, decay: float) -> None:
        super().__init__()
        self.syn_decay, self.decay = syn_decay, decay

    def forward(
        self, z: Tensor, state: FilterState | None, mask: Tensor | None
    ) -> tuple[Tensor, FilterState]:
        potential, current = state or (None, torch.zeros_like(z[0]))
        currents = leaky_sum(torch.cat([current[None], z]), self.syn_decay, None)
        y = leaky_sum(currents[:-1], self.decay, potential)
        return y, (y[-1], currents[-1])
