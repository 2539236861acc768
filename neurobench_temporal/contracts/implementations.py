"""Equivalents of a neuron's `step` that it can offer to a backend."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .backend import LayerCall
from .handles import SpikingLayer
from .state import State
from .surrogate import Surrogate


@dataclass(frozen=True)
class LibraryNode:
    """A library's neuron class that computes the plugin's `step`.

    The node is made anew for each call and fires as `self.spike` does. The plugin keeps the
    parameters and the state, so checkpoints do not depend on the backend.
    """

    node: str | Callable[..., nn.Module]
    """The class, or its name in the library's module of neurons."""
    arguments: Mapping[str, Any]
    """For its constructor."""
    enter: Callable[[State, Tensor], Mapping[str, Any]]
    """From the state and the steps `t` [T] to come: the node's hidden state and parameters."""
    leave: Callable[[Any, Tensor], Mapping[str, Tensor]]
    """From the node and the currents [T, B, N] of those steps: the plugin's state, without `s`."""
    leaves_early: bool = False
    """Call `leave` before the node's last step, for a state that the node's reset destroys."""
    images: bool = False
    """The node takes [T, B, N, 1, 1]."""


@dataclass(frozen=True)
class Kernel:
    """A plugin's own time loop, for the layers that `is_plain_scan` accepts."""

    run: Callable[[LayerCall, Tensor], tuple[Tensor, Mapping[str, Tensor]]]
    """From the call and the current [T, B, N], with any strides: the spikes and the final state."""
    device: str
    """The type of device that it runs on, such as "cpu" or "cuda"."""
    dtype: torch.dtype = torch.float32


def is_plain_scan(layer: SpikingLayer) -> bool:
    """Whether the time loop is the neuron's step alone, with a spike of 0 or 1 at z > 0."""
    binary = all(
        getattr(type(layer.surrogate), method) is getattr(Surrogate, method)
        for method in ("value", "signals", "forward")
    )
    return binary and not (layer.spec.recurrent or layer.rule.alters_time())
