"""What convolutional architectures are made of.

Pictures pass between parts as [T·B, C, H, W], with the channels last in memory, where
convolutions are fastest. Each channel has one neuron at each position.
A part knows the `shape` of its output, and how many `copies` of that size training keeps.
"""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import neurobench_temporal as ntb

Shape = tuple[int, int, int]


@dataclass
class Sweep:
    """The states that one call starts from and ends with, in the order of the layers."""

    steps: int
    lengths: Tensor | None
    start: list[ntb.State] | None
    final: list[ntb.State] = field(default_factory=list)

    def run(self, layer: ntb.SpikingLayer, x: Tensor) -> Tensor:
        state = None if self.start is None else self.start[len(self.final)]
        spikes, state = layer(x, state, self.lengths)
        self.final.append(state)
        return spikes

    def sequence(self, pictures: Tensor) -> Tensor:
        """As [T, B, H·W·C], without a copy."""
        return pictures.permute(0, 2, 3, 1).flatten(1).unflatten(0, (self.steps, -1))


class Convolution(nn.Module):
    """A convolution that keeps the size but for its stride, and maybe a batch norm."""

    def __init__(
        self,
        shape: Shape,
        channels: int,
        kernel: int,
        *,
        stride: int = 1,
        bias: bool = True,
        norm: bool = False,
    ) -> None:
        super().__init__()
        ntb.require_memory(  # Weights, gradients and an optimiser's two moments.
            4 * torch.float32.itemsize * shape[0] * channels * kernel**2,
            f"Training a convolution from {shape[0]:,} to {channels:,} channels",
            "Lower hidden.",
        )
        # On AVX2, oneDNN can hang in the gradient of a strided 1 × 1 convolution of few channels.
        self.subsampling, inner_stride = (stride, 1) if kernel == 1 else (1, stride)
        self.conv = ntb.ConvSynapses(
            shape[0], channels, kernel, inner_stride, kernel // 2, bias=bias
        )
        self.norm = nn.BatchNorm2d(channels) if norm else None
        self.shape = (channels, math.ceil(shape[1] / stride), math.ceil(shape[2] / stride))
        self.copies = 2 if norm else 1

    def forward(self, x: Tensor, sweep: Sweep) -> Tensor:
        if self.subsampling > 1:
            x = x[:, :, :: self.subsampling, :: self.subsampling]
        x = self.conv(x)
        if self.norm is None:
            return x
        if sweep.lengths is None:
            return self.norm(x)
        real = (torch.arange(sweep.steps, device=x.device)[:, None] < sweep.lengths).flatten()
        return torch.zeros_like(x).index_put_((real,), self.norm(x[real]))


class Neurons(nn.Module):
    def __init__(self, blueprint: ntb.Blueprint, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        self.layer = blueprint.spiking_layer(math.prod(shape))
        self.dropout = ntb.LockedDropout(blueprint.dropout)
        self.copies = 1 if blueprint.dropout else 0

    def forward(self, current: Tensor, sweep: Sweep) -> Tensor:
        channels, height, width = self.shape
        spikes = self.dropout(sweep.run(self.layer, sweep.sequence(current)))
        return spikes.reshape(-1, height, width, channels).permute(0, 3, 1, 2)


class Pooling(nn.Module):
    """The mean of 2 × 2 positions. A side of 1 stays."""

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        channels, height, width = shape
        self.pool = nn.AvgPool2d((min(2, height), min(2, width)))
        self.shape = (channels, max(1, height // 2), max(1, width // 2))
        self.copies = 1

    def forward(self, x: Tensor, sweep: Sweep) -> Tensor:
        return self.pool(x)


class ConvolutionalNetwork(ntb.Architecture):
    """Runs `parts` in turn on each step's picture, and ends with `head`."""

    citation = "Ma et al., Spiking Neural Networks for Temporal Processing"
    uses = ("neuron", "surrogate", "rule")
    takes_recurrent = False
    feeds_currents = True
    training_keys: ClassVar[Mapping[str, Any]]
    """Its `hidden` also says how many widths the network takes."""
    shape: Shape
    """Of the last part's output."""

    def build(self, blueprint: ntb.Blueprint) -> None:
        if reason := _without_meaning(blueprint):
            raise ntb.Incompatible(f"{self.name} {reason}.")
        if len(blueprint.hidden) != len(widths := self.training_keys["hidden"]):
            raise ntb.UserError(
                f"{self.name} takes {len(widths)} widths, as in "
                f"hidden={','.join(map(str, widths))}, not {blueprint.hidden}."
            )
        assert blueprint.frame
        self.frame = self.shape = blueprint.frame
        self.parts = nn.ModuleList()
        self.build_parts(blueprint)
        self.parts.to(memory_format=torch.channels_last)

    def kept_floats(self, steps: int) -> int:
        return steps * sum(
            getattr(part, "copies", 0) * math.prod(getattr(part, "shape", ()))
            for part in self.parts.modules()
        )

    @abstractmethod
    def build_parts(self, blueprint: ntb.Blueprint) -> None:
        """Call `add` and `add_spiking`, and set `out_features`."""

    def add(self, part: Any) -> None:
        self.parts.append(part)
        self.shape = part.shape

    def add_spiking(self, blueprint: ntb.Blueprint, channels: int, kernel: int, **how: Any) -> None:
        self.add(Convolution(self.shape, channels, kernel, **how))
        self.add(Neurons(blueprint, self.shape))

    def head(self, pictures: Tensor, sweep: Sweep) -> Tensor:
        """From the last part's output to [T, B, out_features]."""
        return sweep.sequence(pictures)

    def forward(self, x: Tensor, state: Any, lengths: Tensor | None) -> tuple[Tensor, Any]:
        sweep = Sweep(len(x), lengths, state)
        pictures = x.reshape(-1, *self.frame).to(memory_format=torch.channels_last)
        for part in self.parts:
            pictures = part(pictures, sweep)
        return self.head(pictures, sweep), sweep.final


def _without_meaning(blueprint: ntb.Blueprint) -> str | None:
    if blueprint.frame is None:
        return "needs a task whose steps are pictures, such as mnist or dvs-gesture"
    trial = blueprint.spiking_layer(8, in_features=8)
    if trial.rule.traced_synapses:
        return f"has convolutions, and {trial.rule.name} traces fully connected synapses only"
    neuron = trial.neuron
    neuron.spec.shared.clear()  # What layers share must fit the real ones.
    if any(isinstance(module, nn.Linear) for module in neuron.modules()):
        return f"has convolutions, and {neuron.name} is defined for fully connected layers only"
    return None
