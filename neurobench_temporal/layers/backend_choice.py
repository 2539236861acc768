"""Choosing the backend that runs a layer."""

import functools

from torch import Tensor

from ..base.errors import UserError
from ..contracts.backend import Backend
from ..contracts.handles import SpikingLayer
from ..plugin.registry import installed, logger
from .own_kernels import with_own_kernel

AUTO = "auto"


@functools.cache
def _automatic() -> dict[Backend, str | None]:
    """The backends that `auto` knows, fastest first, and why each cannot run here."""
    classes = [c for c in installed().of_kind("backend").values() if c.priority >= 0]
    backends = [_instance(c) for c in sorted(classes, key=lambda c: -c.priority)]
    return {backend: backend.unavailable() for backend in backends}


@functools.cache
def _instance(backend: type[Backend]) -> Backend:
    return backend()


@functools.cache
def candidates(name: str | type[Backend]) -> list[Backend]:
    """The backends that a name or a class allows, fastest first."""
    if name == AUTO:
        return [backend for backend, reason in _automatic().items() if reason is None]
    backend = _instance(installed().find(name, "backend") if isinstance(name, str) else name)
    if reason := backend.unavailable():
        raise UserError(f"The {backend.name} backend cannot run here: {reason}.")
    return [backend]


def plain_loop() -> Backend:
    """The backend that defines the right answer."""
    return candidates(AUTO)[-1]


def product_backend(name: str | type[Backend], x: Tensor) -> Backend:
    """The fastest allowed backend for the device of `x`."""
    fitting = (b for b in candidates(name) if b.device_type in (None, x.device.type))
    return next(fitting, None) or plain_loop()


def choose_backend(layer: SpikingLayer, x: Tensor) -> Backend:
    """The fastest allowed backend that takes the layer, which then records it."""
    allowed: dict[Backend, str | None] = dict.fromkeys(candidates(layer.backend))
    if layer.backend == AUTO:
        allowed = {b: r for b, r in _automatic().items() if b.device_type in (None, x.device.type)}
    refusals = []
    for general, unavailable in allowed.items():
        backend = with_own_kernel(general, layer, x)
        if unavailable:
            refusals.append(f"the {backend.name} backend cannot run here: {unavailable}")
        elif reason := backend.refusal(layer, x):
            refusals.append(f"the {backend.name} backend cannot run {layer.neuron.name}: {reason}")
        else:
            if layer.backend == AUTO and backend.priority == 0:
                why = "; ".join(refusals) or f"there are no kernels for {x.device.type}"
                _say_once(f"Using the plain loop, which is slow, as {why}.")
            layer.backend_used = backend.name
            return backend
    raise UserError(f"Refused, as {'; '.join(refusals)}. Choose the backend {AUTO!r}.")


@functools.cache
def _say_once(message: str) -> None:
    logger.warning("%s", message)
