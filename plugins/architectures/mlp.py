from typing import Any

from torch import Tensor, nn

import neurobench_temporal as ntb


class MLP(ntb.Architecture):
    """Fully connected spiking layers.

    In a recurrent network the last of several layers stays feed-forward, as in Ma et al.
    """

    name = "mlp"
    citation = "Ma et al., Spiking Neural Networks for Temporal Processing"

    def build(self, blueprint: ntb.Blueprint) -> None:
        widths = (blueprint.in_features, *blueprint.hidden)
        recurrent_count = max(1, len(blueprint.hidden) - 1) if blueprint.recurrent else 0
        self.layers = nn.ModuleList(
            blueprint.spiking_layer(size, in_features=widths[n], recurrent=n < recurrent_count)
            for n, size in enumerate(blueprint.hidden)
        )
        self.out_features = widths[-1]

    def forward(self, x: Tensor, state: Any, lengths: Tensor | None) -> tuple[Tensor, Any]:
        final = []
        for n, layer in enumerate(self.layers):
            x, layer_state = layer(x, None if state is None else state[n], lengths)
            final.append(layer_state)
        return x, final

    def chain(self) -> list[Any]:
        return list(self.layers)


@ntb.hookimpl
def register_architectures(register: ntb.Register) -> None:
    register(MLP)
