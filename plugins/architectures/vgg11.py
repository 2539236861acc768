from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional

import neurobench_temporal as ntb

from .conv_parts import ConvolutionalNetwork, Pooling, Sweep

OUTPUT_SIDE = 7


class VGG11(ConvolutionalNetwork):
    """Spiking VGG11 with batch norms. `hidden` has the widths of five stages; the last two share.

    As in Meng et al., ICCV 2023, the readout follows the convolutions directly.
    """

    name = "vgg11"
    citation = "Simonyan and Zisserman, ICLR 2015"
    training_keys: ClassVar[Mapping[str, Any]] = {"hidden": (64, 128, 256, 512)}

    def build_parts(self, blueprint: ntb.Blueprint) -> None:
        a, b, c, d = blueprint.hidden
        for stage in ([a], [b], [c, c], [d, d], [d, d]):
            for channels in stage:
                self.add_spiking(blueprint, channels, 3, norm=True)
            self.add(Pooling(self.shape))
        self.out_features = d * OUTPUT_SIDE**2
        for module in self.modules():
            if isinstance(module, nn.Conv2d) and module.bias is not None:
                nn.init.kaiming_normal_(module.weight, mode="fan_out")
                nn.init.zeros_(module.bias)

    def init_decoder(self, decoder: nn.Linear) -> None:
        nn.init.normal_(decoder.weight, std=0.01)
        nn.init.zeros_(decoder.bias)

    def head(self, pictures: Tensor, sweep: Sweep) -> Tensor:
        return sweep.sequence(functional.adaptive_avg_pool2d(pictures, OUTPUT_SIDE))


@ntb.hookimpl
def register_architectures(register: ntb.Register) -> None:
    register(VGG11)
