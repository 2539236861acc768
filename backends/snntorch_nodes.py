"""The snnTorch backend."""

from typing import Any

import torch
from torch import Tensor

import neurobench_temporal as ntb

from .library_nodes import LibraryBackend


class SnnTorch(LibraryBackend):
    """snnTorch's own neurons, step by step, for the plugins that declare one."""

    name = "snntorch"
    citation = "Eshraghian et al., Proceedings of the IEEE 2023"
    neurons_module = "snntorch"
    spike_attribute = "spike_grad"

    def why_no_node(self, layer: ntb.SpikingLayer) -> str | None:
        reason = super().why_no_node(layer)
        return reason or (None if layer.neuron.stepwise else "it runs one step at a time")

    def make_node(self, layer: ntb.SpikingLayer, x: Tensor) -> tuple[Any, ntb.LibraryNode]:
        instances = self.library().SpikingNeuron.instances
        count = len(instances)
        made = super().make_node(layer, x)
        del instances[count:]  # This list would keep every node alive, and its tensors.
        return made

    def advance(self, node: Any, current: Tensor) -> Tensor:
        outputs = map(node, current)
        return torch.stack([out[0] if isinstance(out, tuple) else out for out in outputs])


@ntb.hookimpl
def register_backends(register: ntb.Register) -> None:
    register(SnnTorch)
