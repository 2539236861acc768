"""A layer of spiking neurons: the one definition of a step, which every backend runs."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..base.blame import blaming
from ..base.devices import made_on
from ..base.errors import UserError, unknown
from ..base.precision import autocast_dtype
from ..base.torch_private import has_hooks, has_no_values, outside_dynamo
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
from .compiled import Handle
from .currents import delayed_current, input_current, step_current
from .endings import at_own_ends, recorded_names, without_padding
from .forms import Form
from .history import GAIN, checked_taps, resized
from .placement import SCALE, SHIFT, InputPlace, recording
from .standalone import call_alone
from .step_numbers import step_numbers
from .step_results import as_declared, as_stored, declared_value, next_state
from .synapses import Linear, is_dense, make_synapses, require_synapses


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

    unwatched = (
        *("activity", "backend", "backend_used", "programs", "variable_types"),
        *("form", "forward", "handle"),
    )
    """Bookkeeping on which no compiled step depends."""
    recorded: tuple[str, ...] = ()
    """The variables that a backend must return at every step. It gets a proxy that names them."""
    form: Form | None = None
    """How the user's tensors are laid out. None in a run's network, which calls `run` directly."""

    def __init__(self, spec: LayerSpec, methods: Methods, form: Form | None = None) -> None:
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
        # PyTorch's quantisation passes over subclasses of its linear module.
        make = make_synapses if form is None else nn.Linear
        require_synapses(max(spec.in_features or 1, spec.size * spec.recurrent), self.width)
        self.input = (
            make(spec.in_features, self.width, bias=neuron.input_bias) if spec.in_features else None
        )
        self.recurrent = (
            make(spec.size, self.width, bias=neuron.recurrent_bias) if spec.recurrent else None
        )
        with torch.no_grad():
            neuron.init_synapses(self.input, self.recurrent)
        self.delayed: str | None = None
        """Which synapses have delays: "input", "recurrent" or None."""
        self.synapses = self._add_delays(methods.synapses) if methods.synapses else None
        self.beside_the_neuron = (*TRACES, HISTORY) if self.delayed else TRACES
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
        if form is not None:
            self.form, self.handle = form, Handle(self, Handle.variables_of(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if self.form is not None:
            self.handle = Handle(self, self.handle.variables)

    def __prepare_scriptable__(self) -> None:
        raise UserError("torch.jit.script cannot read a spiking layer. Use torch.jit.trace.")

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
        self,
        x: Any,
        state: Mapping[str, Tensor] | None = None,
        lengths: Tensor | Sequence[int] | None = None,
        record: bool | str | Sequence[str] = False,
    ) -> Any:
        """Return the spikes and the final state, for a sequence, a packed one or a single step.

        Steps past `lengths` [B] give no spikes, and each sample's state is that at its own end.
        `record` names variables, or is True for all. A third result then has them at every step.
        """
        if self.form is not None:
            return call_alone(self, x, state, lengths, record)
        if record:
            raise UserError("To record the layers of a run's network, use model.record(x).")
        return outside_dynamo(SpikingLayer.run, self, x, state, lengths)

    def run(
        self,
        x: Tensor,
        state: Mapping[str, Tensor] | None = None,
        lengths: Tensor | None = None,
        record: bool | tuple[str, ...] = False,
    ) -> tuple[Tensor, State]:
        """`forward` on x [T, B, features], with each record in the state as `recorded.NAME`.

        In a run's network, where nothing reads past `lengths`, the neurons run on to the end.
        """
        if (mixed := autocast_dtype(x.device)) == x.dtype:
            x = x.float()
        call = self.begin(x, state)
        first, mask = call.state, padding_mask(lengths, len(x))
        stops = mask is not None and self.form is not None
        if mask is not None and stops:
            x = without_padding(x, mask)
        names = recorded_names(self, first, record)
        needed = recorded_names(self, first, True) if stops else names
        looped, backend, _ = chosen = plan_layer(recording(self, needed), x)
        chosen.announce()
        loop_input, fed_state, outside = x, first, {}
        if not looped.fuses_input:
            loop_input, fed_state = self.feed(x, first, call.start, mask, backend.linear)
            if self.delayed == "input":
                outside[HISTORY] = fed_state.pop(HISTORY)
        if looped is not self or fed_state is not first:
            call = replace(call, layer=looped, state=fed_state)
        with torch.autocast(x.device.type, enabled=False) if mixed else nullcontext():
            spikes, final = backend.run_layer(call, loop_input.to(x.dtype))
        if self.activity is not None:
            self.activity.input.count(x, mask)
            self.activity.output.count(spikes, mask)
        final = State(final, **outside)
        if lengths is not None and stops:
            spikes, final = at_own_ends(self, first, x, spikes, final, lengths, names)
        end: Any = call.start + len(x)
        final.t = end if isinstance(end, Tensor) else torch.tensor(end)
        return spikes, final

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
        start: Any = given.pop("t", 0)
        start = start if has_no_values() else int(start)  # A recorded graph cannot read a tensor.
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
        steps, batch = len(t), initial.s.shape[0]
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
        return input_current(self, x, state, linear)

    def step(
        self,
        x: Tensor,
        state: State,
        signals: Mapping[str, Tensor],
        *,
        through_input: bool = False,
        through_norm: bool = False,
        equations: Callable[[Tensor, State], Any] | None = None,
        taps: Tensor | None = None,
    ) -> State:
        """Take one time step, and return the new state; its `s` is the output.

        `x` is the current, or with `through_input` what enters the input synapses, which
        `through_norm` follows with the normalization.
        `signals` has this step's row [B, N] of each signal, and of the time index `t`.
        `equations` is a backend's equivalent of `neuron.step`. `taps`, from the call, saves
        computing them at each step.
        """
        neuron, types = self.neuron, self.variable_types
        traces = {name: state[name] for name in self.beside_the_neuron if name in state}
        seen = {name: self._carry(name, state, signals) for name in state if name not in traces}
        current = x
        if through_input:
            current = step_current(self, "input", x, traces)
            if through_norm and self.norm is not None:
                current = self.norm.each_step(current.flatten(1)).view(current.shape)
        if SCALE in signals:
            current = current * signals[SCALE] + signals[SHIFT]
        if self.delayed == "recurrent":
            current = current + delayed_current(self, seen["s"], traces, signals, taps)
        elif self.recurrent is not None:
            current = current + step_current(self, "recurrent", seen["s"], traces)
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
