import torch
from torch import Tensor, nn
from torch.nn import functional

import neurobench_temporal as ntb


class SPSN(ntb.Neuron):
    """Sliding parallel neuron: a learned causal filter over recent inputs, with no reset.

    Each call starts from zero padding, so a split sequence differs from the whole.
    """

    name = "spsn"
    citation = "Fang et al., NeurIPS 2023"
    stepwise = False

    threshold: float = ntb.option(0.5, "Firing threshold θ", gt=0)
    kernel_size: int = ntb.option(32, "Steps K that the filter spans", gt=0, le=4096)

    def build(self) -> None:
        self.kernel = nn.Parameter(2.0 ** torch.arange(1 - self.kernel_size, 1))
        self.bias = nn.Parameter(torch.tensor(0.0))

    def initial_state(self, batch: int) -> dict[str, float]:
        return {}

    def prepare(
        self, current: Tensor, state: ntb.State, mask: Tensor | None
    ) -> tuple[Tensor, ntb.State]:
        # Each block of K steps is a banded product with itself and with the block before.
        size = self.kernel_size
        index = torch.arange(size, device=current.device)
        delay = index[:, None] - index
        taps = functional.pad(self.kernel.flip(0), (0, size))
        own, earlier = taps[delay], taps[delay + size]
        blocks = current.flatten(1).split(size)
        filtered = []
        for number, block in enumerate(blocks):
            steps = len(block)
            rows = own[:steps, :steps] @ block
            filtered.append(rows.addmm_(earlier[:steps], blocks[number - 1]) if number else rows)
        return torch.cat(filtered).view(current.shape), state

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        return self.spike(current + self.bias * self.threshold - self.threshold), ntb.State()

    def operations(self, rate: float) -> ntb.Operations:
        return ntb.Operations(macs=self.kernel_size, acs=0)


@ntb.hookimpl
def register_neurons(register: ntb.Register) -> None:
    register(SPSN)
