from collections.abc import Mapping
from typing import Any, ClassVar

from torch import Tensor, nn

import neurobench_temporal as ntb

from .conv_parts import Convolution, ConvolutionalNetwork, Neurons, Shape, Sweep


class BasicBlock(nn.Module):
    """The shortcut joins the current of the second layer, so the block's output is spikes."""

    def __init__(self, blueprint: ntb.Blueprint, shape: Shape, channels: int, stride: int) -> None:
        super().__init__()
        self.first = Convolution(shape, channels, 3, stride=stride, bias=False, norm=True)
        self.shape = self.first.shape
        self.inner = Neurons(blueprint, self.shape)
        self.second = Convolution(self.shape, channels, 3, bias=False, norm=True)
        self.shortcut = (
            Convolution(shape, channels, 1, stride=stride, bias=False, norm=True)
            if self.shape != shape
            else None
        )
        self.outer = Neurons(blueprint, self.shape)

    def forward(self, x: Tensor, sweep: Sweep) -> Tensor:
        current = self.second(self.inner(self.first(x, sweep), sweep), sweep)
        skipped = x if self.shortcut is None else self.shortcut(x, sweep)
        return self.outer(current + skipped, sweep)


class ResNet18(ConvolutionalNetwork):
    """Spiking ResNet18 with the 3 × 3 stem for small pictures. `hidden` has each stage's width."""

    name = "resnet18"
    citation = "He et al., CVPR 2016"
    training_keys: ClassVar[Mapping[str, Any]] = {"hidden": (64, 128, 256, 512)}

    def build_parts(self, blueprint: ntb.Blueprint) -> None:
        self.add_spiking(blueprint, blueprint.hidden[0], 3, bias=False, norm=True)
        for stage, channels in enumerate(blueprint.hidden):
            for stride in (2 if stage else 1, 1):
                self.add(BasicBlock(blueprint, self.shape, channels, stride))
        self.out_features = self.shape[0]

    def head(self, pictures: Tensor, sweep: Sweep) -> Tensor:
        return sweep.sequence(pictures.mean((2, 3), keepdim=True))


@ntb.hookimpl
def register_architectures(register: ntb.Register) -> None:
    register(ResNet18)
