import math
from collections.abc import Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

import neurobench_temporal as ntb

from .widths import width_maps


def position_code(x: Tensor) -> Tensor:
    """Sines and cosines [T, 1, n] for x [T, B, n]."""
    steps, _, width = x.shape
    index = torch.arange(width, device=x.device)
    frequency = 10_000 ** (-(index - index % 2) / width)
    angle = torch.arange(steps, device=x.device)[:, None, None] * frequency
    return torch.where(index % 2 == 0, angle.sin(), angle.cos()).to(x.dtype)


class Block(nn.Module):
    """What the plain and the spiking block share. Each adds the synapses that come first."""

    def __init__(self, n: int, h: int, heads: int, causal: bool, dropout: float) -> None:
        super().__init__()
        self.n, self.h, self.heads, self.causal = n, h, heads, causal
        self.attention_width = heads * math.ceil(n / heads)
        self.output = ntb.make_synapses(self.attention_width, n)
        self.narrow = ntb.make_synapses(h, n)
        self.first_norm, self.second_norm = nn.LayerNorm(n), nn.LayerNorm(n)
        self.dropout = ntb.Dropout(dropout)

    def initialize(self, projections: list[Any], widen: Any) -> None:
        bound = math.sqrt(6 / (4 * self.n))  # Xavier's, for Q, K and V as one matrix.
        for projection in projections:
            nn.init.uniform_(projection.weight, -bound, bound)
        for synapses in (self.output, widen, self.narrow):
            nn.init.xavier_uniform_(synapses.weight)
        for synapses in (*projections, self.output):
            if synapses.bias is not None:  # A neuron's input synapses may have none.
                nn.init.zeros_(synapses.bias)
        self.drawn_biases = [bias for bias in (widen.bias, self.narrow.bias) if bias is not None]

    def split_heads(self, x: Tensor) -> Tensor:
        """[..., T, B, heads · d] as [..., B, heads, T, d]."""
        return x.unflatten(-1, (self.heads, -1)).movedim(-4, -2)

    def join_heads(self, x: Tensor) -> Tensor:
        return x.movedim(-2, -4).flatten(-2)


class SoftmaxBlock(Block):
    def __init__(self, *shape: Any) -> None:
        super().__init__(*shape)
        self.projections = ntb.make_synapses(self.n, 3 * self.attention_width)
        self.widen = ntb.make_synapses(self.n, self.h)
        self.relu = nn.ReLU()
        self.initialize([self.projections], self.widen)

    def forward(self, x: Tensor, mask: Tensor | None, last_only: bool = False) -> Tensor:
        q, k, v = map(self.split_heads, self.projections(x).chunk(3, -1))
        if last_only:
            x, q = x[-1:], q[..., -1:, :]
        causal = self.causal and not last_only
        # Padding comes last, so the causal mask hides it already.
        keys = None if mask is None or causal else mask.T[:, None, None]
        dropout = self.dropout.p if self.training else 0.0
        attended = functional.scaled_dot_product_attention(q, k, v, keys, dropout, causal)
        z = self.first_norm(x + self.dropout(self.output(self.join_heads(attended))))
        hidden = self.dropout(self.relu(self.widen(z)))
        return self.second_norm(z + self.dropout(self.narrow(hidden)))


class Transformer(ntb.Architecture):
    """A post-norm transformer encoder, with a causal mask where every step has a target."""

    name = "transformer"
    citation = "Vaswani et al., NeurIPS 2017"
    uses: ClassVar[tuple[str, ...]] = ()
    takes_recurrent = False

    heads: int = ntb.option(2, "Attention heads", gt=0, le=1024)
    feedforward: int | None = ntb.option(
        None, "Width h inside each block; by default 4 × the widest of hidden", gt=0
    )

    def build(self, blueprint: ntb.Blueprint) -> None:
        h = self.feedforward or 4 * max(blueprint.hidden)
        self.maps = width_maps(blueprint)
        blocks = [
            self.block(blueprint, n, h, self.heads, blueprint.per_step, blueprint.dropout)
            for n in blueprint.hidden
        ]
        for block in blocks[1:]:  # As published, where all blocks start as copies of one.
            for bias, drawn in zip(block.drawn_biases, blocks[0].drawn_biases, strict=True):
                if bias.shape == drawn.shape:
                    bias.data.copy_(drawn.data)
        self.blocks: Any = nn.ModuleList(blocks)
        self.out_features = blueprint.hidden[-1]
        self.norm = nn.LayerNorm(self.out_features)

    def block(self, blueprint: ntb.Blueprint, *shape: Any) -> Block:
        return SoftmaxBlock(*shape)

    def forward(self, x: Tensor, state: Any, lengths: Tensor | None) -> tuple[Tensor, None]:
        return self.encode(x, ntb.padding_mask(lengths, len(x))), None

    def last_output(self, x: Tensor) -> Tensor:
        return self.encode(x, None, last_only=True)[0]

    def encode(self, x: Tensor, mask: Tensor | None, last_only: bool = False) -> Tensor:
        for depth, block in enumerate(self.blocks):
            x = self.maps[depth](x)
            x = block(
                x if depth else x + position_code(x), mask, last_only and block is self.blocks[-1]
            )
        return self.norm(x)

    def kept_floats(self, steps: int) -> int:
        return sum(self.kept_by(block, steps) for block in self.blocks)

    def kept_for_last(self, steps: int) -> int:
        return sum(self.kept_by(block, steps) for block in self.blocks[:-1])

    def kept_by(self, block: Block, steps: int) -> int:
        # On the CPU, attention with dropout is not fused, and keeps its whole matrix.
        unfused = block.dropout.p > 0 and self.norm.weight.is_cpu
        scores = 2 * self.heads * steps if unfused else 0
        return steps * (8 * block.n + block.h + scores)

    def energy_formula(self, firing: ntb.Firing) -> Iterator[tuple[float, ntb.Rate]]:
        return ((2 * b.n * (2 * b.n + firing.steps + b.h), None) for b in self.blocks)


@ntb.hookimpl
def register_architectures(register: ntb.Register) -> None:
    register(Transformer)
