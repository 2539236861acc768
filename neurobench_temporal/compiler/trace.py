"""Records a layer's step, and the backward step that PyTorch derives from it, as one graph."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, fx, nn

from ..base.blame import PluginError
from ..base.devices import isolated
from ..contracts.state import State
from .complex_pairs import real_graph
from .decompositions import decompositions
from .ir import Unsupported

if TYPE_CHECKING:
    from ..layers.layer import SpikingLayer

TRACE_BATCH = 3

Slot = tuple[str, str]
"""A role and a name, such as ("state", "v") or ("tensor", "input.weight")."""


@dataclass(frozen=True)
class Trace:
    module: fx.GraphModule
    inputs: dict[Slot, fx.Node]
    """Roles: tensor, input, state, signal, time, state_gradient, output_gradient."""
    examples: dict[Slot, Tensor]
    next_state: dict[str, fx.Node]
    gradients: dict[Slot, fx.Node]
    """The gradient of each input that has one."""


class _Within(nn.Module):
    """Calls a function while `functional_call` has swapped the layer's tensors."""

    def __init__(self, layer: SpikingLayer) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, function: Callable[[], Any]) -> Any:
        return function()


def layer_tensors(layer: nn.Module) -> dict[str, Tensor]:
    return {**dict(layer.named_parameters()), **dict(layer.named_buffers())}


def trace_step(layer: SpikingLayer, device: torch.device) -> Trace:
    with isolated(device):
        examples = _examples(layer, device)
        state_names = [name for role, name in examples if role == "state"]
        learned = {("tensor", name) for name, _ in layer.named_parameters()}
        variables = [s for s in examples if s in learned or s[0] in ("input", "state", "signal")]
        joint = functools.partial(_joint_step, layer, list(examples), variables)
        # A step that fails on real tensors is wrong, and the plain loop would be no way out.
        joint([example.clone() for example in examples.values()])
        try:
            module = _record(joint, list(examples.values()), len(layer_tensors(layer)))
        except Unsupported:
            raise
        except Exception as error:
            raise Unsupported(f"its step cannot be traced: {_cause(error)}") from error
    placeholders = module.graph.find_nodes(op="placeholder")
    outputs: Any = module.graph.output_node().args[0]
    gradients = zip(variables, outputs[len(state_names) :], strict=True)
    return Trace(
        module,
        dict(zip(examples, placeholders, strict=True)),
        examples,
        dict(zip(state_names, outputs, strict=False)),
        {slot: gradient for slot, gradient in gradients if gradient is not None},
    )


def _cause(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0]
    if "data-dependent" in text:
        where = f" ({error.where})" if isinstance(error, PluginError) else ""
        return f"it reads a tensor's value in Python, as `if` and `.item()` do{where}"
    return text


def _examples(layer: SpikingLayer, device: torch.device) -> dict[Slot, Tensor]:
    def rows(*shape: int) -> Tensor:
        return torch.zeros(TRACE_BATCH, *shape, device=device)

    x = rows(layer.spec.in_features or 0) if layer.fuses_input else rows(*layer.current_shape)
    call = layer.plan(1, TRACE_BATCH, None, x)
    examples = {("tensor", name): value.detach() for name, value in layer_tensors(layer).items()}
    examples["input", "x"] = x
    examples["time", ""] = rows(layer.spec.size)
    examples["output_gradient", ""] = rows(layer.spec.size)
    for name, value in call.state.items():
        examples["state", name] = rows(*value.shape[1:])
        examples["state_gradient", name] = rows(*value.shape[1:])
    for name, value in call.signals.items():
        examples["signal", name] = rows(*value.shape[2:])
    return examples


def _joint_step(
    layer: SpikingLayer, slots: list[Slot], variables: list[Slot], tensors: list[Tensor]
) -> list[Tensor | None]:
    given = dict(zip(slots, tensors, strict=True))
    given |= {slot: given[slot].detach().requires_grad_() for slot in variables}

    def of(role: str) -> dict[str, Tensor]:
        return {name: value for (found, name), value in given.items() if found == role}

    def both_ways() -> list[Tensor | None]:
        signals = of("signal") | {"t": given["time", ""]}
        after = layer.step(
            given["input", "x"], State(of("state")), signals, through_input=layer.fuses_input
        )
        incoming = of("state_gradient")
        incoming["s"] = incoming["s"] + given["output_gradient", ""]
        gradients: tuple[Tensor | None, ...] = (None,) * len(variables)
        if names := [name for name, value in after.items() if value.requires_grad]:
            gradients = torch.autograd.grad(
                [after[name] for name in names],
                [given[slot] for slot in variables],
                [incoming[name] for name in names],
                allow_unused=True,
            )
        return [*(after[name] for name in of("state")), *gradients]

    swapped = {f"layer.{name}": value for name, value in of("tensor").items()}
    return torch.func.functional_call(_Within(layer), swapped, both_ways)


def _record(function: Any, tensors: list[Tensor], parameter_count: int) -> fx.GraphModule:
    from torch.fx.experimental.proxy_tensor import make_fx  # Slow to import.

    def record(target: Any) -> fx.GraphModule:
        # Fake tensors have no values, so none can be baked into the graph by accident.
        tracer = make_fx(target, decompositions(), "fake", _allow_non_fake_inputs=True)
        return tracer(tensors)

    module = record(lambda values: function(values))
    if any(_mutates(node) for node in module.graph.nodes):
        module = record(torch.func.functionalize(lambda values: module(values)))
    for node in module.graph.nodes:
        if _mutates(node):
            raise Unsupported("its step changes an argument or a buffer in place")
    if in_pairs := real_graph(module, parameter_count):
        module = record(lambda values: in_pairs(values))
    return module


def _mutates(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable
