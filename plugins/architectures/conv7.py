import math
from collections.abc import Mapping
from typing import Any, ClassVar

import neurobench_temporal as ntb

from .conv_parts import ConvolutionalNetwork, Pooling


class Conv7(ConvolutionalNetwork):
    """Three 7 × 7 convolutions, 64C7-AP2-128C7-128C7-AP2: for N-MNIST."""

    name = "conv7"
    streams = True
    training_keys: ClassVar[Mapping[str, Any]] = {"hidden": (64, 128, 128)}

    def build_parts(self, blueprint: ntb.Blueprint) -> None:
        for stage in (blueprint.hidden[:1], blueprint.hidden[1:]):
            for channels in stage:
                self.add_spiking(blueprint, channels, 7)
            self.add(Pooling(self.shape))
        self.out_features = math.prod(self.shape)


@ntb.hookimpl
def register_architectures(register: ntb.Register) -> None:
    register(Conv7)
