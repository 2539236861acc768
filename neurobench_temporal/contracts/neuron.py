"""The contract of a neuron model."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from ..base.errors import UserError
from ..plugin.component import Component, option
from .implementations import Kernel, LibraryNode
from .shortcuts import lapse
from .state import State


@dataclass(frozen=True)
class LayerSpec:
    """The shape of a neuron's layer and facts of its network; a neuron has it as `self.spec`."""

    size: int
    in_features: int | None = None
    recurrent: bool = False
    max_steps: int | None = None
    widest: int = 0
    """The size of the network's largest spiking layer."""
    shared: dict[str, nn.Parameter] = field(default_factory=dict)
    """One dictionary for all layers of a network, for the parameters that they share."""

    def require_max_steps(self, method: str) -> int:
        """Return `max_steps`, or raise a `UserError` that says that `method` needs it."""
        if self.max_steps is None:
            raise UserError(f"{method} has parameters for each step: pass max_steps.")
        return self.max_steps


class Operations(NamedTuple):
    """Counts of multiply-accumulates and of accumulates, which the energy model prices."""

    macs: float
    acs: float


class _Firing(threading.local):
    def __init__(self) -> None:
        self.function: Callable[[Tensor], Tensor] | None = None


firing = _Firing()
"""Holds the spike function of the layer whose step is running in this thread."""


class Neuron(Component, nn.Module, ABC):
    """A neuron model: parameters, an initial state and the equations of one step.

    `initial_state` and `step` are all that most models define:

        def initial_state(self, batch):
            return {"v": 0.0}

        def step(self, current, state):
            v = 0.9 * state.v * (1 - state.s) + current
            return self.spike(v - 1), ntb.State(v=v)
    """

    kind = "neuron"
    stepwise: ClassVar[bool] = True
    """False for a model that is parallel over time: it allows no recurrence and no online rule."""
    carries_state: ClassVar[bool] = True
    """False if every call starts from the initial state, whatever state it is given."""
    input_bias: bool = True
    recurrent_bias: bool = True
    """Whether these synapses have a bias. `build` may set either from the options."""
    default_methods: ClassVar[Mapping[str, str]] = {}
    """As `{"surrogate": name}`, the surrogate that it has unless the user chooses another."""
    surrogate_defaults: ClassVar[Mapping[str, Any]] = {}
    """Options of the surrogate that are part of this model, unless the user sets them."""

    def __init__(self, spec: LayerSpec, **options: Any) -> None:
        super().__init__(**options)
        self.spec = spec
        self.size = spec.size
        self.build()

    def build(self) -> None:
        """Create parameters and buffers. The layer has `self.size` neurons."""

    @abstractmethod
    def initial_state(self, batch: int) -> Mapping[str, complex | Tensor]:
        """Each state variable's first value: a number, or a tensor [N], [B, N] or [B, N, K]."""

    @abstractmethod
    def step(self, current: Tensor, state: State) -> tuple[Tensor, Mapping[str, Tensor]]:
        """Return the spikes [B, N] and the new state, changing nothing in place.

        Besides the model's own variables, `state` has `s`, the last spikes; `t`, the index of this
        step; and this step's row of each signal.
        """

    def spike(self, z: Tensor) -> Tensor:
        """For use in `step`: 1 where z is positive, else 0, with the surrogate's gradient."""
        if firing.function is None:
            raise UserError("self.spike can be called only within a neuron's step.")
        return firing.function(z)

    def forward(self, current: Tensor, state: State) -> tuple[Tensor, Mapping[str, Tensor]]:
        return self.step(current, state)  # So that a module hook sees each step.

    def signals(self, t: Tensor, batch: int) -> Mapping[str, Tensor]:
        """Values known in advance for the steps `t` [T], each broadcastable to [T, B, N].

        For parameters indexed by time, and for noise.
        """
        return {}

    def prepare(self, current: Tensor, state: State, mask: Tensor | None) -> tuple[Tensor, State]:
        """Work on the feed-forward current of the whole sequence [T, B, N] before the loop.

        `mask` [T, B] is False on padding, or None if there is none.
        """
        return current, state

    @property
    def branch_count(self) -> int | None:
        """K, if each neuron has K input currents; `step` then gets [B, N, K]."""
        return None

    def init_synapses(self, input: nn.Linear | None, recurrent: nn.Linear | None) -> None:
        """Replace PyTorch's initial weights, in place. Row n·K + k feeds branch k of neuron n."""

    def input_weight(self, weight: Tensor) -> Tensor:
        """The input weights as the equations use them, masked for instance."""
        return weight

    def recurrent_weight(self, weight: Tensor) -> Tensor:
        """The recurrent weights as the equations use them."""
        return weight

    def unused_parameters(self) -> int:
        """How many stored weights a mask rules out, so that they do not count as parameters."""
        return 0

    def trace_decay(self) -> float | Tensor | None:
        """The one decay that a rule's presynaptic traces take by default, if the model has one."""
        return None

    def operations(self, rate: float) -> Operations | None:
        """Work per neuron and step at this firing rate, without synapses. None if not known."""
        return None

    def implementations(self) -> Mapping[str, LibraryNode | Kernel]:
        """By backend, a library's node or a kernel that equals `step` with the present options."""
        return {}

    def implementation(self, backend: str) -> LibraryNode | Kernel | None:
        """This backend's entry of `implementations`, unless a subclass has changed the model."""
        return None if lapse(self, "implementations") else self.implementations().get(backend)

    def nir_node(self, dt: float) -> Any:
        """The NIR node that gives these spikes under forward Euler, if there is one.

        Raise a `UserError` with the reason if only some options have one.
        """
        return None


class ResettingNeuron(Neuron):
    """Base of neurons with a reset. It adds the option `detach_reset`: use `self.resetting(s)`."""

    detach_reset: bool = option(False, "Let no gradient through the spike that resets")

    def resetting(self, spikes: Tensor) -> Tensor:
        """Return the spikes for the reset term: detached from the gradient if `detach_reset`."""
        return spikes.detach() if self.detach_reset else spikes
