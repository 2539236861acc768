import itertools
from collections.abc import Iterator
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn.utils.parametrizations import weight_norm

import neurobench_temporal as ntb

from .filters import convolve, strided

SMALL_WEIGHTS = 0.01


class CausalConv(nn.Conv1d):
    """On [copies, T, B, features]."""

    def forward(self, input: Tensor, dilation: int | None = None, stride: int = 1) -> Tensor:
        dilation = min(dilation or self.dilation[0], input.shape[1])
        # Taps that reach back before the first step would read only padding.
        taps = (input.shape[1] - 1) // dilation + 1
        return convolve(input, self.weight[..., -taps:], self.bias, dilation, stride)


class Block(nn.Module):
    def __init__(self, m: int, n: int, kernel_size: int, dilation: int, dropout: float) -> None:
        super().__init__()
        ntb.require_memory(
            16 * kernel_size * (m + n) * n, f"A block of width {n:,}", "Make it narrower."
        )
        self.first, self.second = (
            weight_norm(CausalConv(sources, n, kernel_size, dilation=dilation))
            for sources in (m, n)
        )
        self.skip = None if m == n else ntb.Synapses(m, n)
        if self.skip is not None:
            nn.init.normal_(self.skip.weight, std=SMALL_WEIGHTS)
        self.dropout = ntb.Dropout(dropout)
        self.relu = nn.ReLU()

    def forward(self, x: Tensor, *, dilation: int | None = None, stride: int = 1) -> Tensor:
        a = self.dropout(self.relu(self.first(x, dilation)))
        c = self.dropout(self.relu(self.second(a, dilation, stride)))
        x = strided(x, stride)
        return self.relu(c + (x if self.skip is None else self.skip(x)))

    def synapse_counts(self) -> tuple[int, int]:
        """Those that read the block's input, and those of the second convolution."""
        skip = 0 if self.skip is None else self.skip.weight.numel()
        return self.first.weight.numel() + skip, self.second.weight.numel()


class TCN(ntb.Architecture):
    """Temporal convolutional network: residual blocks of dilated causal convolutions."""

    name = "tcn"
    citation = "Bai, Kolter and Koltun, arXiv 1803.01271"
    uses: ClassVar[tuple[str, ...]] = ()
    takes_recurrent = False
    receptive_field: int

    kernel_size: int = ntb.option(3, "Taps k of each convolution", gt=0, le=1024)

    def build(self, blueprint: ntb.Blueprint) -> None:
        shapes = itertools.pairwise((blueprint.in_features, *blueprint.hidden))
        self.blocks: Any = nn.ModuleList(
            self.block(blueprint, m, n, self.kernel_size, 2**level, blueprint.dropout)
            for level, (m, n) in enumerate(shapes)
        )
        self.out_features = blueprint.hidden[-1]
        self.receptive_field = 1 + 2 * (self.kernel_size - 1) * (2 ** len(self.blocks) - 1)

    def block(self, blueprint: ntb.Blueprint, *shape: Any) -> Block:
        return Block(*shape)

    def init_decoder(self, decoder: nn.Linear) -> None:
        nn.init.normal_(decoder.weight, std=SMALL_WEIGHTS)

    def forward(self, x: Tensor, state: Any, lengths: Tensor | None) -> tuple[Tensor, None]:
        x = x[None]
        for block in self.blocks:
            x = block(x)
        return x.squeeze(0), None

    def last_output(self, x: Tensor) -> Tensor:
        # Each block reads every second output of the one below, so among those it has no dilation.
        x = x[None, -self.receptive_field :]
        for block in self.blocks:
            x = block(x, dilation=1, stride=2)
        return x[:, -1].mean(0)

    def kept_floats(self, steps: int) -> int:
        return 4 * steps * sum(block.second.out_channels for block in self.blocks)

    def kept_for_last(self, steps: int) -> int:
        seen = 2 * min(steps, self.receptive_field)
        return sum((seen >> level) * b.second.out_channels for level, b in enumerate(self.blocks))

    def energy_formula(self, firing: ntb.Firing) -> Iterator[tuple[float, ntb.Rate]]:
        return ((sum(block.synapse_counts()), None) for block in self.blocks)


@ntb.hookimpl
def register_architectures(register: ntb.Register) -> None:
    register(TCN)
