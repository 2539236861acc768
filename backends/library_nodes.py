"""The base of backends that run a layer on another library's neuron modules."""

import importlib
import warnings
from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

import neurobench_temporal as ntb

from .torch_loop import TorchLoop


class LibraryBackend(ntb.Backend):
    """Runs the `ntb.LibraryNode` that a neuron declares under this backend's name."""

    records = True
    neurons_module: ClassVar[str]
    spike_attribute: ClassVar[str]

    @abstractmethod
    def advance(self, node: Any, current: Tensor) -> Tensor:
        """The node's spikes for the steps [T, ...], from the state that it holds."""

    def library(self) -> Any:
        return importlib.import_module(self.neurons_module)

    def unavailable(self) -> str | None:
        try:
            with warnings.catch_warnings(action="ignore"):  # Old releases use what is deprecated.
                self.library()
        except (ImportError, OSError, RuntimeError) as error:
            return f'{error}. From a clone of ntb: pip install ".[{self.name}]"'
        return None

    def refusal(self, layer: ntb.SpikingLayer, x: Tensor) -> str | None:
        if x.dtype != torch.float32:
            return f"it takes float32, not {x.dtype}"
        return self.why_no_node(layer)

    def is_native(self, neuron: ntb.Neuron) -> bool:
        """Whether the plugin's step already is a node of this library."""
        return isinstance(neuron, ntb.WrappedNeuron) and any(
            cls.__module__.partition(".")[0] == self.name for cls in type(neuron.node).__mro__
        )

    def why_no_node(self, layer: ntb.SpikingLayer) -> str | None:
        if self.is_native(layer.neuron):
            return None
        declared = layer.neuron.implementation(self.name)
        if not isinstance(declared, ntb.LibraryNode):
            return "the plugin declares no node for it with these options"
        if isinstance(declared.node, str) and not hasattr(self.library(), declared.node):
            return f"the installed release has no {declared.node}"
        if not (layer.neuron.stepwise or ntb.is_plain_scan(layer)):
            return f"its node takes whole sequences, which rules out {layer.surrogate.name}"
        return None

    def make_node(self, layer: ntb.SpikingLayer, x: Tensor) -> tuple[Any, ntb.LibraryNode]:
        declared = layer.neuron.implementation(self.name)
        assert isinstance(declared, ntb.LibraryNode)
        make = declared.node
        make = getattr(self.library(), make) if isinstance(make, str) else make
        # Constructors draw first weights, which must not shift the run's random numbers.
        numpy_state = np.random.get_state()
        with torch.random.fork_rng([]):
            node = make(**declared.arguments).to(x.device)
        np.random.set_state(numpy_state)
        return node, declared

    def run_layer(self, call: ntb.LayerCall, x: Tensor) -> tuple[Tensor, ntb.State]:
        """The plain loop with the node as the neuron's step, so any rule and recurrence apply."""
        neuron = call.layer.neuron
        if self.is_native(neuron):
            return TorchLoop().run_layer(call, x)
        node, declared = self.make_node(call.layer, x)
        times = iter(torch.arange(call.start, call.start + len(x), device=x.device).split(1))

        def step(current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
            spikes, after = self.run_node(node, declared, current[None], state, next(times))
            return spikes[0], after

        def spike(z: Tensor) -> Tensor:
            return neuron.spike(z.reshape(-1, neuron.size)).reshape(z.shape)

        assign(node, {self.spike_attribute: spike})
        return TorchLoop().run_layer(call, x, equations=step)

    def run_node(
        self, node: Any, declared: ntb.LibraryNode, current: Tensor, state: ntb.State, t: Tensor
    ) -> tuple[Tensor, ntb.State]:
        assign(node, declared.enter(state, t))
        fed = current[..., None, None] if declared.images else current
        if declared.leaves_early:
            head = [self.advance(node, fed[:-1])] if len(fed) > 1 else []
            final = declared.leave(node, current)
            spikes = torch.cat([*head, self.advance(node, fed[-1:])])
        else:
            spikes = self.advance(node, fed)
            final = declared.leave(node, current)
        spikes = spikes.reshape(current.shape[:3])
        return spikes, ntb.State(s=spikes[-1], **final)


def assign(node: nn.Module, values: Mapping[str, Any]) -> None:
    """Set attributes that exist. A parameter may become a tensor computed from the plugin's."""
    for name, value in values.items():
        if not hasattr(node, name):
            raise ntb.UserError(f"{type(node).__name__} has no attribute {name!r} to set.")
        if isinstance(getattr(node, name), nn.Parameter | nn.Module):
            delattr(node, name)
        setattr(node, name, value)
