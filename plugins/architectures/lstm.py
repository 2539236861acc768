import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

import neurobench_temporal as ntb


class LSTM(ntb.Architecture):
    """Long short-term memory: a stack of PyTorch's own layers."""

    name = "lstm"
    citation = "Hochreiter and Schmidhuber, Neural Computation 1997"
    uses = ()
    takes_recurrent = False
    streams = True

    def build(self, blueprint: ntb.Blueprint) -> None:
        shapes = list(itertools.pairwise((blueprint.in_features, *blueprint.hidden)))
        weights = sum(4 * n * (m + n) for m, n in shapes)
        ntb.require_memory(16 * weights, f"Training {weights:,} weights", "Lower hidden.")
        self.layers: Any = nn.ModuleList(nn.LSTM(m, n) for m, n in shapes)
        self.dropouts = nn.ModuleList(
            ntb.LockedDropout(blueprint.dropout if n else 0) for n in range(len(shapes))
        )
        self.embedded = blueprint.embedded
        self.out_features = blueprint.hidden[-1]

    def forward(self, x: Tensor, state: Any, lengths: Tensor | None) -> tuple[Tensor, Any]:
        final = []
        for n, layer in enumerate(self.layers):
            x, layer_state = layer(self.dropouts[n](x), None if state is None else state[n])
            final.append(layer_state)
        return x, final

    def kept_floats(self, steps: int) -> int:
        return 6 * steps * sum(layer.hidden_size for layer in self.layers)

    def energy_formula(self, firing: ntb.Firing) -> Iterator[tuple[float, ntb.Rate]]:
        for depth, layer in enumerate(self.layers):
            m, n = layer.input_size, layer.hidden_size
            yield 4 * n * n + 19 * n, None
            if depth or self.embedded:  # Table VII leaves out the weights on the raw input.
                yield 4 * m * n, None


@ntb.hookimpl
def register_architectures(register: ntb.Register) -> None:
    register(LSTM)
