"""Watching layers at every step."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..contracts.state import HISTORY, State
from ..layers import backend_choice
from ..layers.layer import SpikingLayer

Pieces = dict[str, list[Tensor]]
"""By variable, its tensors in the order of time. Those of a spiking layer have no time axis."""
_CURRENT, _OUTPUT = "input current", "s"


@dataclass(frozen=True)
class Recording:
    """What one layer did at every step, as `model.record` returns it."""

    spikes: Tensor
    """[T, B, N]. Of a module that is no spiking layer, its output."""
    state: State
    """Each of the neuron's variables after every step, [T, B, N] or [T, B, N, K]."""
    gradient_norm: Tensor | None
    """[T]: of the loss by the step's feed-forward current, or by another module's output."""
    state_gradient_norm: State
    """[T] for each variable of the state, and for the spikes `s`."""


def record(
    modules: Mapping[str, nn.Module],
    model: nn.Module,
    loss: Callable[[], Tensor | None],
    gradients: bool,
) -> dict[str, Recording]:
    """Watch `modules` while `loss` runs the model. The model is left as it was."""
    with ExitStack() as stack, torch.set_grad_enabled(gradients):
        for parameter in model.parameters():
            stack.callback(parameter.requires_grad_, parameter.requires_grad)
            parameter.requires_grad_(gradients and parameter.is_floating_point())
        taps = {name: stack.enter_context(_tapped(module)) for name, module in modules.items()}
        value = loss()
        watched = [x for tap in taps.values() for xs in tap.values() for x in xs if x.requires_grad]
        found = {}
        if value is not None and watched:
            derivatives = torch.autograd.grad(value, watched, materialize_grads=True)
            found = dict(zip(map(id, watched), derivatives, strict=True))

    def finish(tap: Pieces) -> Recording:
        join: Any = torch.stack if _CURRENT in tap else torch.cat
        state = State({name: join(xs).detach() for name, xs in tap.items() if name != _CURRENT})
        norms = State()
        for name, xs in tap.items() if gradients else ():
            # In float64, which MPS lacks, since squares of a vanishing gradient underflow.
            gradient = join([found.get(id(x), torch.zeros_like(x)) for x in xs])
            norms[name] = gradient.cpu().double().flatten(1).norm(dim=1)
        main = norms.pop(_CURRENT if _CURRENT in tap else _OUTPUT, None)
        return Recording(state.pop(_OUTPUT), state, main, norms)

    return {name: finish(tap) for name, tap in taps.items() if tap}


@contextmanager
def plain_loop(layer: SpikingLayer) -> Iterator[None]:
    """Run the layer on the backend that calls `layer.step` at every step."""
    before = layer.backend
    layer.backend = backend_choice.plain_loop().name
    try:
        yield
    finally:
        layer.backend = before


@contextmanager
def _tapped(module: nn.Module) -> Iterator[Pieces]:
    pieces: Pieces = defaultdict(list)
    if not isinstance(module, SpikingLayer):

        def keep(_: nn.Module, __: Any, output: Any) -> None:
            pieces[_OUTPUT].append(output[0] if isinstance(output, tuple) else output)

        with module.register_forward_hook(keep):
            yield pieces
        return

    def keep_step(current: Tensor, state: State) -> None:
        for name, value in {_CURRENT: current, **state}.items():
            if not (module.delayed and name == HISTORY):  # It only repeats the spikes.
                pieces[name].append(value)

    module.step_observer = keep_step
    try:
        with plain_loop(module):
            yield pieces
    finally:
        module.step_observer = None
