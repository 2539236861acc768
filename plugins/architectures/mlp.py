from typing import Any

from torch import Tensor, nn

import neurobench_temporal as ntb


class MLP(ntb.Architecture):
    """Fully connected spiking layers, one after another."""

    name = "mlp"
    citation = "Ma et al., Spiking Neural Networks for Temporal Processing"
    streams = True

    def build(self, blueprint: ntb.Blueprint) -> None:
        widths = (blueprint.in_features, *blueprint.hidden)
        depth = len(blueprint.hidden)
        recurrent_count = depth if blueprint.recurrent_last else max(1, depth - 1)
        self.layers = nn.ModuleList(
            blueprint.spiking_layer(
                size, in_features=widths[n], recurrent=blueprint.recurrent and n < recurrent_count
            )
            for n, size in enumerate(blueprint.hidden)
        )
        self.dropout = blueprint.dropout
        self.dropouts = nn.ModuleList(
            ntb.LockedDropout(self.dropout if n else 0) for n in range(depth)
        )
        self.out_features = widths[-1]

    def forward(self, x: Tensor, state: Any, lengths: Tensor | None) -> tuple[Tensor, Any]:
        final = []
        for n, layer in enumerate(self.layers):
            x, layer_state = layer(
                self.dropouts[n](x), None if state is None else state[n], lengths
            )
            final.append(layer_state)
        return x, final

    def chain(self) -> list[Any] | None:
        idle = (
            type(d) is ntb.LockedDropout and not (d.training and d.share) for d in self.dropouts
        )
        return list(self.layers) if all(idle) else None


@ntb.hookimpl
def register_architectures(register: ntb.Register) -> None:
    register(MLP)
