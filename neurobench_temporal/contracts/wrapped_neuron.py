"""A module that keeps its own state, as SpikingJelly's and snnTorch's neurons do, as a plugin."""

import copy
from abc import abstractmethod
from collections import deque
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..base.errors import UserError
from .neuron import Neuron
from .state import State

_PROBE_STEPS, _PROBE_BATCH = 4, 2
_GROWING = (list, deque)


class WrappedNeuron(Neuron):
    """Base of neurons that wrap a stateful module, such as SpikingJelly's or snnTorch's.

    Define `make_node`. Whatever a step of the node changes becomes the plugin's state. The node
    gets the layer's surrogate, and keeps its own rule for a tie at the threshold.
    """

    spike_attributes: ClassVar[tuple[str, ...]] = ("surrogate_function", "spike_grad")
    """Where a node may keep its spike function."""

    @abstractmethod
    def make_node(self) -> nn.Module:
        """A new module that maps one step's current [B, N] to spikes, or to (spikes, ...)."""

    def build(self) -> None:
        self.node = self.make_node()
        if not isinstance(self.node, nn.Module):
            raise UserError(f"{self.name}: make_node must return a module, not {self.node!r}.")
        self._fires_at_zero = self._take_spike_functions()
        probe = torch.linspace(-1, 3, _PROBE_STEPS * _PROBE_BATCH * self.size)
        with torch.no_grad():
            self._hidden = self._find_hidden(probe.view(_PROBE_STEPS, _PROBE_BATCH, self.size))

    def initial_state(self, batch: int) -> dict[str, float | Tensor]:
        found = _attributes(self.node)
        return {name: _first_value(found[path]) for name, path in self._hidden.items()}

    def step(self, current: Tensor, state: State) -> tuple[Tensor, State]:
        def fire_at_zero(z: Tensor) -> Tensor:
            return self.spike(torch.where(z == 0, z + torch.finfo(z.dtype).tiny, z))

        lent: dict[str, Any] = {
            path: _SpikeFunction(fire_at_zero if at_zero else self.spike)
            for path, at_zero in self._fires_at_zero.items()
        }
        # Clones, since a node may work in place.
        lent |= {path: state[name].clone() for name, path in self._hidden.items()}
        spikes, after = _visit(self.node, lent, current.clone())
        return spikes, State({name: after[path] for name, path in self._hidden.items()})

    def _take_spike_functions(self) -> dict[str, bool]:
        """Make each a plain attribute, which a step can replace, and see whether it fires at 0."""
        found = {}
        module: Any
        for prefix, module in list(self.node.named_modules()):
            if getattr(module, "step_mode", "s") != "s":
                try:
                    module.step_mode = "s"
                except ValueError:
                    raise UserError(f"{self.name}: the node cannot take single steps.") from None
            for name in self.spike_attributes:
                if (function := getattr(module, name, None)) is not None:
                    delattr(module, name)
                    vars(module)[name] = function
                    found[_path(prefix, name)] = function(torch.tensor([-0.01, 0, 0.01])).tolist()
        if not found or any(values not in ([0, 0, 1], [0, 1, 1]) for values in found.values()):
            raise UserError(
                f"{self.name}: the layer's surrogate must replace the node's step function, and "
                f"there is none in {' or '.join(self.spike_attributes)}. Set spike_attributes."
            )
        return {path: values[1] == 1 for path, values in found.items()}

    def _find_hidden(self, probe: Tensor) -> dict[str, str]:
        """The path in the node of each state variable, found by running copies of it."""
        free, held = copy.deepcopy(self.node), copy.deepcopy(self.node)
        before: dict[str, Any] = {
            k: v.copy() if isinstance(v, _GROWING) else v for k, v in _attributes(free).items()
        }
        try:
            with torch.random.fork_rng([]):
                for current in probe:
                    free(current.clone())
        except Exception as error:
            raise UserError(
                f"{self.name}: the node fails on a step of shape [batch, {self.size}]: "
                f"{type(error).__name__}: {error}"
            ) from error
        after = _attributes(free)
        changed = [path for path, value in before.items() if _differs(value, after[path])]
        for path in changed:
            starts = isinstance(before[path], int | float | Tensor)
            if not (starts and getattr(after[path], "shape", None) == probe.shape[1:]):
                raise self._cannot_hold(path)

        values = {p: torch.zeros_like(probe[0]) + _first_value(before[p]) for p in changed}
        with torch.random.fork_rng([]):
            for current in probe:
                _, found = _visit(held, values, current.clone())
                values = {path: found[path] for path in changed}
        for path, value in after.items():  # State that the first step creates shows only here.
            if isinstance(value, Tensor) and not value.nan_to_num().equal(found[path].nan_to_num()):
                raise self._cannot_hold(path)
        names = (path.replace(".", "_") for path in changed)
        return {f"{n}_" if n in ("s", "t") else n: p for n, p in zip(names, changed, strict=True)}

    def _cannot_hold(self, path: str) -> UserError:
        return UserError(
            f"{self.name}: the node's {path!r} cannot be a state variable, which must start as a "
            "number or a tensor and become one value for each neuron and sample. Write the "
            "model as an ntb.Neuron."
        )


class _SpikeFunction:
    spiking = True  # SpikingJelly's nodes ask.

    def __init__(self, function: Any) -> None:
        self.function = function

    def __call__(self, z: Tensor) -> Tensor:
        return self.function(z)


def _path(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


def _attributes(node: nn.Module) -> dict[str, Any]:
    """By path: plain attributes, buffers and SpikingJelly's memories."""
    found: dict[str, Any] = dict(node.named_buffers(remove_duplicate=False))
    for prefix, module in node.named_modules():
        memories: Any = getattr(module, "named_memories", tuple)()
        found |= {_path(prefix, name): value for name, value in (*vars(module).items(), *memories)}
    return found


def _differs(before: Any, after: Any) -> bool:
    return len(before) != len(after) if isinstance(before, _GROWING) else before is not after


def _first_value(value: float | Tensor) -> float | Tensor:
    """snnTorch's state starts as an empty tensor, which stands for zeros."""
    return 0.0 if isinstance(value, Tensor) and not value.numel() else value


def _visit(
    node: nn.Module, values: Mapping[str, Any], current: Tensor
) -> tuple[Tensor, dict[str, Any]]:
    """Take a step with these attributes. Return its spikes and attributes, and leave no trace."""

    def owner(path: str) -> tuple[nn.Module, str]:
        prefix, _, name = path.rpartition(".")
        return node.get_submodule(prefix), name

    plain = {module: dict(vars(module)) for module in node.modules()}
    before = {path: getattr(*owner(path)) for path in values}
    try:
        for path, value in values.items():
            setattr(*owner(path), value)
        output = node(current)
        return output[0] if isinstance(output, tuple) else output, _attributes(node)
    finally:
        for path, value in before.items():
            if isinstance(value, int | float | Tensor):
                setattr(*owner(path), value)
        for module, attributes in plain.items():
            vars(module).clear()
            vars(module).update(attributes)
