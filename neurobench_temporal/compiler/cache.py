"""Keeps each layer's program for as long as what it was traced from stays the same."""

from __future__ import annotations

import weakref
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .ir import Unsupported
from .program import Program
from .trace import layer_tensors, trace_step

if TYPE_CHECKING:
    from ..layers.layer import SpikingLayer

_KEPT_PER_LAYER = 4
_MODULE_INTERNALS = frozenset(vars(nn.Module())) - {"training"}
_programs: weakref.WeakKeyDictionary[nn.Module, dict[Any, Program | str]]
_programs = weakref.WeakKeyDictionary()


def compile_layer(layer: SpikingLayer, device: torch.device) -> Program:
    """The layer's program. Raises `Unsupported` if it has none."""
    programs = _programs.setdefault(layer, {})
    key = (device, _fingerprint(layer))
    if key not in programs:
        if len(programs) == _KEPT_PER_LAYER:
            del programs[next(iter(programs))]
        try:
            programs[key] = Program(trace_step(layer, device), layer.spec.size, device)
        except Unsupported as error:
            programs[key] = str(error)
    program = programs[key]
    if isinstance(program, str):
        raise Unsupported(program)
    return program


def _fingerprint(layer: SpikingLayer) -> Any:
    """The attributes that a trace bakes in, so that setting `neuron.threshold` takes effect."""
    attributes = tuple(
        (type(module), *(_value(v) for k, v in vars(module).items() if k not in _MODULE_INTERNALS))
        for module in layer.modules()
        if module is not layer
    )
    return attributes, tuple((name, t.shape) for name, t in layer_tensors(layer).items())


def _value(value: Any) -> Any:
    if isinstance(value, int | float | str):
        return value
    if isinstance(value, dict):
        return _value(list(value.items()))
    if isinstance(value, list | tuple):
        return tuple(map(_value, value))
    return (id(value), value._version) if isinstance(value, Tensor) else id(value)
