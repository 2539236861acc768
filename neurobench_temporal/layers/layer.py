"""A layer of spiking neurons: the one definition of a step, which every backend runs."""

import functools
import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..base.blame import blaming
from ..base.devices import made_on
from ..base.errors import UserError, unknown
from ..contracts.backend import Backend, LayerCall
from ..contracts.combinations import (
    check_combination,
    check_trace_decay,
    has_stage,
    whole_sequence_method,
)
from ..contracts.neuron import LayerSpec, Neuron
from ..contracts.normalization import Normalization
from ..contracts.rule import LearningRule
from ..contracts.state import TRACES, State
from ..contracts.surrogate import Surrogate
from ..data.batches import padding_mask
from ..plugin.component import Choice
from .activity import Activity
from .backend_choice import AUTO, choose_backend
from .step_numbers import step_numbers
from .step_results import as_complex, as_pairs, declared_value, next_state
from .synapses import Linear, advance_trace, make_synapses, require_synapses, transmit

SCALE, SHIFT = "folded.scale", "folded.shift"
InputPlace = Literal["folded", "outside"]


@dataclass(frozen=True)
class Methods:
    """The methods that a spiking layer is made of."""

    neuron: Choice[Neuron]
    surrogate: Choice[Surrogate]
    rule: Choice[LearningRule]
    normalization: Choice[Normalization] | None = None
    backend: str = AUTO


