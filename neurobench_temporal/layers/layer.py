"""A layer of spiking neurons: the one definition of a step, which every backend runs."""

import functools
import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..base.blame import blaming
from ..base.devices import made_on
from ..base.errors import UserError, unknown
from ..base.torch_private import has_hooks
from ..contracts.backend import Backend, LayerCall
from ..contracts.combinations import (
    check_combination,
    check_synapses,
    check_trace_decay,
    has_stage,
    whole_sequence_method,
)
from ..contracts.neuron import LayerSpec, Neuron, firing
from ..contracts.normalization import Normalization
from ..contracts.rule import LearningRule
from ..contracts.shortcuts import lapse
from ..contracts.state import HISTORY, TRACES, State
from ..contracts.surrogate import Surrogate
from ..contracts.synapse_model import SynapseModel
from ..data.batches import padding_mask
from ..plugin.component import Choice
from .activity import Activity
from .backend_choice import AUTO, plan_layer
from .history import ARRIVING, GAIN, advanced, checked_taps, filtered, resized
from .placement import SCALE, SHIFT, InputPlace
from .step_numbers import step_numbers
from .step_results import as_declared, as_stored, declared_value, next_state
from .synapses import (
    Linear,
    RedirectedProduct,
    advance_trace,
    is_dense,
    make_synapses,
    require_synapses,
    transmit,
)


@dataclass(frozen=True)
class Methods:
    """The methods that a spiking layer is made of."""

    neuron: Choice[Neuron]
    surrogate: Choice[Surrogate]
    rule: Choice[LearningRule]
    normalization: Choice[Normalization] | None = None
    backend: str = AUTO
    synapses: Choice[SynapseModel] | None = None


class _LocalCache(dict[Any, Any]):
    """A dictionary that is empty in any copy or pickle of its owner."""

    def __reduce__(self) -> Any:
        return type(self), ()


