import math
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor

import neurobench_temporal as ntb

from .conv_parts import ConvolutionalNetwork, Pooling, Sweep


class Conv3(ConvolutionalNetwork):
    """Two pooled 3 × 3 convolutions and a dense layer, 32C3-AP2-32C3-AP2-128FC: for MNIST."""

    name = "conv3"
    streams = True
    training_keys: ClassVar[Mapping[str, Any]] = {"hidden": (32, 32, 128)}

    def build_parts(self, blueprint: ntb.Blueprint) -> None:
        *widths, self.out_features = blueprint.hidden
        for channels in widths:
            self.add_spiking(blueprint, channels, 3)
            self.add(Pooling(self.shape))
        self.dense = blueprint.spiking_layer(self.out_features, in_features=math.prod(self.shape))

    def head(self, pictures: Tensor, sweep: Sweep) -> Tensor:
        return sweep.run(self.dense, sweep.sequence(pictures))


@ntb.hookimpl
def register_architectures(register: ntb.Register) -> None:
    register(Conv3)
