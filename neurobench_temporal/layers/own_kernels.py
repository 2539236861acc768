"""Runs a neuron's own kernel in place of the backend that it was written for."""

from torch import Tensor

from ..base.errors import UserError
from ..contracts.backend import Backend, LayerCall
from ..contracts.handles import SpikingLayer
from ..contracts.implementations import Kernel, is_plain_scan
from ..contracts.state import State


def with_own_kernel(backend: Backend, layer: SpikingLayer, x: Tensor) -> Backend:
    """The neuron's kernel for this backend, if it has one that fits the layer; else the backend."""
    kernel = layer.neuron.implementation(backend.name)
    if (
        isinstance(kernel, Kernel)
        and (kernel.device, kernel.dtype) == (x.device.type, x.dtype)
        and is_plain_scan(layer)
        and not layer.recorded
        and backend.priority != 0  # The plain loop defines the right answer: nothing replaces it.
    ):
        return _OwnKernel(backend.name, kernel)
    return backend


class _OwnKernel(Backend):
    def __init__(self, name: str, kernel: Kernel) -> None:
        vars(self)["name"] = name
        super().__init__()
        self.kernel = kernel

    def run_layer(self, call: LayerCall, x: Tensor) -> tuple[Tensor, State]:
        layer, state = call.layer, call.state
        if layer.fuses_input:
            x, state = layer.feed(x, state, call.start)
        spikes, variables = self.kernel.run(call, x)
        final = State(s=spikes[-1], **variables)
        found = {name: list(value.shape) for name, value in {"spikes": spikes, **final}.items()}
        expected = {"spikes": [len(x), *state.s.shape]} | {k: [*v.shape] for k, v in state.items()}
        if found != expected:
            raise UserError(
                f"The {self.name} kernel of {layer.neuron.name} returned the shapes {found}; "
                f"expected {expected}."
            )
        return spikes, final
