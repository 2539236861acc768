from torch import Tensor, nn

import neurobench_temporal as ntb


class LayerNorm(ntb.Normalization):
    """Normalizes over the layer's neurons, for each step and sample alone."""

    name = "layernorm"
    citation = "Ba, Kiros and Hinton, arXiv 1607.06450"
    spans_time = False

    def build(self, width: int, neuron: ntb.Neuron) -> None:
        self.norm = nn.LayerNorm(width)

    def forward(self, current: Tensor, t: Tensor, mask: Tensor | None) -> Tensor:
        return self.norm(current)

    def each_step(self, current: Tensor) -> Tensor:
        return self.norm(current)


@ntb.hookimpl
def register_normalizations(register: ntb.Register) -> None:
    register(LayerNorm)
