import torch
from torch import Tensor, nn

import neurobench_temporal as ntb

Four = tuple[float, float, float, float]


class LMH(ntb.Neuron):
    """Learnable multi-hierarchical model: a dendrite and a soma with four learned couplings.

    The couplings are `scale` · σ(`coupling_logit`) + `offset`. As in Ma et al., a spike subtracts
    1 whatever the threshold. The neuron is stable for |c₁c₃| < 1 and
    −(1 + c₁)(1 + c₃) < c₂c₄ < (1 − c₁)(1 − c₃), which holds throughout the default ranges. They are
    its authors' ranges, `scale=1,1,1,1`, without the upper halves of c₂ and c₃.
    """

    name = "lmh"
    citation = "Hao et al., ICLR 2024"

    threshold: float = ntb.option(0.5, "Firing threshold θ", gt=0, search=ntb.Between(0.1, 1.0))
    scale: Four = ntb.option((1, 0.5, 0.5, 1), "Width of each coupling's range")
    offset: Four = ntb.option((-0.5, -0.5, 0.5, 0.5), "Start of each coupling's range")

    def build(self) -> None:
        self.coupling_logit = nn.Parameter(torch.zeros(4))

    def initial_state(self, batch: int) -> dict[str, float]:
        return {"dendrite": 0.0, "v": self.threshold / 2}

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        share = torch.sigmoid(self.coupling_logit)
        c1, c2, c3, c4 = share.new_tensor(self.scale) * share + share.new_tensor(self.offset)
        dendrite = c1 * state.dendrite + c2 * state.v + current
        v = c3 * state.v + c4 * dendrite
        s = self.spike(v - self.threshold)
        return s, ntb.State(dendrite=dendrite, v=v - s.detach())

    def operations(self, rate: float) -> ntb.Operations:
        return ntb.Operations(macs=4, acs=rate)


@ntb.hookimpl
def register_neurons(register: ntb.Register) -> None:
    register(LMH)
