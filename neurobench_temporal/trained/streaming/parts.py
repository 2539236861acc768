"""The parts of a network that have a state, each as a function of named tensors [B, ...]."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from ...compiler.ir import Unsupported
from ...contracts.state import TRACES, State
from ...layers.layer import SpikingLayer
from ...layers.step_numbers import any_step
from ...network.model import Model

Named = dict[str, Any]
Stateful = Callable[[Tensor, Any], tuple[Tensor, Any]]
"""From x [T, B, ...] and a state, which is None at the start, an output and the next state."""
_PROBE_BATCH = 31


class Part(Protocol):
    def initial(self, batch: int) -> Named:
        """The part's entries of the state before the first step."""

    def __call__(self, x: Tensor, state: Named, steps: Tensor) -> Tensor:
        """Map x [T, B, ...], which follows `steps` [B, 1] others. It updates `state`."""


class AsItIs:
    """A function whose state is one entry, of whatever type it chooses."""

    def __init__(self, name: str, function: Stateful) -> None:
        self.name, self.function = name, function

    def initial(self, batch: int) -> Named:
        return {self.name: None}

    def __call__(self, x: Tensor, state: Named, steps: Tensor) -> Tensor:
        y, state[self.name] = self.function(x, state[self.name])
        return y


class Flattened:
    """A function whose state is a nest of tensors, with an entry for each of them.

    `like` is an input for one sample. Raises `Unsupported` for any other state.
    """

    def __init__(self, name: str, function: Stateful, like: Tensor) -> None:
        self.name, self.function = name, function
        sizes = torch.logspace(-1, 2, _PROBE_BATCH).view(-1, *[1] * (like.dim() - 2))
        x = (torch.randn(len(like), _PROBE_BATCH, *like.shape[2:]) * sizes).to(like)
        _, self.nest = function(like, None)
        y, after = function(x, None)
        one, many = _entries(self.nest, name), _entries(after, name)
        later = _entries(function(x, after)[1], name)
        if {k: v.shape for k, v in later.items()} != {k: v.shape for k, v in many.items()}:
            raise Unsupported(f"the state of the {name} changes its shape from step to step")
        self.axes = {key: _batch_axis(key, one[key], many[key]) for key in one}
        self.zeros = {key: torch.zeros_like(value) for key, value in self._flat(self.nest).items()}
        same_y, same = function(x, self._nested(self.initial(_PROBE_BATCH)))
        pairs = zip((y, *many.values()), (same_y, *_entries(same, name).values()), strict=True)
        self.starts_from_zeros = all(torch.equal(*pair) for pair in pairs)

    def initial(self, batch: int) -> Named:
        return {key: value.repeat_interleave(batch, 0) for key, value in self.zeros.items()}

    def __call__(self, x: Tensor, state: Named, steps: Tensor) -> Tensor:
        y, nest = self.function(x, self._nested(state))
        after = self._flat(nest)
        if not self.starts_from_zeros:  # No tensor stands for None, so both calls are made.
            first_y, nest = self.function(x, None)
            y = chosen(steps == 0, first_y.movedim(1, 0), y.movedim(1, 0)).movedim(0, 1)
            after = {k: chosen(steps == 0, v, after[k]) for k, v in self._flat(nest).items()}
        state.update(after)
        return y

    def _flat(self, nest: Any) -> Named:
        return {k: v.movedim(self.axes[k], 0) for k, v in _entries(nest, self.name).items()}

    def _nested(self, state: Named) -> Any:
        return _mapped(self.nest, self.name, lambda key, _: state[key].movedim(0, self.axes[key]))


