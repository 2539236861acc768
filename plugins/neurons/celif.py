import torch
from torch import Tensor, nn

import neurobench_temporal as ntb


class CELIF(ntb.ResettingNeuron):
    """LIF whose threshold follows the potential, weighted by a learned context for each step.

    The context is a table of `max_steps` rows, which limits the length of a sequence. All layers of
    a network share it.
    """

    name = "celif"
    citation = "Chen et al., arXiv 2308.15150"

    threshold: float = ntb.option(0.5, "Resting threshold θ", gt=0, search=ntb.Between(0.1, 1.0))
    decay: float = ntb.option(
        0.5, "Share λ of the potential that a step keeps", ge=0, le=1, search=ntb.Between(0.1, 1.0)
    )
    relax_rate: float = ntb.option(0.02, "Rate β of the threshold's return to rest", ge=0, le=1)

    def build(self) -> None:
        spec = self.spec
        if "context" not in spec.shared:
            table = torch.empty(spec.require_max_steps(self.name), spec.widest).normal_(0.01, 0.01)
            spec.shared["context"] = nn.Parameter(table)
        self.context = spec.shared["context"]

    def initial_state(self, batch: int) -> dict[str, float]:
        return {"v": 0.0, "threshold": self.threshold}

    def signals(self, t: Tensor, batch: int) -> dict[str, Tensor]:
        return {"context": ntb.rows_at(self.context, t, self.name)[:, None, : self.size]}

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        relaxation = self.relax_rate * (state.threshold - self.threshold)
        threshold = state.threshold + state.context * state.v - relaxation
        v = self.decay * state.v * (1 - self.resetting(state.s)) + current
        return self.spike(v - threshold), ntb.State(v=v, threshold=threshold)

    def trace_decay(self) -> float:
        return self.decay

    def operations(self, rate: float) -> ntb.Operations:
        return ntb.Operations(macs=3, acs=1)


@ntb.hookimpl
def register_neurons(register: ntb.Register) -> None:
    register(CELIF)
