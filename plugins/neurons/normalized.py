"""What `adlif`, `silif` and `csilif` share."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor, nn

import neurobench_temporal as ntb


class NormalizedNeuron(ntb.ResettingNeuron):
    """Base of neurons with a batch norm on their input, and a first state that may be random."""

    recurrent_bias = False

    state_init: Literal["zero", "uniform"] = ntb.option(
        "zero", "The first state and spikes; uniform is drawn for every batch, in evaluation too"
    )

    def build(self) -> None:
        self.norm = ntb.SequenceBatchNorm(self.size, momentum=0.05)

    def first_value(self, batch: int) -> float | Tensor:
        """The first value of one real variable."""
        return torch.rand(batch, self.size) if self.state_init == "uniform" else 0.0

    def prepare(
        self, current: Tensor, state: ntb.State, mask: Tensor | None
    ) -> tuple[Tensor, ntb.State]:
        return self.norm(current, mask), state

    def scale_and_shift(
        self, moments: Callable[[], ntb.Moments], t: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.norm.scale_and_shift(moments)


class AdaptiveNeuron(NormalizedNeuron):
    """Base of neurons with the equations of `adlif`, which learn its constants differently."""

    threshold: float = ntb.option(0.5, "Firing threshold θ", gt=0, search=ntb.Between(0.1, 1.0))
    weight_init: Literal["fan-in", "xavier"] = ntb.option(
        "fan-in", "Initial input weights: uniform within ±1 / √inputs, or by Xavier's rule"
    )

    @abstractmethod
    def constants(self) -> tuple[Tensor, ...]:
        """The decays α and β, the coupling p and the jump q."""

    def init_synapses(self, input: nn.Linear | None, recurrent: nn.Linear | None) -> None:
        if input is not None and self.weight_init == "xavier":
            nn.init.xavier_uniform_(input.weight)
        if recurrent is not None:
            nn.init.orthogonal_(recurrent.weight)

    def recurrent_weight(self, weight: Tensor) -> Tensor:
        return weight * (1 - torch.eye(self.size, dtype=weight.dtype, device=weight.device))

    def initial_state(self, batch: int) -> dict[str, float | Tensor]:
        return {name: self.first_value(batch) for name in ("s", "v", "adapt")}

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        alpha, beta, p, q = self.constants()
        adapt = beta * state.adapt + p * state.v + q * state.s
        v = alpha * (state.v - self.resetting(state.s)) + (1 - alpha) * (current - adapt)
        return self.spike(v - self.threshold), ntb.State(v=v, adapt=adapt)

    def operations(self, rate: float) -> ntb.Operations:
        return ntb.Operations(macs=4, acs=1 + 2 * rate)


def capped_exp(logarithm: Tensor) -> Tensor:
    """A rate from its learned logarithm. The cap, far past a decay of 0, keeps gradients finite."""
    return logarithm.clamp(max=20).exp()
