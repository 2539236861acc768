"""The SpikingJelly backend, for release 2.x and for 0.0.0.0.14."""

import importlib.metadata
from typing import Any

import torch
from torch import Tensor

import neurobench_temporal as ntb

from ..library_nodes import LibraryBackend, assign
from . import flexsn
from .firing import set_firing

OLD_RELEASE = "0.0.0.0.14"
CPU_CHUNK_STEPS = 32
"""SpikingJelly's loops index the sequence, so the backward pass is quadratic in a call's steps."""


class SpikingJelly(LibraryBackend):
    """SpikingJelly's own multi-step nodes, and its FlexSN for other pointwise neurons."""

    name = "spikingjelly"
    citation = "Fang et al., Science Advances 2023"
    neurons_module = "spikingjelly.activation_based.neuron"
    spike_attribute = "surrogate_function"

    def unavailable(self) -> str | None:
        for found in importlib.metadata.distributions(name=self.name):
            if found.version == OLD_RELEASE or found.version.startswith("2."):
                break
            return f"it needs SpikingJelly 2.x or {OLD_RELEASE}, and {found.version} is installed"
        return super().unavailable()

    def refusal(self, layer: ntb.SpikingLayer, x: Tensor) -> str | None:
        reason = super().refusal(layer, x)
        if layer.recorded and not layer.neuron.stepwise:
            return "its node keeps the state of the last step only"
        if reason is None or layer.recorded or x.dtype != torch.float32:
            return reason
        if not hasattr(self.library(), "FlexSN"):
            return f"{reason}, and FlexSN needs SpikingJelly 2"
        obstacle = flexsn.refusal(layer, x.device)
        return obstacle and f"{reason}, and {obstacle}"

    def run_layer(self, call: ntb.LayerCall, x: Tensor) -> tuple[Tensor, ntb.State]:
        layer, state = call.layer, call.state
        has_node = self.why_no_node(layer) is None
        by_step = layer.recorded or not ntb.is_plain_scan(layer)
        if self.is_native(layer.neuron) or (has_node and by_step):
            return super().run_layer(call, x)
        if layer.fuses_input:
            x, state = layer.feed(x, state, call.start)
        size = len(x) if x.is_cuda or (has_node and not layer.neuron.stepwise) else CPU_CHUNK_STEPS
        if not has_node:
            return flexsn.run(self.library().FlexSN, call, x.float(), state, size)
        node, declared = self.make_node(layer, x)
        set_firing(node, layer.surrogate, x)
        t = torch.arange(call.start, call.start + len(x), device=x.device)
        pieces = []
        for current, steps in zip(x.split(size), t.split(size), strict=True):
            spikes, state = self.run_node(node, declared, current, state, steps)
            pieces.append(spikes)
        return torch.cat(pieces) if len(pieces) > 1 else spikes, state

    def make_node(self, layer: ntb.SpikingLayer, x: Tensor) -> tuple[Any, ntb.LibraryNode]:
        # Left in training mode: in evaluation some nodes ignore their spike function.
        node, declared = super().make_node(layer, x)
        assign(node, {"step_mode": "m"})
        return node, declared

    def advance(self, node: Any, current: Tensor) -> Tensor:
        return node(current)


@ntb.hookimpl
def register_backends(register: ntb.Register) -> None:
    register(SpikingJelly)
