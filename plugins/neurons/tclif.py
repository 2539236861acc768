import torch
from torch import Tensor, nn

import neurobench_temporal as ntb

WEAKEST_FEEDBACK = 0.001


class TCLIF(ntb.ResettingNeuron):
    """Two compartments, a dendrite and a soma, neither of which leaks.

    With the couplings c₁ and c₂ between 0 and 1 they form an undamped oscillator. At c₁ = 0 the
    soma would integrate its input twice and grow with the square of time, so `bounded` clamps c₁.
    """

    name = "tclif"
    citation = "Zhang et al., AAAI 2024"

    threshold: float = ntb.option(0.5, "Firing threshold θ", gt=0, search=ntb.Between(0.1, 1.0))
    dendrite_reset: float = ntb.option(0.5, "What a spike subtracts from the dendrite, γ")
    coupling_logit_init: tuple[float, float] = ntb.option((0, 0), "Initial logits of c₁ and c₂")
    bounded: bool = ntb.option(True, f"Keep c₁ at {WEAKEST_FEEDBACK} or more", legacy=False)

    def build(self) -> None:
        self.coupling_logit = nn.Parameter(torch.tensor(self.coupling_logit_init))

    def initial_state(self, batch: int) -> dict[str, float]:
        return {"dendrite": 0.0, "v": 0.0}

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        c1, c2 = torch.sigmoid(self.coupling_logit)
        if self.bounded:
            c1 = c1.clamp(min=WEAKEST_FEEDBACK)
        dendrite = state.dendrite - c1 * state.v + current
        v = state.v + c2 * dendrite
        s = self.spike(v - self.threshold)
        reset = self.resetting(s)
        dendrite, v = dendrite - self.dendrite_reset * reset, v - self.threshold * reset
        return s, ntb.State(dendrite=dendrite, v=v)

    def operations(self, rate: float) -> ntb.Operations:
        return ntb.Operations(macs=2, acs=1 + 2 * rate)


@ntb.hookimpl
def register_neurons(register: ntb.Register) -> None:
    register(TCLIF)