class SpikingLayer(nn.Module):
    """A layer of spiking neurons with its synapses. `ntb.spiking_layer` makes one.

    `spikes, state = layer(x)` maps x [T, B, features] to spikes [T, B, size], and
    `layer(x, state)` carries on from there. `backend` names what may run the time loop, and
    `backend_used` what last did.
    """

    unwatched = ("activity", "backend", "backend_used", "programs", "variable_types", "forward")
    """Bookkeeping on which no compiled step depends."""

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
        self.input = (
            make_synapses(spec.in_features, self.width, bias=neuron.input_bias)
            if spec.in_features
            else None
        )
        self.recurrent = (
            make_synapses(spec.size, self.width, bias=neuron.recurrent_bias)
            if spec.recurrent
            else None
        )
        with torch.no_grad():
            neuron.init_synapses(self.input, self.recurrent)
        self.delayed: str | None = None
        """Which synapses have delays: "input", "recurrent" or None."""
        self.synapses = self._add_delays(methods.synapses) if methods.synapses else None
        self._beside_the_neuron = (*TRACES, HISTORY) if self.delayed else TRACES
        if "input" in self.rule.traced_synapses and self.input is None:
            raise UserError(f"{self.rule.name} trains the input synapses: pass in_features.")
        if self.rule.traced_synapses and self.rule.trace_decay is None:
            check_trace_decay(type(neuron), type(self.rule))
        self.backend: str | type[Backend] = methods.backend
        self.backend_used: str | None = None
        self.activity: Activity | None = None
        self.variable_types: dict[str, torch.dtype] = {}
        self.programs = _LocalCache()
        self.step_observer: Callable[[Tensor, State], None] | None = None

    def _add_delays(self, choice: Choice[SynapseModel]) -> SynapseModel | None:
        part = choice.component.acts_on
        if (weights := getattr(self, part)) is None:
            return None
        check_synapses(choice.component, type(self.rule), recurrent=True, has_input=True)
        with blaming(choice.component):
            model = choice.create(weights.in_features, self.width)
            with torch.no_grad():
                model.init_weight(weights.weight)
        self.delayed, weights.bias = part, weights.bias if model.bias else None
        return model

    def taps(self) -> Tensor:
        """The taps of the layer's synapses with delays, as `SynapseModel.taps` describes them."""
        assert self.synapses is not None
        return checked_taps(self.synapses)

    def forward(
        self, x: Tensor, state: Mapping[str, Tensor] | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, State]:
        """Return the spikes and the final state. Steps past `lengths` [B] are padding."""
        device = x.device.type
        mixed = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        if mixed and x.dtype == torch.get_autocast_dtype(device):
            x = x.float()
        call = self.begin(x, state)
        looped, backend, _ = chosen = plan_layer(self, x)
        chosen.announce()
        mask, loop_input = padding_mask(lengths, len(x)), x
        outside = {}
        if not looped.fuses_input:
            loop_input, fed_state = self.feed(x, call.state, call.start, mask, backend.linear)
            if self.delayed == "input":
                outside[HISTORY] = fed_state.pop(HISTORY)
            call = replace(call, layer=looped, state=fed_state)
        with torch.autocast(device, enabled=False) if mixed else nullcontext():
            spikes, final = backend.run_layer(call, loop_input.to(x.dtype))
        if self.activity is not None:
            self.activity.input.count(x, mask)
            self.activity.output.count(spikes, mask)
        return spikes, State(final, **outside, t=torch.tensor(call.start + len(x)))

    @property
    def fuses_input(self) -> bool:
        """Whether the input synapses run inside the time loop: nothing must come in between."""
        if self.delayed == "input":
            return False
        return self.norm is None and is_dense(self.input) and not has_stage(type(self.neuron))

    @property
    def input_place(self) -> InputPlace:
        """Where the input synapses run unless a plan moves them."""
        return "loop" if self.fuses_input else "outside"

    @property
    def streams(self) -> bool:
        """Whether its methods declare that a sequence gives the same result in chunks as whole."""
        if self.norm is not None and (self.norm.spans_time or lapse(self.norm, "spans_time")):
            return False
        return whole_sequence_method(type(self.neuron), None) is None

    def begin(self, x: Tensor, state: Mapping[str, Tensor] | None = None) -> LayerCall:
        """Check the shape of an input, and return the call for it."""
        self.check_input(x)
        return self.plan(len(x), x.shape[1], state, x)

    def check_input(self, x: Tensor) -> None:
        """Raise a `UserError` unless x is floats [T, B, features]."""
        features = self.spec.in_features or self.width
        if x.dim() != 3 or x.shape[2] != features or x.numel() == 0 or not x.is_floating_point():
            raise UserError(
                f"Expected floats of shape [steps, batch, {features}], "
                f"found {x.dtype} of shape {list(x.shape)}."
            )

    def plan(
        self, steps: int, batch: int, state: Mapping[str, Tensor] | None, like: Tensor
    ) -> LayerCall:
        """Fill in the state and signals of a call, with the device and dtype of `like`."""
        initial = self.initial_state(batch, like)
        given = dict(state or {}) if self.neuron.carries_state else {}
        start = int(given.pop("t", 0))
        if self.delayed and HISTORY in given:
            given[HISTORY] = resized(given[HISTORY], initial[HISTORY])
        for name, value in given.items():
            if name not in initial:
                raise unknown("state variable", name, initial)
            if value.shape != initial[name].shape:
                raise UserError(
                    f"State {name!r} has shape {list(value.shape)}; "
                    f"this input needs {list(initial[name].shape)}."
                )
        signals, taps = self.signals(step_numbers(start, steps, like.device), initial, like)
        carried = State(initial | {name: value.to(like) for name, value in given.items()})
        return LayerCall(self, carried, signals, start, taps)

    def signals(
        self, t: Tensor, initial: State, like: Tensor
    ) -> tuple[dict[str, Tensor], Tensor | None]:
        """What the loop reads at the steps `t` besides the state: signals, and recurrent taps."""
        steps, batch = len(t), len(initial.s)
        with made_on(like.device), blaming(type(self.neuron), type(self.surrogate)):
            signals = {
                **self.neuron.signals(t, batch),
                **self.surrogate.signals(t, batch, self.spec.size),
            }
        taps = None
        if self.synapses is not None and self.delayed == "recurrent":
            with made_on(like.device), blaming(type(self.synapses)):
                taps, gain = self.taps().to(like), self.synapses.gain(batch)
            signals[GAIN] = like.new_ones(()) if gain is None else gain
        if not self.rule.keeps_state:
            signals |= {f"initial.{name}": value[None] for name, value in initial.items()}
        signals = {
            name: self._signal(name, v, steps, batch).to(like) for name, v in signals.items()
        }
        return signals, taps

    def initial_state(self, batch: int, like: Tensor | None = None) -> State:
        """The state before the first step, as floats with the device and dtype of `like`."""
        like = torch.empty(0) if like is None else like
        state = State()
        with made_on(like.device), blaming(type(self.neuron)):
            declared = {"s": 0.0, **self.neuron.initial_state(batch)}
        for name, value in declared.items():
            state[name] = declared_value(self.neuron, name, value, batch, like)
        self.variable_types.update({name: value.dtype for name, value in state.items()})
        state.update({name: as_stored(value, like) for name, value in state.items()})
        sources = {
            "input": self.spec.in_features,
            "recurrent": self.spec.recurrent * self.spec.size,
        }
        for name in filter(sources.get, self.rule.traced_synapses):
            state[f"{name}_trace"] = like.new_zeros(batch, sources[name] or 0)
        if self.synapses is not None:
            if HISTORY in state:
                raise UserError(
                    f"{self.neuron.name} has a variable {HISTORY!r}, where {self.synapses.name} "
                    "keeps past spikes. Rename the variable."
                )
            past = like.new_zeros(len(self.taps()) - 1, self.synapses.sources)
            state[HISTORY] = past.expand(batch, -1, -1)
        return state

    def feed(
        self,
        x: Tensor,
        state: State,
        start: int | Tensor = 0,
        mask: Tensor | None = None,
        linear: Linear = functional.linear,
    ) -> tuple[Tensor, State]:
        """The feed-forward current of a whole sequence, and the state that the loop starts from."""
        current, state = self.input_current(x, state, linear)
        if self.norm is not None:
            current = self.norm(current, step_numbers(start, len(x), x.device), mask)
        return self.neuron.prepare(current.unflatten(-1, self.current_shape), state, mask)

    def input_current(
        self, x: Tensor, state: State, linear: Linear = functional.linear
    ) -> tuple[Tensor, State]:
        """The output [T, B, width] of the input synapses, and the state with their trace."""
        if self.input is None:
            return x, state
        if self.delayed == "input":
            past = state[HISTORY]
            x, state = filtered(x, past, self.taps().to(x)), State(state, history=advanced(past, x))
        traces = None
        if "input_trace" in state:
            history, decay = [state.input_trace], self._trace_decay()
            for row in x:
                history.append(advance_trace(history[-1], row, decay))
            traces, state = torch.stack(history[1:]), State(state, input_trace=history[-1])
        if is_dense(self.input):
            weight = self.neuron.input_weight(self.input.weight)
            return transmit(x, weight, self.input.bias, traces, linear).to(x.dtype), state
        return self._call_synapses("input", x, traces).to(x.dtype), state

    def step(
        self,
        x: Tensor,
        state: State,
        signals: Mapping[str, Tensor],
        *,
        through_input: bool = False,
        equations: Callable[[Tensor, State], Any] | None = None,
        taps: Tensor | None = None,
    ) -> State:
        """Take one time step, and return the new state; its `s` is the output.

        `x` is the current, or with `through_input` what enters the input synapses.
        `signals` has this step's row [B, N] of each signal, and of the time index `t`.
        `equations` is a backend's equivalent of `neuron.step`. `taps`, from the call, saves
        computing them at each step.
        """
        neuron, types = self.neuron, self.variable_types
        traces = {name: state[name] for name in self._beside_the_neuron if name in state}
        seen = {name: self._carry(name, state, signals) for name in state if name not in traces}
        current = x
        if through_input:
            current = self._transmit("input", x, traces)
        if SCALE in signals:
            current = current * signals[SCALE] + signals[SHIFT]
        if self.delayed == "recurrent":
            current = current + self._delayed_current(seen["s"], traces, signals, taps)
        elif self.recurrent is not None:
            current = current + self._transmit("recurrent", seen["s"], traces)
        seen = {name: as_declared(value, types.get(name)) for name, value in seen.items()}
        has_own_hooks = has_hooks(neuron) and type(neuron).forward is Neuron.forward
        equations = equations or (neuron if has_own_hooks else neuron.step)
        outer, firing.function = firing.function, functools.partial(self.surrogate, signals=signals)
        try:
            with blaming(type(neuron), type(self.surrogate)):
                returned = equations(current, State(signals, **seen))
        finally:
            firing.function = outer
        after = State(next_state(neuron, returned, seen), **traces)
        if self.step_observer:
            self.step_observer(x, after)
        return after

    def _carry(self, name: str, state: State, signals: Mapping[str, Tensor]) -> Tensor:
        if not self.rule.keeps_state:
            return signals[f"initial.{name}"]
        value, t = state[name], signals["t"]
        return self.rule.carry(value, t if value.dim() == 2 else t[..., None])

    def _transmit(self, name: str, x: Tensor, traces: dict[str, Tensor]) -> Tensor:
        synapses, trace = getattr(self, name), traces.get(f"{name}_trace")
        if trace is not None:
            trace = traces[f"{name}_trace"] = advance_trace(trace, x, self._trace_decay())
        if not is_dense(synapses):
            return self._call_synapses(name, x, trace).unflatten(-1, self.current_shape)
        weight, bias = getattr(self.neuron, f"{name}_weight")(synapses.weight), synapses.bias
        if not (count := self.neuron.branch_count):
            return transmit(x, weight, bias, trace)
        # One product per branch gives kernels rows of neurons, not interleaved branches.
        branches = [
            transmit(x, weight[k::count], None if bias is None else bias[k::count], trace)
            for k in range(count)
        ]
        return torch.stack(branches, -1)

    def _delayed_current(
        self,
        spikes: Tensor,
        carried: dict[str, Tensor],
        signals: Mapping[str, Tensor],
        taps: Tensor | None,
    ) -> Tensor:
        """The current of recurrent synapses with delays. It advances the history in `carried`."""
        gain = signals[GAIN][..., None] if self.neuron.branch_count else signals[GAIN]
        if ARRIVING in signals:
            return gain * self._transmit("recurrent", signals[ARRIVING], carried)
        taps = self.taps().to(spikes) if taps is None else taps
        past = torch.cat([spikes[:, None], carried[HISTORY]], 1)
        carried[HISTORY] = past[:, :-1]
        if taps.dim() == 2:
            return gain * self._transmit("recurrent", (past * taps).sum(1), carried)
        if self.recurrent is None or not is_dense(self.recurrent):
            raise UserError(
                "A delay for each synapse needs `layer.recurrent` without a hook or a forward "
                "of its own. Use one delay for each source."
            )
        weight = (taps * self.neuron.recurrent_weight(self.recurrent.weight)).transpose(0, 1)
        current = functional.linear(past.flatten(1), weight.flatten(1), self.recurrent.bias)
        return gain * current.unflatten(-1, self.current_shape)

    def _call_synapses(self, name: str, x: Tensor, trace: Tensor | None) -> Tensor:
        """Call a synapse module that has hooks or a `forward` of its own."""
        synapses, weight_of = getattr(self, name), getattr(self.neuron, f"{name}_weight")
        if trace is None and weight_of.__func__ is getattr(Neuron, f"{name}_weight"):
            return synapses(x)
        with RedirectedProduct(name, (self.width, x.shape[-1]), weight_of, trace):
            return synapses(x)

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
