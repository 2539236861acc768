from collections.abc import Callable

from torch import Tensor, nn

import neurobench_temporal as ntb


class TDBN(ntb.Normalization):
    """Batch norm over steps and samples together, whose scale starts at the threshold."""

    name = "tdbn"
    citation = "Zheng et al., AAAI 2021"

    def build(self, width: int, neuron: ntb.Neuron) -> None:
        self.norm = ntb.SequenceBatchNorm(width)
        nn.init.constant_(self.norm.weight, getattr(neuron, "threshold", 1.0))

    def forward(self, current: Tensor, t: Tensor, mask: Tensor | None) -> Tensor:
        return self.norm(current, mask)

    def scale_and_shift(
        self, moments: Callable[[], ntb.Moments], t: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.norm.scale_and_shift(moments)


@ntb.hookimpl
def register_normalizations(register: ntb.Register) -> None:
    register(TDBN)
