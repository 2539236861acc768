"""The one comparison that holds every fast path to the plain loop."""

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from ..base.devices import isolated
from ..base.snapshot import undoing
from ..base.torch_private import layer_tensors, swapped
from ..contracts.backend import Backend
from ..contracts.state import HISTORY, TRACES
from .backend_choice import Refused, plain_loop
from .layer import SpikingLayer
from .placement import unplaced

TOLERANCE = 1e-4
FAILED_TRIAL = "its kernel failed a trial against the plain loop"
_CANCELLED_SHARE, _ROUNDING = 0.1, 1e-5
_TRIAL_SEEDS = (0, 1, 2)

Outcome = Mapping[str, Tensor]
"""Named results to compare. The names of gradients start with `grad.`."""


def coarse(tensor: Tensor) -> Tensor:
    """Round to multiples of 1/64, whose sums are exact in any order and so flip no spike."""
    return (tensor * 64).round() / 64


@torch.no_grad()
def coarsen_weights(module: nn.Module, gain: float = 2.0) -> None:
    """Scale and round the weights of every linear module, in place."""
    for part in module.modules():
        if isinstance(part, nn.Linear):
            for parameter in part.parameters():
                parameter.copy_(coarse(gain * parameter))


@contextmanager
def on_copies(module: nn.Module) -> Iterator[None]:
    """Run the block on copies of the module's tensors, and undo whatever else it changes."""
    copies = {name: value.detach().clone() for name, value in layer_tensors(module).items()}
    for name, _ in module.named_parameters():
        copies[name].requires_grad_(copies[name].is_floating_point())
    with swapped(module, copies), undoing(module):
        yield


def random_call(
    layer: SpikingLayer, steps: int, batch: int, device: torch.device | str = "cpu"
) -> tuple[Tensor, dict[str, Tensor]]:
    """A random input and a random state for the layer, all of which ask for a gradient."""
    features = layer.spec.in_features or layer.width
    # Transposed, so that no axis has the stride that a kernel might assume.
    x = coarse(torch.randn(features, batch, steps)).to(device).permute(2, 1, 0)
    state = {
        name: coarse(torch.rand(value.shape) if name != "s" else torch.rand(value.shape).round())
        for name, value in layer.initial_state(batch, x).items()
    }
    return x.requires_grad_(), {k: value.to(device).requires_grad_() for k, value in state.items()}


def layer_outcome(
    layer: Any,
    x: Tensor,
    state: Mapping[str, Tensor],
    cuts: Sequence[int] = (),
    run: Callable[..., Any] | None = None,
) -> dict[str, Tensor]:
    """Spikes, final state and every gradient of the layer, or of `run`, split in time at `cuts`."""
    with isolated(x.device, seed=1):
        final, chunks = state, []
        for chunk in x.tensor_split(list(cuts)):
            spikes, final = (run or layer.run)(chunk, final)
            chunks.append(spikes)
    outputs = {"spikes": torch.cat(chunks), **{k: v for k, v in final.items() if k != "t"}}
    weights = torch.Generator().manual_seed(2)
    terms = [
        (value * torch.randn(value.shape, generator=weights).to(value)).sum()
        for name, value in sorted(outputs.items())
        if name not in TRACES
    ]
    sources = {"x": x, **state, **dict(layer.named_parameters())}
    return outputs | gradients(torch.stack(terms).sum(), sources)


