from typing import Any

from torch import Tensor, nn

import neurobench_temporal as ntb


class MLP(ntb.Architecture):
    """Fully connected spiking layers, one after another."""

    name = "mlp"
    citation = "Ma et al., Spiking Neural Networks for Temporal Processing"
    streams = True

    step_dropout: float = ntb.option(
        0.0, "On the output of every layer, with a new mask at each step", ge=0, lt=1
    )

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
        if self.step_dropout:
            self.output_dropout = ntb.Dropout(self.step_dropout)
        self.out_features = widths[-1]

    def forward(self, x: Tensor, state: Any, lengths: Tensor | None) -> tuple[Tensor, Any]:
        final = []
        for n, layer in enumerate(self.layers):
            x, layer_state = layer(
                self.dropouts[n](x), None if state is None else state[n], lengths
            )
            x = self.output_dropout(x) if self.step_dropout else x
            final.append(layer_state)
        return x, final

    def chain(self) -> list[nn.Module]:
        after = [self.output_dropout] if self.step_dropout else []
        pairs = zip(self.dropouts, self.layers, strict=True)
        return [part for pair in pairs for part in (*pair, *after) if not _is_idle(part)]


def _is_idle(module: Any) -> bool:
    return type(module) in (ntb.Dropout, ntb.LockedDropout) and module.is_idle


@ntb.hookimpl
def register_architectures(register: ntb.Register) -> None:
    register(MLP)
