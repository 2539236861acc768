from typing import Any

import torch
from torch import Tensor, nn

import neurobench_temporal as ntb

from .nir_forms import filter_node


class SPSN(ntb.Neuron):
    """Sliding parallel neuron: a learned causal filter over recent inputs, with no reset.

    The filter runs as a scan: `pending` holds what past inputs add to each coming step. Every call
    starts from zero padding, so a sequence gives other spikes in chunks than in one call.
    """

    name = "spsn"
    citation = "Fang et al., NeurIPS 2023"
    stepwise = False
    carries_state = False

    threshold: float = ntb.option(0.5, "Firing threshold θ", gt=0, search=ntb.Between(0.1, 1.0))
    kernel_size: int = ntb.option(32, "Steps K that the filter spans", gt=0, le=256)

    def build(self) -> None:
        self.kernel = nn.Parameter(2.0 ** torch.arange(1 - self.kernel_size, 1))
        self.bias = nn.Parameter(torch.tensor(0.0))

    def initial_state(self, batch: int) -> dict[str, Tensor]:
        return {"pending": torch.zeros(1, self.size, self.kernel_size)}

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        coming = state.pending + self.kernel.flip(0) * current[..., None]
        v = coming[..., 0] + self.bias * self.threshold
        pending = torch.cat([coming, torch.zeros_like(current)[..., None]], -1)[..., 1:]
        return self.spike(v - self.threshold), ntb.State(pending=pending)

    def nir_node(self, dt: float) -> Any:
        threshold = self.threshold * (1 - self.bias.item())
        return filter_node(self.size, self.kernel.flip(0).tolist(), threshold, dt)

    def operations(self, rate: float) -> ntb.Operations:
        return ntb.Operations(macs=self.kernel_size, acs=0)

    def implementations(self) -> dict[str, ntb.LibraryNode]:
        node = ntb.LibraryNode(
            "SlidingPSN",
            {"k": self.kernel_size},
            enter=lambda state, t: {
                "weight": self.kernel,
                "bias": self.bias * self.threshold - self.threshold,
            },
            leave=lambda node, current: {"pending": self._pending_after(current)},
        )
        return {"spikingjelly": node}

    def _pending_after(self, current: Tensor) -> Tensor:
        size = self.kernel_size
        recent = current[-size:].flip(0)
        later = torch.cat([self.kernel.flip(0)[1:], self.kernel.new_zeros(size)]).unfold(0, size, 1)
        return torch.einsum("abn,ak->bnk", recent, later[: len(recent)])


@ntb.hookimpl
def register_neurons(register: ntb.Register) -> None:
    register(SPSN)
