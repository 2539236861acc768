"""Chooses the backend that runs a layer, and the place of the layer's input synapses."""

import functools
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor

from ..base.errors import UserError
from ..base.torch_private import has_hooks, has_no_values, module_tree
from ..contracts.backend import Backend
from ..contracts.handles import SpikingLayer
from ..plugin.registry import installed, logger
from .own_kernels import with_own_kernel
from .placement import placed, unplaced

AUTO = "auto"


class Refused(UserError):
    """No backend that the user allowed can run a layer. Its arguments are their reasons."""

    def __str__(self) -> str:
        return f"Refused, as {'; '.join(self.args)}. Choose the backend {AUTO!r}."


class LayerPlan(NamedTuple):
    """How one layer runs."""

    layer: SpikingLayer
    """The layer as the backend gets it, with its input synapses in `layer.input_place`."""
    backend: Backend
    declined: Mapping[str, str]
    """Why each faster backend was passed over."""

    def announce(self) -> None:
        """Record the backend on the layer, and warn once if `auto` fell back on the plain loop."""
        layer = unplaced(self.layer)
        layer.backend_used = self.backend.name
        if layer.backend == AUTO and self.backend.priority == 0:
            why = "; ".join(self.declined.values()) or "there are no kernels for this device"
            _say_once(f"Using the plain loop, which is slow, as {why}.")


def plan_layer(layer: SpikingLayer, x: Tensor) -> LayerPlan:
    """The fastest backend that `layer.backend` allows for an input like x [T, B, features]."""
    allowed: dict[Backend, str | None] = dict.fromkeys(candidates(layer.backend))
    if layer.backend == AUTO:
        allowed = {b: r for b, r in _automatic().items() if b.device_type in (None, x.device.type)}
    declined = {}
    for general, unavailable in allowed.items():
        backend = with_own_kernel(general, layer, x)
        moves_out = layer.fuses_input and backend.prefers_current(layer, x.shape[:2])
        looped = placed(layer, "outside") if moves_out else layer
        if unavailable:
            declined[backend.name] = f"the {backend.name} backend cannot run here: {unavailable}"
        elif reason := _ruled_out(backend, layer) or backend.refusal(looped, x):
            declined[backend.name] = (
                f"the {backend.name} backend cannot run {layer.neuron.name}: {reason}"
            )
        else:
            return LayerPlan(looped, backend, declined)
    raise Refused(*declined.values())


def _ruled_out(backend: Backend, layer: SpikingLayer) -> str | None:
    """Why this call needs something that the backend does not declare, or the plain loop."""
    if layer.recorded and not backend.records:
        return "`record` and `lengths` need the state of every step, which it does not return"
    if not backend.priority:
        return None
    if has_no_values():
        return "torch.export, torch.jit.trace and torch.func see only PyTorch's own operators"
    return _hook_in_step(layer)


def _hook_in_step(layer: SpikingLayer) -> str | None:
    for name in ("neuron", "surrogate", "recurrent"):
        for module, path in module_tree(getattr(layer, name)).items():
            # A profiler's global hooks are no reason to refuse a backend that the user has named.
            if has_hooks(module, or_global=layer.backend == AUTO):
                where = f"{name}.{path}" if path else name
                return f"`{where}` has a hook, which must be called at every step"
    return None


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
    """The fastest allowed backend for a matrix product on the device of `x`."""
    fitting = (b for b in candidates(name) if b.device_type in (None, x.device.type))
    return next(fitting, None) or plain_loop()


@functools.cache
def _say_once(message: str) -> None:
    logger.warning("%s", message)
