"""Runs a layer on the weights that PyTorch's pruning, parametrizations and casts define now.

They are computed once, before the time loop, so that the kernels see ordinary float32 synapses.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from ..base.errors import UserError
from ..base.torch_private import (
    has_no_values,
    has_other_hooks,
    layer_tensors,
    module_tree,
    registered,
    swapped,
    weight_hooks,
)
from ..contracts.handles import SpikingLayer
from ..contracts.state import State
from .synapses import Synapses

HALVES = (torch.float16, torch.bfloat16)


def run_on_present_weights(
    layer: SpikingLayer,
    x: Tensor,
    state: Mapping[str, Tensor],
    lengths: Tensor | None,
    record: bool | tuple[str, ...],
) -> tuple[Tensor, State]:
    """`layer.run`, after the checks that a compiled graph cannot make."""
    if lengths is not None and not has_no_values() and ((lengths < 0) | (lengths > len(x))).any():
        raise UserError(
            f"Expected lengths from 0 to the input's {len(x)} steps; "
            f"found {int(lengths.min())} to {int(lengths.max())}."
        )
    if layer.delayed and torch.compiler.is_compiling():
        raise UserError(
            "torch.export cannot take a layer with delays, whose values decide the shape of its "
            "state. Use torch.jit.trace."
        )
    with layer.handle.lock, ExitStack() as stack:
        if halves := {k: v for k, v in layer_tensors(layer).items() if v.dtype in HALVES}:
            stack.enter_context(_in_float32(layer, halves))
        for module in module_tree(layer):
            for hook in weight_hooks(module):
                hook(module, ())
        for name in ("input", "recurrent"):
            if _has_computed_weights(name, getattr(layer, name)):
                stack.enter_context(_as_plain_synapses(layer, name))
        return layer.run(x, state, None if lengths is None else lengths.to(x.device), record)


@contextmanager
def _in_float32(layer: SpikingLayer, halves: Mapping[str, Tensor]) -> Iterator[None]:
    """In 16 bits a slow decay rounds to 1, and a count of steps stops at 256."""
    widened = {name: value.float() for name, value in halves.items()}
    with swapped(layer, widened):
        yield
    for name, _ in layer.named_buffers():
        if name in halves:  # Such as running statistics.
            halves[name].data.copy_(widened[name].detach())


def _has_computed_weights(name: str, module: nn.Module | None) -> bool:
    """Whether the module is a linear one but for how it gets its weights."""
    kind: Any = type(module)
    if kind.__module__.startswith("torch.ao.nn.quantized.modules"):
        raise UserError(
            f"`layer.{name}` is statically quantised, and the neurons need currents as floats. "
            "Use quantize_dynamic, or set the layer's qconfig to None."
        )
    return (
        module is not None
        and bool(weight_hooks(module) or parametrize.is_parametrized(module))
        and kind.forward in (nn.Linear.forward, Synapses.forward)
        and kind.__call__ is nn.Module.__call__
        and not ("forward" in vars(module) or has_other_hooks(module))
    )


@contextmanager
def _as_plain_synapses(layer: SpikingLayer, name: str) -> Iterator[None]:
    # The stand-in is the same module at every call, so the layer keeps its compiled step.
    original, plain = getattr(layer, name), layer.handle.stand_ins[name]
    (children, _, _), (_, parameters, _) = registered(layer), registered(plain)
    parameters.update(weight=original.weight, bias=original.bias)
    children[name] = plain
    try:
        yield
    finally:
        children[name] = original
        parameters.clear()
