"""Where a layer's input synapses run, and which variables its time loop records."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal

from torch import Tensor

from ..contracts.backend import LayerCall
from ..contracts.handles import SpikingLayer
from ..contracts.state import RECORDED, State

SCALE, SHIFT = "folded.scale", "folded.shift"

InputPlace = Literal["loop", "outside", "folded", "normed"]
"""Inside the time loop; before it; or inside it and followed by a norm, which is either the signals
above or its own `each_step`."""


@dataclass(frozen=True)
class PlacedLayer:
    """A proxy that backends get for a layer that records, or whose input synapses have moved."""

    layer: SpikingLayer
    input_place: InputPlace
    recorded: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> Any:
        return getattr(self.layer, name)

    @property
    def programs(self) -> dict[Any, Any]:
        kept = self.layer.programs
        return kept.setdefault((RECORDED, self.recorded), {}) if self.recorded else kept

    @property
    def fuses_input(self) -> bool:
        return self.input_place != "outside"

    def plan(
        self, steps: int, batch: int, state: Mapping[str, Tensor] | None, like: Tensor
    ) -> LayerCall:
        call = self.layer.plan(steps, batch, state, like)
        signals = dict(call.signals)
        if self.input_place == "folded":  # Placeholders, until the batch statistics are known.
            signals |= dict.fromkeys((SCALE, SHIFT), like.new_ones(1, 1, *self.current_shape))
        return replace(call, layer=self, signals=signals)

    def step(self, *arguments: Any, **options: Any) -> State:
        return self.layer.step(*arguments, through_norm=self.input_place == "normed", **options)

    def feed(self, x: Tensor, state: State, *more: Any) -> tuple[Tensor, State]:
        if self.input_place == "folded":
            current, state = self.layer.input_current(x, state)
            return current.unflatten(-1, self.current_shape), state
        return self.layer.feed(x, state, *more)


def placed(layer: SpikingLayer, place: InputPlace) -> SpikingLayer:
    """The layer, or its proxy, with the input synapses in that place."""
    recorded, layer = layer.recorded, unplaced(layer)
    is_usual = layer.input_place == place and not recorded
    return layer if is_usual else PlacedLayer(layer, place, recorded)


def recording(layer: SpikingLayer, names: tuple[str, ...]) -> SpikingLayer:
    """The layer, or a proxy whose time loop also returns these variables at every step."""
    return PlacedLayer(layer, layer.input_place, names) if names else layer


def unplaced(layer: SpikingLayer) -> SpikingLayer:
    """The module behind a proxy."""
    return layer.layer if isinstance(layer, PlacedLayer) else layer
