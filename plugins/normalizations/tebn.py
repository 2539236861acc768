from collections.abc import Callable

import torch
from torch import Tensor, nn

import neurobench_temporal as ntb


class TEBN(ntb.Normalization):
    """Batch norm over steps and samples together, times a learned scale for each step."""

    name = "tebn"
    citation = "Duan et al., NeurIPS 2022"

    def build(self, width: int, neuron: ntb.Neuron) -> None:
        self.norm = ntb.SequenceBatchNorm(width)
        self.scale = nn.Parameter(torch.ones(neuron.spec.require_max_steps(self.name)))

    def forward(self, current: Tensor, t: Tensor, mask: Tensor | None) -> Tensor:
        return ntb.rows_at(self.scale, t, self.name)[:, None, None] * self.norm(current, mask)

    def scale_and_shift(
        self, moments: Callable[[], ntb.Moments], t: Tensor
    ) -> tuple[Tensor, Tensor]:
        scale, shift = self.norm.scale_and_shift(moments)
        per_step = ntb.rows_at(self.scale, t, self.name)[:, None]
        return per_step * scale, per_step * shift


@ntb.hookimpl
def register_normalizations(register: ntb.Register) -> None:
    register(TEBN)