class SpikingLayer(nn.Module):
    """`spikes, state = layer(x)` for x [T, B, features]; `layer(x, state)` carries on."""

    _input_place: InputPlace | None = None

    def __init__(self, spec: LayerSpec, methods: Methods) -> None:
        super().__init__()
        check_combination(methods.neuron.component, methods.rule.component, spec.recurrent)
        require_synapses(spec.in_features or 1, spec.size)
        self.spec = spec
        with blaming(methods.neuron.component):
            self.neuron = neuron = methods.neuron.create(spec)
        self.surrogate = methods.surrogate.create()
        self.rule = methods.rule.create()
        self.norm = methods.normalization.create(neuron) if methods.normalization else None
        self.current_shape = (spec.size, *([neuron.branch_count] if neuron.branch_count else []))
        self.width = math.prod(self.current_shape)
        self.input = make_synapses(spec.in_features, self.width) if spec.in_features else None
        self.recurrent = (
            make_synapses(spec.size, self.width, bias=neuron.recurrent_bias)
            if spec.recurrent
            else None
        )
        with torch.no_grad():
            neuron.init_synapses(self.input, self.recurrent)
        if "input" in self.rule.traced_synapses and self.input is None:
            raise UserError(f"{self.rule.name} trains the input synapses: pass in_features.")
        if self.rule.traced_synapses and self.rule.trace_decay is None:
            check_trace_decay(type(neuron), type(self.rule))
        self.backend: str | type[Backend] = methods.backend
        self.backend_used: str | None = None
        self.activity: Activity | None = None
        self._complex_variables: tuple[str, ...] = ()

    def forward(
        self, x: Tensor, state: Mapping[str, Tensor] | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, State]:
        device = x.device.type
        mixed = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        if mixed and x.dtype == torch.get_autocast_dtype(device):
            x = x.float()
        call, backend = self.begin(x, state), choose_backend(self, x)
        mask = padding_mask(lengths, len(x))
        looped, loop_input = self, x
        if self.fuses_input and backend.prefers_current(self, x.shape[:2]):
            looped = self.with_input("outside")
        if not looped.fuses_input:
            loop_input, fed_state = self.feed(x, call.state, call.start, mask, backend.linear)
            call = LayerCall(looped, fed_state, call.signals, call.start)
        with torch.autocast(device, enabled=False) if mixed else nullcontext():
            spikes, final = backend.run_layer(call, loop_input.to(x.dtype))
        if self.activity is not None:
            self.activity.input.count(x, mask)
            self.activity.output.count(spikes, mask)
        return spikes, State(final, t=torch.tensor(call.start + len(x)))

    @property
    def fuses_input(self) -> bool:
        """Whether the input synapses can run inside the time loop."""
        if self._input_place is not None:
            return self.is_folded
        return self.input is not None and self.norm is None and not has_stage(type(self.neuron))

    @property
    def is_folded(self) -> bool:
        """Whether signals stand in for its batch norm."""
        return self._input_place == "folded"

    def with_input(self, place: InputPlace) -> Self:
        """A view that shares all with this layer. It is kept, since programs are kept by layer."""
        views = vars(self).setdefault("_views", {})
        if place not in views:
            views[place] = object.__new__(type(self))
        # A `forward` among the attributes is a passing wrapper, such as the energy counter's.
        shared = {k: v for k, v in vars(self).items() if k not in ("_views", "forward")}
        vars(views[place]).update(shared, _input_place=place)
        return views[place]

    @property
    def streams(self) -> bool:
        """Whether a sequence gives the same result in pieces as whole."""
        norm = None if self.norm is None else type(self.norm)
        return whole_sequence_method(type(self.neuron), norm) is None

    def begin(self, x: Tensor, state: Mapping[str, Tensor] | None = None) -> LayerCall:
        """Check the arguments of a call, and fill in its state and signals."""
        features = self.spec.in_features or self.width
        if x.dim() != 3 or x.shape[2] != features or x.numel() == 0 or not x.is_floating_point():
            raise UserError(
                f"Expected floats of shape [steps, batch, {features}], "
                f"found {x.dtype} of shape {list(x.shape)}."
            )
        return self.plan(len(x), x.shape[1], state, x)

    def plan(
        self, steps: int, batch: int, state: Mapping[str, Tensor] | None, like: Tensor
    ) -> LayerCall:
        """The call for an input of this size, with the device and dtype of `like`."""
        initial = self.initial_state(batch, like)
        given = dict(state or {}) if self.neuron.carries_state else {}
        start = int(given.pop("t", 0))
        for name, value in given.items():
            if name not in initial:
                raise unknown("state variable", name, initial)
            if value.shape != initial[name].shape:
                raise UserError(
                    f"State {name!r} has shape {list(value.shape)}; "
                    f"this input needs {list(initial[name].shape)}."
                )
        t = step_numbers(start, steps, like.device)
        with made_on(like.device), blaming(type(self.neuron), type(self.surrogate)):
            signals = {
                **self.neuron.signals(t, batch),
                **self.surrogate.signals(t, batch, self.spec.size),
            }
        if self.is_folded:
            signals |= dict.fromkeys((SCALE, SHIFT), like.new_ones(1, 1, *self.current_shape))
        if not self.rule.keeps_state:
            signals |= {f"initial.{name}": value[None] for name, value in initial.items()}
        signals = {
            name: self._signal(name, v, steps, batch).to(like) for name, v in signals.items()
        }
        carried = State(initial | {name: value.to(like) for name, value in given.items()})
        return LayerCall(self, carried, signals, start)

    def initial_state(self, batch: int, like: Tensor | None = None) -> State:
        like = torch.empty(0) if like is None else like
        state = State()
        with made_on(like.device), blaming(type(self.neuron)):
            declared = {"s": 0.0, **self.neuron.initial_state(batch)}
        for name, value in declared.items():
            state[name] = declared_value(self.neuron, name, value, batch, like)
        self._complex_variables = tuple(name for name in state if state[name].is_complex())
        state.update({name: as_pairs(state[name]) for name in self._complex_variables})
        for name in self.rule.traced_synapses:
            if (synapses := getattr(self, name)) is not None:
                state[f"{name}_trace"] = like.new_zeros(batch, synapses.in_features)
        return state

    def feed(
        self,
        x: Tensor,
        state: State,
        start: int = 0,
        mask: Tensor | None = None,
        linear: Linear = functional.linear,
    ) -> tuple[Tensor, State]:
        """The feed-forward current of a whole sequence, and the state that the loop starts from."""
        current = x
        if self.input is not None:
            traces = None
            if "input_trace" in state:
                history, decay = [state.input_trace], self._trace_decay()
                for row in x:
                    history.append(advance_trace(history[-1], row, decay))
                traces, state = torch.stack(history[1:]), State(state, input_trace=history[-1])
            weight = self.neuron.input_weight(self.input.weight)
            current = transmit(x, weight, self.input.bias, traces, linear).to(x.dtype)
        if self.is_folded:
            return current.unflatten(-1, self.current_shape), state
        if self.norm is not None:
            current = self.norm(current, step_numbers(start, len(x), x.device), mask)
        return self.neuron.prepare(current.unflatten(-1, self.current_shape), state, mask)

    def step(
        self, x: Tensor, state: State, signals: Mapping[str, Tensor], *, through_input: bool = False
    ) -> State:
        """The state after one step; its `s` is the output.

        `x` is the current, or with `through_input` what enters the input synapses.
        `signals` has this step's row [B, N] of each signal, and of the time index `t`.
        """
        traces = {name: state[name] for name in TRACES if name in state}
        seen = State(
            {name: self._carry(name, state, signals) for name in state if name not in traces}
        )
        current = self._transmit("input", x, traces) if through_input else x
        if self.is_folded:
            current = current * signals[SCALE] + signals[SHIFT]
        if self.recurrent is not None:
            current = current + self._transmit("recurrent", seen.s, traces)
        vars(self.neuron)["spike"] = functools.partial(self.surrogate, signals=signals)
        seen.update({name: as_complex(seen[name]) for name in self._complex_variables})
        try:
            with blaming(type(self.neuron), type(self.surrogate)):
                returned = self.neuron.step(current, State(signals, **seen))
        finally:
            del vars(self.neuron)["spike"]
        return State(next_state(self.neuron, returned, seen), **traces)

    def _carry(self, name: str, state: State, signals: Mapping[str, Tensor]) -> Tensor:
        if not self.rule.keeps_state:
            return signals[f"initial.{name}"]
        value, t = state[name], signals["t"]
        return self.rule.carry(value, t if value.dim() == 2 else t[..., None])

    def _transmit(self, name: str, x: Tensor, traces: dict[str, Tensor]) -> Tensor:
        synapses: nn.Linear = getattr(self, name)
        weight = getattr(self.neuron, f"{name}_weight")(synapses.weight)
        bias, trace = synapses.bias, traces.get(f"{name}_trace")
        if trace is not None:
            trace = traces[f"{name}_trace"] = advance_trace(trace, x, self._trace_decay())
        if not (count := self.neuron.branch_count):
            return transmit(x, weight, bias, trace)
        # One product per branch gives kernels rows of neurons, not interleaved branches.
        branches = [
            transmit(x, weight[k::count], None if bias is None else bias[k::count], trace)
            for k in range(count)
        ]
        return torch.stack(branches, -1)

    def _trace_decay(self) -> Any:
        return self.neuron.trace_decay() if self.rule.trace_decay is None else self.rule.trace_decay

    def _signal(self, name: str, value: Tensor, steps: int, batch: int) -> Tensor:
        value = value[(None,) * (3 - value.dim())]
        full = (steps, batch, self.spec.size)
        if any(found not in (1, size) for found, size in zip(value.shape, full, strict=False)):
            raise UserError(
                f"Signal {name!r} of shape {list(value.shape)} does not fit {list(full)}."
            )
        if value.stride(1) == 0:
            value = value[:, :1]
        return value.expand(-1, -1, self.spec.size, *value.shape[3:])
