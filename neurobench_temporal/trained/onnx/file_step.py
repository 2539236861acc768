"""The streaming step, with the inputs and outputs that its file has."""

import numpy as np
import torch
from torch import Tensor

from ...compiler.ir import Unsupported
from ..streaming.parts import Named, chosen
from ..streaming.step import PureStep

_LONGEST_GATHERED = 2048
_COARSEST = 0.1
"""The spacing of float32 near a channel's mean, in its deviations, up to which inputs have it."""


class FileStep:
    """`prediction, *state = step(x, *state)` for x [B, features], or tokens [B].

    With `whole_hops`, x is [B, hop, features]. Otherwise the state gathers the steps of a hop.
    """

    def __init__(self, step: PureStep, whole_hops: bool) -> None:
        self.step, self.whole_hops = step, whole_hops
        self.gathers = step.hop > 1 and not whole_hops
        if self.gathers and step.hop > _LONGEST_GATHERED:
            raise Unsupported(
                f"a hop of {step.hop:,} steps is too long to take one by one. Pass --whole-hops"
            )
        self.steps_a_call = step.hop if whole_hops else 1
        self.example = step.example
        if scaling := step.trained.input_units.scaling:
            means, deviations = np.abs(scaling)
            if (np.spacing(means.astype(np.float32)) > _COARSEST * deviations).any():
                self.example = self.example.double()
        self.names = tuple(self.initial_state(1))
        self.input_names = ["x", *self.names]
        self.output_names = ["prediction", *(f"next.{name}" for name in self.names)]

    def zeros(self, batch: int) -> Tensor:
        """An input."""
        return self.example.new_zeros(batch, *self.example.shape[1 if self.whole_hops else 2 :])

    def initial_state(self, batch: int) -> Named:
        state = self.step.initial_state(batch)
        if self.gathers:
            state["hop.inputs"] = self.example.repeat_interleave(batch, 0)
            state["hop.place"] = torch.zeros(batch, 1, dtype=torch.int64)
        return state

    def __call__(self, x: Tensor, *state: Tensor) -> tuple[Tensor, ...]:
        if not self.gathers:
            return self.step(x if self.whole_hops else x[:, None], *state)
        # Only a hop's first step reaches the prediction, so it is right before the hop is whole.
        (*before, held, place), hop = state, self.step.hop
        held = x[:, None].where((torch.arange(hop) == place)[..., None], held)
        prediction, *after = self.step(held, *before)
        kept = (chosen(place == hop - 1, *pair) for pair in zip(after, before, strict=True))
        return prediction, *kept, held, (place + 1) % hop
