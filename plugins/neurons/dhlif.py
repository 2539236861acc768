import math
from typing import Literal

import torch
from torch import Tensor, nn

import neurobench_temporal as ntb

Interval = tuple[float, float]


class DHLIF(ntb.ResettingNeuron):
    """Several dendritic branches with their own decays; each input reaches one branch.

    As in Ma et al., the sum of the branches is not scaled by 1 − α.
    """

    name = "dhlif"
    citation = "Zheng et al., Nature Communications 2024"
    recurrent_bias = False

    threshold: float = ntb.option(0.5, "Firing threshold θ", gt=0, search=ntb.Between(0.1, 1.0))
    branches: int = ntb.option(4, "Branches K of each neuron", gt=0, le=64)
    mem_logit_range: Interval = ntb.option((0, 4), "Initial logits of the soma's decay α")
    branch_logit_range: Interval = ntb.option((0, 4), "Initial logits of the branch decays β")
    dendrite_init: Literal["zero", "uniform"] = ntb.option(
        "zero", "The branches' initial state; uniform is drawn anew for every batch"
    )

    @property
    def branch_count(self) -> int:
        return self.branches

    def build(self) -> None:
        if self.spec.in_features is None:
            raise ntb.UserError("dhlif owns its input synapses: pass in_features.")
        soma, branches = torch.empty(self.size), torch.empty(self.size, self.branches)
        self.mem_decay_logit = nn.Parameter(soma.uniform_(*sorted(self.mem_logit_range)))
        self.branch_decay_logit = nn.Parameter(branches.uniform_(*sorted(self.branch_logit_range)))

    def init_synapses(self, input: nn.Linear | None, recurrent: nn.Linear | None) -> None:
        named = {
            name: s for name, s in (("input", input), ("recurrent", recurrent)) if s is not None
        }
        widths = [synapses.in_features for synapses in named.values()]
        # Pad the sources to a multiple of K, so that each neuron can split them evenly at random.
        slots = math.ceil(sum(widths) / self.branches) * self.branches
        branch = torch.rand(self.size, 1, slots).argsort() % self.branches
        masks = (branch == torch.arange(self.branches)[:, None]).flatten(0, 1)[:, : sum(widths)]
        for (name, synapses), mask in zip(named.items(), masks.split(widths, 1), strict=True):
            self.register_buffer(f"{name}_mask", mask.float())
            for parameter in synapses.parameters():
                parameter.uniform_(-(slots**-0.5), slots**-0.5)
            synapses.weight.mul_(mask)

    def input_weight(self, weight: Tensor) -> Tensor:
        return self._masked(weight, "input_mask")

    def recurrent_weight(self, weight: Tensor) -> Tensor:
        return self._masked(weight, "recurrent_mask")

    def _masked(self, weight: Tensor, mask: str) -> Tensor:
        # The published code masks after each update, so masked weights have a gradient, which
        # counts in clipping. A straight-through mask does the same, with no hook in the optimiser.
        return weight - (weight * (1 - getattr(self, mask))).detach()

    def unused_parameters(self) -> int:
        return sum(int((mask == 0).sum()) for mask in self.buffers())

    def initial_state(self, batch: int) -> dict[str, float | Tensor]:
        draw = torch.rand if self.dendrite_init == "uniform" else torch.zeros
        return {"v": 0.0, "dendrite": draw(batch, self.size, self.branches)}

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        alpha, beta = self.mem_decay_logit.sigmoid(), self.branch_decay_logit.sigmoid()
        dendrite = beta * state.dendrite + (1 - beta) * current
        v = alpha * state.v + dendrite.sum(-1) - self.threshold * self.resetting(state.s)
        return self.spike(v - self.threshold), ntb.State(v=v, dendrite=dendrite)

    def operations(self, rate: float) -> ntb.Operations:
        return ntb.Operations(macs=2 * self.branches + 1, acs=self.branches - 1 + rate)


@ntb.hookimpl
def register_neurons(register: ntb.Register) -> None:
    register(DHLIF)
