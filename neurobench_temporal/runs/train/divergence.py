"""Explains a loss or gradient that is not finite, by running the failed batch again."""

import functools
import math
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from ...contracts.state import State, detached
from ...data.batches import Batch
from ...layers.layer import SpikingLayer
from ...network.network import Network

_TOO_LARGE = 1e10
"""A state variable of this magnitude has run away, even if it is still finite."""


def require_finite_gradients(network: Network) -> None:
    """Raise a `FloatingPointError` that names the parameters whose gradient is not finite."""
    gradients = {name: p.grad for name, p in network.named_parameters() if p.grad is not None}
    if names := [name for name, gradient in gradients.items() if not gradient.isfinite().all()]:
        # Gradients flow backwards, so the last parameter is the nearest to the cause.
        others = f" (and {len(names) - 1} more)" if names[1:] else ""
        raise FloatingPointError(f"The gradient of {names[-1]}{others} is not finite")


@torch.no_grad()
def explain_forward_pass(network: Network, batches: Iterable[Batch]) -> str:
    """Say what first runs away on these batches, or that the forward pass is finite."""
    calls: list[tuple[str, SpikingLayer, Tensor, State | None]] = []

    def watch(name: str, layer: SpikingLayer, args: Any, kwargs: Any, output: Any) -> None:
        if not calls and max(_magnitudes(output[1]).values()) > _TOO_LARGE:
            calls.append((name, layer, args[0], args[1] if args[1:] else kwargs.get("state")))

    state = None
    for batch in batches:
        inputs, _, lengths = batch.to(network.decoder.weight.device)
        if not inputs.isfinite().all():
            return "The batch has inputs that are not finite. Check the task's data."
        with ExitStack() as hooks:
            for name, layer in network.spiking_layers().items():
                hook = functools.partial(watch, name)
                hooks.enter_context(layer.register_forward_hook(hook, with_kwargs=True))
            logits, state = network(inputs, state, lengths)
        if calls:
            return _describe_growth(*calls[0])
        if not logits.isfinite().all():
            return "The logits are not finite, though no spiking layer's state has run away."
        state = detached(state, next_window=True) if network.task.continuous else None
    return "The forward pass is finite up to the logits."


def _describe_growth(name: str, layer: SpikingLayer, x: Tensor, state: State | None) -> str:
    """Find the variable that grew, from the layer's state after ever shorter parts of `x`."""
    # A batch norm needs two values, so one step is tried only if there are no more.
    lengths = [len(x) >> n for n in range(max(1, len(x).bit_length() - 1))]
    after = {steps: _magnitudes(layer(x[:steps], state)[1]) for steps in lengths}
    # An overflow spreads to the other variables, so compare them as soon as one is too large.
    first = min((n for n in lengths if max(after[n].values()) > _TOO_LARGE), default=len(x))
    shown = [n for n in reversed(lengths) if n <= first][-3:]
    variable = max(after[first], key=lambda key: [after[n][key] for n in reversed(shown)])
    course = ", ".join(f"{after[n][variable]:.2g} after step {n}" for n in shown)
    return (
        f"The state variable {variable!r} of {name} ({layer.neuron.name}) ran away: its magnitude "
        f"is {course}, for inputs up to {x.abs().max():.2g}. Check the neuron's options and "
        "equations for a decay or feedback above 1."
    )


def _magnitudes(state: State) -> dict[str, float]:
    """Each variable's largest absolute value, with NaN counted as infinite."""
    return {
        name: float(value.float().abs().max().nan_to_num(math.inf, math.inf))
        for name, value in state.items()
        if name != "t"
    }
