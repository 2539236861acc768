"""A task's encoder, an architecture's body and a readout. `forward` defines the right answer."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..base.precision import Precision, dense_products
from ..contracts.architecture import Architecture, Readout
from ..contracts.shortcuts import lapse
from ..contracts.task import Task
from ..data.batches import Batch
from ..layers.layer import SpikingLayer
from ..layers.synapses import is_dense
from .readout import integrate, pool, time_weights


class NetworkState(NamedTuple):
    """What a network carries from one call to the next."""

    body: Any
    readout: Tensor | None = None


class NoDecoder(nn.Linear):
    """For a body that gives logits itself. Its empty weight still tells the device and dtype."""

    def __init__(self) -> None:
        nn.Module.__init__(self)
        self.register_buffer("weight", torch.empty(0, 0), persistent=False)
        self.in_features = self.out_features = 0
        self.register_parameter("bias", None)

    def forward(self, input: Tensor) -> Tensor:
        return input


class Model(nn.Module):
    """The parts of a `Network`, and the plain way through them."""

    chunk_steps = 80
    """The length of a chunk, where a sequence need not be held whole."""
    switched_off: frozenset[str] = frozenset()
    """Shortcuts that no plan may take, by their names in `StepPlan.declined`."""

    def __init__(
        self,
        task: Task,
        encoder: nn.Module | None,
        body: Architecture,
        decoder: nn.Linear,
        *,
        readout: Readout,
        readout_decay: float,
        rate_penalty: float,
        precision: Precision = "float32",
    ) -> None:
        super().__init__()
        self.task, self.encoder, self.body, self.decoder = task, encoder, body, decoder
        self.readout, self.readout_decay, self.rate_penalty = readout, readout_decay, rate_penalty
        self.precision = precision

    def forward(
        self, inputs: Tensor, state: NetworkState | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, NetworkState]:
        """Return logits [B, classes], or [T, B, classes] on a per-step task, and the state."""
        features, body_state = self.features(inputs, state.body if state else None, lengths)
        if not self.task.per_step:
            weights = self.time_weights(features, lengths)
            if is_dense(self.decoder):
                return self.decode(pool(features, weights), weights), NetworkState(body_state)
            return pool(self.decoder(features), weights), NetworkState(body_state)
        logits = self.decode_steps(features).to(features.dtype)
        if not self.readout_decay:
            return logits, NetworkState(body_state)
        logits = integrate(logits, self.readout_decay, state.readout if state else None)
        return logits, NetworkState(body_state, logits[-1])

    def spiking_layers(self) -> dict[str, SpikingLayer]:
        """Every spiking layer of the body, by its path there."""
        return {n: m for n, m in self.body.named_modules() if isinstance(m, SpikingLayer)}

    def chain(self) -> Sequence[SpikingLayer] | None:
        """The body's `chain`, unless a subclass has changed what the body computes."""
        return None if lapse(self.body, "chain") else self.body.chain()

    def parameter_count(self) -> int:
        """The number of parameters, without weights that a neuron's mask rules out."""
        unused = sum(layer.neuron.unused_parameters() for layer in self.spiking_layers().values())
        return sum(parameter.numel() for parameter in self.parameters()) - unused

    def encode(self, inputs: Tensor) -> Tensor:
        """The body's input [T, B, features]."""
        return inputs if self.encoder is None else self.encoder(inputs)

    def features(self, inputs: Tensor, state: Any, lengths: Tensor | None) -> tuple[Tensor, Any]:
        """The body's output [T, B, out_features] for a batch's inputs, and its state."""
        x = self.encode(inputs)
        with dense_products(self.precision, x.device):
            features, state = self.body(x, state, lengths)
        return features.to(self.decoder.weight.dtype), state

    def time_weights(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        """The weight [T, B] of each step of x in the prediction for a sequence."""
        return time_weights(self.readout, self.readout_decay, x, lengths)

    def decode(self, pooled: Tensor, weights: Tensor) -> Tensor:
        """Logits from features pooled with `weights`: a linear decoder commutes with pooling."""
        if self.body.has_readout:
            return pooled
        return functional.linear(pooled, self.decoder.weight) + self.pooled_bias(weights)

    def pooled_bias(self, weights: Tensor) -> Tensor:
        """The decoder's bias [B, classes], pooled over time."""
        bias = self.decoder.bias
        if bias is None:
            bias = self.decoder.weight.new_zeros(self.decoder.out_features)
        return weights.sum(0)[:, None] * bias

    def decode_steps(self, features: Tensor) -> Tensor:
        """The logits of every step."""
        with dense_products(self.precision, features.device):
            return self.decoder(features)

    def rate_weights(self, batch: Batch) -> Tensor | None:
        """The weight [T, B] in the loss of a layer's mean output; None without a rate penalty."""
        if not self.rate_penalty:
            return None
        real = time_weights("sum", 0, batch.inputs, batch.lengths)
        return real * (self.rate_penalty / max(1, len(self.spiking_layers())) / real.sum())

    @contextmanager
    def penalties(
        self, weights: Tensor | None, steps: slice = slice(None)
    ) -> Iterator[list[Tensor]]:
        """Collect the rate penalty, for these steps, of each layer that runs in the block."""
        found: list[Tensor] = []

        def collect(_: nn.Module, arguments: Any, output: tuple[Tensor, Any]) -> None:
            assert weights is not None
            own, spikes = weights[steps], output[0]
            if spikes.shape[:2] != own.shape:  # The layer has steps of its own.
                even = time_weights("sum", 0, spikes, arguments[2] if arguments[2:] else None)
                own = even * (own.sum() / even.sum())
            found.append((spikes.mean(-1) * own).sum())

        with ExitStack() as hooks:
            for layer in () if weights is None else self.spiking_layers().values():
                hooks.enter_context(layer.register_forward_hook(collect))
            yield found
