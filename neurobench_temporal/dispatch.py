"""Choosing the backend that runs a layer."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from torch import Tensor

from .contracts.backend import Backend
from .errors import UserError
from .own_kernels import with_own_kernel
from .registry import installed, logger

if TYPE_CHECKING:
    from .layer import SpikingLayer

AUTO = "auto"


@functools.cache
def candidates(name: str) -> list[Backend]:
    """The backends that a name allows, fastest first."""
    if name == AUTO:
        backends = [backend() for backend in installed().of_kind("backend").values()]
        usable = [b for b in backends if b.priority >= 0 and b.unavailable() is None]
        return sorted(usable, key=lambda backend: -backend.priority)
    backend = installed().find(name, "backend")()
    if reason := backend.unavailable():
        raise UserError(f"The {name} backend cannot run here: {reason}.")
    return [backend]


def choose_backend(layer: SpikingLayer, x: Tensor) -> Backend:
    """The fastest allowed backend that takes the layer, which then records it."""
    refusals = []
    for backend in candidates(layer.backend):
        backend = with_own_kernel(backend, layer, x)
        if reason := backend.refusal(layer, x):
            refusals.append(f"the {backend.name} backend cannot run {layer.neuron.name}: {reason}")
            continue
        if refusals and backend.priority == 0:
            _say_once(f"Using the plain loop, which is slow, as {'; '.join(refusals)}.")
        layer.backend_used = backend.name
        return backend
    raise UserError(f"Refused, as {'; '.join(refusals)}. Choose the backend {AUTO!r}.")


@functools.cache
def _say_once(message: str) -> None:
    logger.warning("%s", message)