def gradients(loss: Tensor, sources: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The gradient of the loss for each source, as `grad.NAME`; zeros where there is none."""
    found: Sequence[Tensor] = [torch.zeros_like(source) for source in sources.values()]
    if loss.requires_grad:
        found = torch.autograd.grad(loss, list(sources.values()), materialize_grads=True)
    return {f"grad.{name}": gradient for name, gradient in zip(sources, found, strict=True)}


def difference(
    found: Outcome, expected: Outcome, tolerance: float = TOLERANCE, *, cancelling: str = "bias"
) -> str | None:
    """Describe the first tensor whose error exceeds `tolerance` times its own largest value.

    A norm or a softmax can cancel a gradient, leaving only the rounding of large terms. So those
    whose names end in `cancelling` are held to a share of the largest gradient, unless they are
    lost altogether. Elements where `expected` is not finite define no answer, and are left out.
    """
    if found.keys() != expected.keys():
        return f"it has {sorted(found)}, not {sorted(expected)}"
    sizes = {name: _largest(value, value) for name, value in expected.items()}
    floor = _CANCELLED_SHARE * max([0, *(s for k, s in sizes.items() if k.startswith("grad."))])
    for name, value in expected.items():
        if found[name].shape != value.shape:
            return f"{name} has shape {list(found[name].shape)}, not {list(value.shape)}"
        size, error = sizes[name], _largest(found[name] - value, value)
        may_cancel = name.startswith("grad.") and name.endswith(cancelling)
        is_lost = size > _ROUNDING * floor and not found[name].any()
        if not error <= tolerance * max(size, floor if may_cancel and not is_lost else 0):
            return f"{name} differs by {error:.3g}, where its largest value is {size:.3g}"
    return None


def _largest(values: Tensor, expected: Tensor) -> float:
    return float(values.detach().abs().where(expected.isfinite(), 0).max()) if values.numel() else 0


def lasting_difference(compare: Callable[[], str | None], device: torch.device) -> str | None:
    """What `compare` finds under each of a few seeds: rounding flips a spike only now and then."""
    for seed in _TRIAL_SEEDS:
        with isolated(device, seed):
            if (found := compare()) is None:
                break
    return found


def disagreement(
    layer: SpikingLayer,
    backend: str | type[Backend],
    device: torch.device | str = "cpu",
    steps: int = 5,
    batch: int = 11,
) -> str | None:
    """Say how a backend differs from the plain loop on a small random input, or return None.

    It compares spikes, final state and every gradient by relative error, and leaves the layer and
    the random generators as they were. A backend that refuses the layer raises a `UserError`.
    """
    kept = {name: getattr(layer, name) for name in ("backend", "backend_used", "activity")}

    def run(chosen: Any, x: Tensor, state: Any) -> Any:
        layer.backend, layer.activity = chosen, None
        return layer.run(x, state)

    try:
        sides = (backend, type(plain_loop()))
        return _compare(layer, run, sides, torch.device(device), (steps, batch), TOLERANCE)
    except Refused as refusal:
        if FAILED_TRIAL not in str(refusal):
            raise
        return refusal.args[0]
    finally:
        vars(layer).update(kept)


def trial(layer: SpikingLayer, backend: Backend, device: torch.device, batch: int) -> str | None:
    """Like `disagreement`, for the time loop alone: no hook, norm or synapse outside it runs."""

    def run(chosen: Backend, x: Tensor, state: Any) -> Any:
        if not layer.fuses_input:
            columns = torch.arange(layer.width, device=device) % x.shape[2]
            x = x[..., columns].unflatten(-1, layer.current_shape)
        call = layer.plan(len(x), x.shape[1], state, x)
        if layer.delayed == "input":
            del call.state[HISTORY]
        return chosen.run_layer(call, x)

    sides, shape = (backend, plain_loop()), (5, min(batch, 11))
    # A fault is gross, while trained weights may magnify rounding.
    return _compare(unplaced(layer), run, sides, device, shape, 10 * TOLERANCE)


def _compare(
    layer: SpikingLayer,
    run: Callable[..., Any],
    sides: Sequence[Any],
    device: torch.device,
    shape: tuple[int, int],
    tolerance: float,
) -> str | None:
    steps, batch = min(shape[0], layer.spec.max_steps or shape[0]), shape[1]

    def outcome(side: Any, x: Tensor, state: Any) -> Outcome:
        with on_copies(layer):
            coarsen_weights(layer)
            return layer_outcome(layer, x, state, run=functools.partial(run, side))

    def compare() -> str | None:
        with undoing(layer):
            x, state = random_call(layer, steps, batch, device)
        found, expected = (outcome(side, x, state) for side in sides)
        return difference(found, expected, tolerance)

    return lasting_difference(compare, device)
