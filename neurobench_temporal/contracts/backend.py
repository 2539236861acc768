"""The contract of a backend."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from torch import Tensor
from torch.nn import functional

from ..base.memory import FLOAT_BYTES
from ..plugin.component import Component
from .handles import SpikingLayer
from .moments import mean_and_covariance
from .state import State


@dataclass(frozen=True)
class LayerCall:
    """One call of a layer, as `Backend.run_layer` gets it: first state, signals and first step."""

    layer: SpikingLayer
    state: State
    signals: Mapping[str, Tensor]
    """Each [T or 1, B or 1, N] or [T or 1, B or 1, N, K]."""
    start: int
    """The index of the first step."""
    taps: Tensor | None = None
    """Those of the recurrent synapses, if they have delays."""


@dataclass(frozen=True)
class Pool:
    """A weighted sum of one layer's output over time."""

    layer: int
    weights: Tensor
    """[T, B]"""


class Dropped(NamedTuple):
    """One draw of dropout: the values under `keep` are multiplied by `scale`, and the rest by 0."""

    keep: Tensor
    """Booleans [T or 1, B, N]"""
    scale: float


class StepDecoder(NamedTuple):
    """Logits at every step: y[t] = decay · y[t−1] + (1 − decay) · (s[t] @ weight.T + bias)."""

    weight: Tensor
    bias: Tensor
    decay: Tensor
    """[classes]"""


@dataclass(frozen=True)
class Stack:
    """Layers in a row on x [T, B, features], of which only `pools` and `decoder` are wanted."""

    calls: Sequence[LayerCall]
    x: Tensor
    lengths: Tensor | None
    """Each sample's steps. Past them, pools have no weight, and logits may be any finite number."""
    pools: Sequence[Pool]
    dropped: Mapping[int, Dropped] = field(default_factory=dict)
    """The dropout after the layers with these numbers. Pools and the decoder come after it."""
    decoder: StepDecoder | None = None
    """It reads the last layer."""


@dataclass(frozen=True)
class CrossEntropyHead:
    """The batch's mean cross-entropy of the logits `pooled @ weight.T + bias`."""

    weight: Tensor
    bias: Tensor
    """[B, classes]"""
    targets: Tensor
    label_smoothing: float


class Backend(Component, ABC):
    """Base of backends: runs a layer's time loop exactly as `layer.step` defines it, or refuses."""

    kind = "backend"
    priority: ClassVar[int] = -1
    """`auto` takes the highest that does not refuse. The plain loop, which never does, has 0."""
    device_type: ClassVar[str | None] = None
    """The only kind of device that `auto` tries it on, such as "cuda". None for all."""
    replayable: ClassVar[bool] = False
    """True if a step may be recorded. On a GPU, all its work is on PyTorch's current stream. On
    the CPU, its stacks pass all but PyTorch's operators to `compiler.in_each_replay`."""
    records: ClassVar[bool] = False
    """True if its final state has `recorded.NAME` [T, B, ...] for each of `layer.recorded`."""

    def unavailable(self) -> str | None:
        """Return why this backend cannot run on this machine, or None."""
        return None

    def refusal(self, layer: SpikingLayer, x: Tensor) -> str | None:
        """Return why this backend cannot run the layer on the device and dtype of `x`, or None.

        Unless `x` is empty, its first two sizes are the steps and the batch.
        """
        return None

    @abstractmethod
    def run_layer(self, call: LayerCall, x: Tensor) -> tuple[Tensor, State]:
        """Return the spikes [T, B, N] and the final state, both differentiable.

        If `call.layer.fuses_input`, `x` has yet to pass the input synapses; else it is the current.
        """

    def linear(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """x · weightᵀ + bias, for synapses outside the time loop. `x` often holds spikes."""
        return functional.linear(x, weight, bias)

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        stride: Sequence[int],
        padding: Sequence[int],
    ) -> Tensor:
        """`conv2d` without dilation or groups, for `ConvSynapses`. `x` often holds spikes."""
        return functional.conv2d(x, weight, bias, stride, padding)

    def prefers_current(self, layer: SpikingLayer, shape: Sequence[int]) -> bool:
        """Whether, for [steps, batch], the input synapses should run in `linear`, not the loop."""
        return False

    def source(self, layer: SpikingLayer) -> str | None:
        """Return the code generated for this layer, for `--show-kernels`, or None."""
        return None

    def activation_bytes(self, layer: SpikingLayer, steps: int, batch: int) -> int:
        """A lower bound on the memory that training this layer takes."""
        return FLOAT_BYTES * steps * batch * layer.spec.size * (len(layer.initial_state(1)) + 2)


class StackBackend(Backend):
    """A backend that can also take each sample through all layers, storing nothing per batch.

    Running a `Stack` adds to the `activity` of each layer that has one.
    """

    @abstractmethod
    def pool_stack(self, stack: Stack) -> Sequence[Tensor]:
        """Return each pool [B, N], and then any decoder's logits [T, B, C], differentiable."""

    @abstractmethod
    def backward_pooled(self, stack: Stack, head: CrossEntropyHead) -> Tensor:
        """Back-propagate the loss of the only pool into `.grad`, and return that loss."""

    @abstractmethod
    def backward_steps(self, stack: Stack, targets: Tensor, label_smoothing: float) -> Tensor:
        """The same for the mean cross-entropy of the decoder's logits, with targets [T, B]."""

    def stack_covariance(self, calls: Sequence[LayerCall], x: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and covariance of the last layer's output over steps and samples."""
        for call in calls:
            x, _ = self.run_layer(call, x)
        return mean_and_covariance(x)

    def stack_bytes(self, layers: Sequence[SpikingLayer], steps: int, batch: int) -> int:
        """A lower bound on the memory that training a stack takes."""
        return sum(self.activation_bytes(layer, steps, 1) for layer in layers)
