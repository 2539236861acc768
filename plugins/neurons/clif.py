import torch
from torch import Tensor

import neurobench_temporal as ntb

DECAY = 0.5


class CLIF(ntb.ResettingNeuron):
    """LIF with a complementary memory of its spikes, which deepens the reset."""

    name = "clif"
    citation = "Huang et al., ICML 2024"

    threshold: float = ntb.option(0.5, "Firing threshold θ", gt=0, search=ntb.Between(0.1, 1.0))
    benchmark_variant: bool = ntb.option(False, "Carry σ(memory), as the code of Ma et al. does")

    def initial_state(self, batch: int) -> dict[str, float]:
        return {"v": 0.0, "memory": 0.0}

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        v = DECAY * state.v + current
        s = self.spike(v - self.threshold)
        memory = state.memory * torch.sigmoid((1 - DECAY) * v) + s
        depth = torch.sigmoid(memory)
        v = v - self.resetting(s) * (self.threshold + depth)
        return s, ntb.State(v=v, memory=depth if self.benchmark_variant else memory)

    def trace_decay(self) -> float:
        return DECAY

    def operations(self, rate: float) -> ntb.Operations:
        return ntb.Operations(macs=3, acs=2 * rate)

    def implementations(self) -> dict[str, ntb.LibraryNode]:
        node = ntb.LibraryNode(
            "ComplementaryLIFNode",
            {"tau": 1 / (1 - DECAY), "v_threshold": float(self.threshold)},
            enter=lambda state, t: {"v": state.v, "m": state.memory},
            leave=lambda node, current: {"v": node.v, "memory": node.m},
        )
        return {} if self.detach_reset or self.benchmark_variant else {"spikingjelly": node}


@ntb.hookimpl
def register_neurons(register: ntb.Register) -> None:
    register(CLIF)
