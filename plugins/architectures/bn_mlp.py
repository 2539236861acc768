from torch import Tensor

import neurobench_temporal as ntb

from .mlp import MLP


class PlainBatchNorm(ntb.Normalization):
    """Batch norm over steps and samples together."""

    name = "batch norm"

    def build(self, width: int, neuron: ntb.Neuron) -> None:
        self.norm = ntb.SequenceBatchNorm(width)

    def forward(self, current: Tensor, t: Tensor, mask: Tensor | None) -> Tensor:
        return self.norm(current, mask)


class BatchNormMLP(MLP):
    """Fully connected spiking layers, the later ones with a batch norm: the net for speech.

    A normalization plugin takes the batch norm's place, and acts in every layer.
    """

    name = "bn-mlp"
    streams = False
    chain = MLP.chain

    plain_layers: int = ntb.option(2, "The first layers, which have no batch norm", ge=0)

    def build(self, blueprint: ntb.Blueprint) -> None:
        super().build(blueprint)
        for layer in self.layers[self.plain_layers :]:
            if layer.norm is None:
                layer.norm = PlainBatchNorm(layer.neuron)


@ntb.hookimpl
def register_architectures(register: ntb.Register) -> None:
    register(BatchNormMLP)
