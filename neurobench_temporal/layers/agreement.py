"""The one comparison that holds every fast path to the plain loop."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from ..base.devices import isolated
from ..contracts.state import TRACES
from .backend_choice import plain_loop

if TYPE_CHECKING:
    from ..contracts.backend import Backend
    from .layer import SpikingLayer

TOLERANCE = 1e-4
_CANCELLED = 0.01
_TRIAL_SEEDS = (0, 1)


def coarse(tensor: Tensor) -> Tensor:
    """Sums of such numbers are exact in any order, so rounding cannot flip a spike."""
    return (tensor * 64).round() / 64


@torch.no_grad()
def coarsen_weights(module: nn.Module, gain: float = 2.0) -> None:
    for part in module.modules():
        if isinstance(part, nn.Linear):
            for parameter in part.parameters():
                parameter.copy_(coarse(gain * parameter))


def random_call(
    layer: SpikingLayer, steps: int, batch: int, device: torch.device | str = "cpu"
) -> tuple[Tensor, dict[str, Tensor]]:
    """An input and a state, all of which ask for a gradient."""
    features = layer.spec.in_features or layer.width
    # Transposed, so that no axis has the stride that a kernel might assume.
    x = coarse(torch.randn(features, batch, steps)).to(device).permute(2, 1, 0)
    state = {
        name: coarse(torch.rand(value.shape) if name != "s" else torch.rand(value.shape).round())
        for name, value in layer.initial_state(batch, x).items()
    }
    return x.requires_grad_(), {k: value.to(device).requires_grad_() for k, value in state.items()}


def layer_outcome(
    layer: SpikingLayer, x: Tensor, state: Mapping[str, Tensor], cuts: Sequence[int] = ()
) -> dict[str, Tensor]:
    """Spikes, final state and every gradient, with the sequence split at `cuts`."""
    with isolated(x.device, seed=1):
        final, pieces = state, []
        for piece in x.tensor_split(list(cuts)):
            spikes, final = layer(piece, final)
            pieces.append(spikes)
    outputs = {"spikes": torch.cat(pieces), **{k: v for k, v in final.items() if k != "t"}}
    weights = torch.Generator().manual_seed(2)
    terms = [
        (value * torch.randn(value.shape, generator=weights).to(value)).sum()
        for name, value in sorted(outputs.items())
        if name not in TRACES
    ]
    sources = {"x": x, **state, **dict(layer.named_parameters())}
    return outputs | gradients(torch.stack(terms).sum(), sources)


def gradients(loss: Tensor, sources: Mapping[str, Tensor]) -> dict[str, Tensor]:
    found = torch.autograd.grad(loss, list(sources.values()), materialize_grads=True)
    return {f"grad.{name}": gradient for name, gradient in zip(sources, found, strict=True)}


def difference(
    found: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float = TOLERANCE
) -> str | None:
    """The first tensor that differs by more than `tolerance` times its size, and by how much."""
    if found.keys() != expected.keys():
        return f"it has {sorted(found)}, not {sorted(expected)}"
    sizes = {name: float(value.detach().abs().max()) for name, value in expected.items()}
    # A batch norm cancels the input bias, whose gradient is then only the rounding of large terms.
    floor = _CANCELLED * max((s for k, s in sizes.items() if k.startswith("grad.")), default=0)
    for name, value in expected.items():
        if found[name].shape != value.shape:
            return f"{name} has shape {list(found[name].shape)}, not {list(value.shape)}"
        size, error = sizes[name], float((found[name] - value).detach().abs().max())
        if not error <= tolerance * max(1.0, size, floor if _is_bias_gradient(name) else 0):
            return f"{name} differs by {error:.3g}, where its largest value is {size:.3g}"
    return None


def _is_bias_gradient(name: str) -> bool:
    return name.startswith("grad.") and name.endswith("input.bias")


def disagreement(
    layer: SpikingLayer,
    backend: str | type[Backend],
    device: torch.device | str = "cpu",
    steps: int = 5,
    batch: int = 11,
) -> str | None:
    """How a backend differs from the plain loop on a small random input, or None if it does not.

    It works on a copy, and leaves the layer and the random generators as they were.
    """
    device = torch.device(device)
    steps = min(steps, layer.spec.max_steps or steps)
    with isolated(device):
        twin = copy.deepcopy(layer).requires_grad_()
        # Whatever is watching the layer must not see the trial.
        twin.activity = None
        twin._forward_hooks.clear()
        vars(twin).pop("forward", None)
        coarsen_weights(twin)
        # Rounding can still flip a spike now and then. A fault shows on every input.
        for seed in _TRIAL_SEEDS:
            with isolated(device, seed):
                x, state = random_call(twin, steps, batch, device)
            outcomes = []
            for twin.backend in (backend, type(plain_loop())):
                outcomes.append(layer_outcome(twin, x, state))
            if (found := difference(outcomes[0], outcomes[1])) is None:
                break
    return found
