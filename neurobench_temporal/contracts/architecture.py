"""The contract of an architecture."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

from ..base.errors import Incompatible
from ..data.batches import Batch
from ..plugin.component import Component
from .handles import Network, SpikingLayer
from .neuron import Neuron, Operations

Readout = Literal["last", "mean", "sum", "softmax-sum", "max", "step-loss"]
Schedule = Literal["constant", "step", "cosine", "one-cycle", "linear", "plateau"]

Batches = Callable[[bool], Iterable[Batch]]
"""Gives the encoded training batches anew: `batches(True)` shuffled, `batches(False)` in order."""

Rate = float | None
"""Spikes per neuron and step, or None for real values."""


@dataclass(frozen=True)
class Blueprint:
    """The sizes and settings of a run, which `Architecture.build` is given."""

    in_features: int
    hidden: tuple[int, ...]
    steps: int
    recurrent: bool
    recurrent_last: bool
    """Whether the last of several layers is recurrent too, in a recurrent network."""
    dropout: float
    """The share of units to drop between hidden layers."""
    spiking_layer: Callable[..., SpikingLayer]
    """`spiking_layer(size, in_features=None, recurrent=False)`, of the run's chosen methods.

    The keyword `max_steps` is for a layer that runs for other than `steps` steps. `neuron` takes a
    class to use in place of the run's, and further keywords are that neuron's options.
    """
    frame: tuple[int, int, int] | None = None
    """Channels, height and width, if the input features are a flattened picture."""
    per_step: bool = False
    """Whether every step has a target, so that no output may depend on a later input."""
    embedded: bool = False
    """Whether the task's encoder has already mapped the input to `in_features`."""
    classes: int = 0
    readout: Readout = "mean"
    forecasts_inputs: bool = False
    """Whether the outputs are the future of every input feature, [horizon × in_features]."""


@dataclass(frozen=True)
class ParameterGroup:
    """Parameters with a learning rate of their own, and no weight decay."""

    parameters: Sequence[nn.Parameter]
    lr: float
    schedule: Schedule | None = None
    """The schedule of that rate; None follows the run's."""


@dataclass(frozen=True)
class Firing:
    """Firing rates on the test split, which `Architecture.energy_formula` is given."""

    input: Rate
    layers: Mapping[SpikingLayer, Rate]
    """The output of each spiking layer."""
    steps: float
    """The mean length of a sequence."""


class CountedModule(nn.Module):
    """A module that declares its work to the energy counter, for operators such as an FFT's.

    Its first argument is [..., features], with one row for each step of each sample.
    """

    state_size = 0
    """The values that it reads and writes back at each step."""

    def synapses(self) -> Tensor | None:
        """The weights [targets, features] that each row passes."""
        return None

    def weights(self) -> Sequence[nn.Parameter]:
        """The parameters to which `synapses` is proportional, for `weight_bits` and `sparsity`."""
        return ()

    def operations(self) -> Operations:
        """Return the operations for each row, besides those of `synapses`."""
        return Operations(0, 0)


class Architecture(Component, nn.Module, ABC):
    """Base of architectures: the body of a network, between the task's input and its readout.

    Define `build` and `forward`. `chain`, `last_output` and `streams` are optional shortcuts. A
    subclass that replaces a method loses those of its parent until it declares them again.
    """

    kind = "architecture"
    uses: ClassVar[tuple[str, ...]] = ("neuron", "synapses", "normalization", "surrogate", "rule")
    """The kinds of method that mean something here. Choosing one of another kind is refused."""
    streams: ClassVar[bool] = False
    """True if its state lets a sequence run in chunks, with the same result as whole."""
    default_methods: ClassVar[Mapping[str, str]] = {}
    """By kind, the methods that it has unless the user chooses others."""
    default_options: ClassVar[Mapping[str, Any]] = {}
    """Options of its methods, as `method.option`, that are part of this model."""
    training_keys: ClassVar[Mapping[str, Any]] = {}
    """Training keys, such as `hidden`, that replace those of a task made for another network."""
    takes_recurrent: ClassVar[bool] = True
    """False if it has one form only, so that `--recurrent` is refused."""
    feeds_currents: ClassVar[bool] = False
    """True if it has spiking layers without input synapses, which give a neuron one current."""
    has_readout: ClassVar[bool] = False
    """True if its module `readout` gives the logits, so that the task adds no decoder."""
    solves: ClassVar[bool] = False
    """True if `solve` takes the place of the first epoch, which is then the only one by default."""
    out_features: int
    receptive_field: int | None = None
    """The most steps that one output can depend on, if there is a limit."""

    def __init__(self, blueprint: Blueprint, **options: Any) -> None:
        super().__init__(**options)
        self.build(blueprint)

    @abstractmethod
    def build(self, blueprint: Blueprint) -> None:
        """Create the modules, and set `out_features`."""

    @abstractmethod
    def forward(self, x: Tensor, state: Any, lengths: Tensor | None) -> tuple[Tensor, Any]:
        """Map [T, B, in_features] to [T, B, out_features]. `state` is None at the start."""

    def last_output(self, x: Tensor) -> Tensor:
        """The last step [B, out_features] of `forward` on unpadded x, if that takes less work."""
        return self(x, None, None)[0][-1]

    def chain(self) -> Sequence[nn.Module] | None:
        """The layers, if `forward` only runs them in turn. A backend may then fuse them all.

        An `ntb.Dropout` or `ntb.LockedDropout` may follow a layer.
        """
        return None

    def kept_floats(self, steps: int) -> int:
        """A lower bound on the values that training keeps for a sample, spiking layers aside."""
        return 0

    def kept_for_last(self, steps: int) -> int:
        """A lower bound on all the values that `last_output` keeps for a sample."""
        return 0

    def init_decoder(self, decoder: nn.Linear) -> None:
        """Replace the decoder's initial weights, in place. Not called if the task embeds."""

    def solve(self, network: Network, batches: Batches) -> None:
        """Compute the weights of this body and of `network.decoder` from labelled data, in place.

        It runs without gradients, on a task with one target for a sequence, and under the depth
        and the readout of `training_keys`. A second call must not build on the first.
        """

    def parameter_groups(self, lr: float) -> Sequence[ParameterGroup]:
        """The parameters that do not learn at the run's rate `lr`."""
        return ()

    def energy_formula(self, firing: Firing) -> Iterable[tuple[float, Rate]] | None:
        """The published cost of the hidden layers for one step, if there is one.

        A term (n, rate) is n × rate accumulates, or n multiply-accumulates if the rate is None.
        """
        return None

    @classmethod
    def check(cls, neuron: type[Neuron] | None, recurrent: bool) -> None:
        """Raise `Incompatible` if this architecture has no form with that neuron or recurrence."""
        if recurrent and not cls.takes_recurrent:
            raise Incompatible(f"{cls.name} has one form only, so recurrent does not apply.")
        if cls.feeds_currents and neuron and neuron.branch_count is not Neuron.branch_count:
            raise Incompatible(
                f"{cls.name} gives each neuron one current, and {neuron.name} needs several."
            )
