import math

import torch
from torch import Tensor, nn

import neurobench_temporal as ntb

from .normalized import AdaptiveNeuron, capped_exp


class SiLIF(AdaptiveNeuron):
    """`adlif` with the decays of a state-space model: exp(−rate · dt), all learned as logarithms.

    The coupling p is clamped to 0 … 1 and the jump q to 0 … 2. Its authors draw the first state at
    random, which is `state_init=uniform`.
    """

    name = "silif"
    citation = "Fabre et al., arXiv 2506.06374"
    input_bias = False
    scale_and_shift = AdaptiveNeuron.scale_and_shift

    threshold = 1.0
    weight_init = "xavier"

    def build(self) -> None:
        super().build()
        self.log_mem_rate = self._uniform(math.log(10), math.log(250))
        self.log_adapt_rate = self._uniform(math.log(2.5), math.log(10))
        self.log_dt = nn.Parameter(torch.full((self.size,), math.log(0.004)))
        self.coupling, self.jump = self._uniform(0, 1), self._uniform(0, 2)

    def _uniform(self, low: float, high: float) -> nn.Parameter:
        return nn.Parameter(torch.empty(self.size).uniform_(low, high))

    def constants(self) -> tuple[Tensor, ...]:
        alpha = torch.exp(-capped_exp(self.log_mem_rate + self.log_dt))
        beta = torch.exp(-capped_exp(self.log_adapt_rate + self.log_dt))
        return alpha, beta, self.coupling.clamp(0, 1), self.jump.clamp(0, 2)


@ntb.hookimpl
def register_neurons(register: ntb.Register) -> None:
    register(SiLIF)
