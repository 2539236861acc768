import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from torch import Tensor
from torch.nn import functional

import neurobench_temporal as ntb

from .inner_axis import InnerAxisModel, fire, inner_mean
from .transformer import Block, Transformer

SCALE = 0.125
SHORTEST_CHUNK = 32


def spike_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """SCALE · Σ_τ (q_t · k_τ) v_τ on [..., T, d], in whichever order takes fewer products."""
    steps, width = q.shape[-2:]
    if not causal and steps > width:
        return q @ (SCALE * (k.mT @ v))
    chunk = max(width, SHORTEST_CHUNK)
    if not causal or steps <= 2 * chunk:
        return _pairwise(q, k, v, causal)
    # Pairwise within a chunk, and through a running sum of k vᵀ for the chunks before it.
    q, k, v = (
        functional.pad(part, (0, 0, 0, -steps % chunk)).unflatten(-2, (-1, chunk))
        for part in (q, k, v)
    )
    earlier = functional.pad((k.mT @ v)[..., :-1, :, :].cumsum(-3), (0, 0, 0, 0, 1, 0))
    return (q @ (SCALE * earlier) + _pairwise(q, k, v, causal)).flatten(-3, -2)[..., :steps, :]


def _pairwise(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    scores = SCALE * (q @ k.mT)
    return (scores.tril() if causal else scores) @ v


class SpikingBlock(Block):
    def __init__(self, neurons: Callable[..., ntb.SpikingLayer], *shape: Any) -> None:
        super().__init__(*shape)
        # The widest layer comes first, since it sizes the parameters that a neuron's layers share.
        self.widen = neurons(self.h, self.n)
        self.entry = neurons(self.n)
        self.q, self.k, self.v = (neurons(self.attention_width, self.n) for _ in range(3))
        self.attended = neurons(self.attention_width)
        self.middle = neurons(self.n)
        self.initialize([self.q.input, self.k.input, self.v.input], self.widen.input)

    def forward(self, x: Tensor, mask: Tensor | None, last_only: bool = False) -> Tensor:
        spikes = fire(self.entry, x if x.dim() == 4 else x[None], mask)
        s = spikes[:, -1:] if last_only else spikes
        q, k, v = fire(self.q, s, mask), fire(self.k, spikes, mask), fire(self.v, spikes, mask)
        if mask is not None:
            k = k * mask[..., None]
        q, k, v = map(self.split_heads, (q, k, v))
        attention = spike_attention(q, k, v, self.causal and not last_only)
        attended = fire(self.attended, self.join_heads(attention), mask)
        z = self.first_norm(s + self.dropout(self.output(attended)))
        hidden = self.dropout(fire(self.widen, fire(self.middle, z, mask), mask))
        return self.second_norm(z + self.dropout(self.narrow(hidden)))


class SpikeDrivenTransformer(InnerAxisModel, Transformer):
    """A transformer of spiking layers and attention without softmax, on an inner axis.

    This is the block of Ma et al., not that of Yao et al., after which it is named.
    """

    name = "spike-driven-transformer"
    citation = "Ma et al., after Yao et al., NeurIPS 2023"
    default_options: ClassVar[Mapping[str, Any]] = {"lif.decay": 0.5, "lif.threshold": 0.8}
    t_in = 4

    def build(self, blueprint: ntb.Blueprint) -> None:
        super().build(blueprint)
        self.last = self.neurons(blueprint, self.out_features)

    def block(self, blueprint: ntb.Blueprint, *shape: Any) -> Block:
        return SpikingBlock(functools.partial(self.neurons, blueprint), *shape)

    def forward(self, x: Tensor, state: Any, lengths: Tensor | None) -> tuple[Tensor, None]:
        mask = ntb.padding_mask(lengths, len(x))
        # The decoder is affine, so the mean of its inputs gives the mean of its logits.
        return inner_mean(fire(self.last, self.encode(x, mask), mask)), None

    def last_output(self, x: Tensor) -> Tensor:
        return inner_mean(fire(self.last, self.encode(x, None, last_only=True), None))[0]

    def kept_by(self, block: Block, steps: int) -> int:
        return self.t_in * steps * 4 * block.n

    def energy_formula(self, firing: ntb.Firing) -> Iterator[tuple[float, ntb.Rate]]:
        f = firing.layers
        for block in self.blocks:
            n, q, k = block.n, f[block.q], f[block.k]
            terms = [
                (3 * n * n, f[block.entry]),
                (n * n, f[block.attended]),
                (n * firing.steps, None if q is None or k is None else q * k),
                (n * firing.steps, f[block.v]),
                (n * block.h, f[block.middle]),
                (n * block.h, f[block.widen]),
                (self.decays(6 * n + block.h), None),
            ]
            yield from ((self.t_in * count, rate) for count, rate in terms)


@ntb.hookimpl
def register_architectures(register: ntb.Register) -> None:
    register(SpikeDrivenTransformer)