class SteppedLayer(nn.Module):
    """Stands in for a spiking layer, with no backend and with the step count `t` as a tensor.

    The count restarts after each `window`. `limits` is as for `any_step`.
    """

    def __init__(self, layer: SpikingLayer, window: int | None, limits: dict[str, int]) -> None:
        super().__init__()
        vars(self).update(layer=layer, window=window, limits=limits)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["layer"], name)

    def initial(self, batch: int, like: Tensor) -> State:
        """The first state. Traces are left out, since they act on gradients only."""
        state = self.layer.initial_state(batch, like)
        return State({name: value for name, value in state.items() if name not in TRACES})

    def forward(
        self, x: Tensor, state: Mapping[str, Tensor] | None = None, lengths: None = None
    ) -> tuple[Tensor, State]:
        layer, batch, spikes = self.layer, x.shape[1], []
        initial = self.initial(batch, x)
        now = State(initial, **state or {})
        count = now.pop("t", x.new_zeros(batch, 1, dtype=torch.int64))
        for row in x.split(1):
            t = count % self.window if self.window else count
            index = any_step(t[0], self.limits)
            signals, taps = layer.signals(index, initial, x)
            signals["t"] = t.to(x.dtype).expand(1, batch, layer.spec.size)
            rows = {
                name: value[0].expand(batch, *value.shape[2:]) for name, value in signals.items()
            }
            current, now = layer.feed(row, now, index)
            now, count = layer.step(current[0], now, rows, taps=taps), count + 1
            spikes.append(now.s)
        return torch.stack(spikes), State(now, t=count)


class Chain:
    """Spiking layers, by name, that run in turn and share the network's step count."""

    def __init__(self, layers: Mapping[str, SteppedLayer], like: Tensor) -> None:
        self.layers, self.like = layers, like
        self.variables = {name: tuple(layer.initial(1, like)) for name, layer in layers.items()}

    def initial(self, batch: int) -> Named:
        return {
            f"{name}.{variable}": value
            for name, layer in self.layers.items()
            for variable, value in layer.initial(batch, self.like).items()
        }

    def __call__(self, x: Tensor, state: Named, steps: Tensor) -> Tensor:
        for name, layer in self.layers.items():
            own = {variable: state[f"{name}.{variable}"] for variable in self.variables[name]}
            x, after = layer(x, own | {"t": steps})
            state.update({f"{name}.{variable}": after[variable] for variable in own})
        return x


def plain_chain(network: Model) -> list[str]:
    """The names of the body's layers, if it only runs each of them once, in turn."""
    names = {layer: name for name, layer in network.spiking_layers().items()}
    chain = network.chain() or ()
    return [names[layer] for layer in chain] if len(set(chain)) == len(chain) else []


def with_layers(body: nn.Module, layers: Mapping[str, SteppedLayer]) -> nn.Module:
    """A copy of the body that has these layers in place of its own, and the same weights."""
    kept: dict[int, Any] = {id(tensor): tensor for tensor in (*body.parameters(), *body.buffers())}
    return copy.deepcopy(body, kept | {id(stepped.layer): stepped for stepped in layers.values()})


def chosen(condition: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """The rows of `first` [B, ...] where `condition` [B, 1] holds, and elsewhere of `second`."""
    condition = condition.view(-1, *[1] * (first.dim() - 1))
    if first.dtype == torch.bool:  # ONNX Runtime cannot select among booleans.
        return (condition & first) | (~condition & second)
    return first.where(condition, second)


def _mapped(nest: Any, path: str, convert: Callable[[str, Tensor], Any]) -> Any:
    """The nest with each tensor converted, given its path."""
    if nest is None or isinstance(nest, Tensor):
        return None if nest is None else convert(path, nest)
    if isinstance(nest, dict):
        return type(nest)({k: _mapped(part, f"{path}.{k}", convert) for k, part in nest.items()})
    if isinstance(nest, list | tuple):
        parts = [_mapped(part, f"{path}.{n}", convert) for n, part in enumerate(nest)]
        return getattr(nest, "_make", type(nest))(parts)
    raise Unsupported(f"the state `{path}` is of type {type(nest).__name__}, and must be a tensor")


def _entries(nest: Any, path: str) -> Named:
    found: Named = {}
    _mapped(nest, path, found.__setitem__)
    return found


def _batch_axis(name: str, one: Tensor, many: Tensor) -> int:
    axes = [
        n for n, sizes in enumerate(zip(one.shape, many.shape, strict=False)) if len({*sizes}) > 1
    ]
    if len(axes) != 1 or one.shape[axes[0]] != 1:
        raise Unsupported(f"the state `{name}` has no axis with one entry for each sample")
    return axes[0]
