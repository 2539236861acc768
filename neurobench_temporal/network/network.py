"""A task's encoder, an architecture's body and a readout, as one model."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from ..base.draws import one_sequence
from ..base.precision import Precision, dense_products
from ..contracts.architecture import Architecture, Readout
from ..contracts.backend import CrossEntropyHead, Pool, Stack, StackBackend
from ..contracts.task import Task
from ..data.batches import Batch, padding_mask
from ..layers.backend_choice import choose_backend
from ..layers.layer import SpikingLayer
from ..plugin.component import describes
from .folding import folded, with_scales
from .readout import integrate, pool, time_weights
from .step_loss import IGNORED, loss_and_gradient

PIECE_STEPS = 80
"""The steps that run at once where a sequence need not be held whole."""


def steps_at_once(device: torch.device) -> int:
    """The same without a gradient to keep. A GPU would run shorter pieces faster than they come."""
    return PIECE_STEPS * (1 if device.type == "cpu" else 5)


class NetworkState(NamedTuple):
    body: Any
    readout: Tensor | None = None


class Stacked(NamedTuple):
    backend: StackBackend
    layers: Sequence[SpikingLayer]


class NoDecoder(nn.Linear):
    """For a body that gives logits itself. Its empty weight still tells the device and dtype."""

    def __init__(self) -> None:
        nn.Module.__init__(self)
        self.register_buffer("weight", torch.empty(0, 0), persistent=False)
        self.in_features = self.out_features = 0
        self.register_parameter("bias", None)

    def forward(self, input: Tensor) -> Tensor:
        return input


class Network(nn.Module):
    """`logits, state = network(inputs)`: [B, classes], or [T, B, classes] on a per-step task."""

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

    def spiking_layers(self) -> dict[str, SpikingLayer]:
        return {n: m for n, m in self.body.named_modules() if isinstance(m, SpikingLayer)}

    def parameter_count(self) -> int:
        unused = sum(layer.neuron.unused_parameters() for layer in self.spiking_layers().values())
        return sum(parameter.numel() for parameter in self.parameters()) - unused

    @property
    def streams(self) -> bool:
        """Whether a sequence gives the same result in pieces as whole."""
        return self.body.streams and all(layer.streams for layer in self.spiking_layers().values())

    def forward(
        self, inputs: Tensor, state: NetworkState | None = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, NetworkState]:
        features, body_state = self.features(inputs, state.body if state else None, lengths)
        if not self.task.per_step:
            weights = self.time_weights(features, lengths)
            return self.decode(pool(features, weights), weights), NetworkState(body_state)
        logits = self._decode_steps(features).to(features.dtype)
        if not self.readout_decay:
            return logits, NetworkState(body_state)
        logits = integrate(logits, self.readout_decay, state.readout if state else None)
        return logits, NetworkState(body_state, logits[-1])

    def features(self, inputs: Tensor, state: Any, lengths: Tensor | None) -> tuple[Tensor, Any]:
        x = self._encode(inputs)
        with dense_products(self.precision, x.device):
            features, state = self.body(x, state, lengths)
        return features.to(self.decoder.weight.dtype), state

    def time_weights(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        return time_weights(self.readout, self.readout_decay, x, lengths)

    def decode(self, pooled: Tensor, weights: Tensor) -> Tensor:
        if self.body.has_readout:
            return pooled
        # The decoder is linear, so pooling its input equals pooling the logits of every step.
        return functional.linear(pooled, self.decoder.weight) + self._bias(weights)

    def predict(
        self, batch: Batch, state: NetworkState | None = None
    ) -> tuple[Tensor, Tensor, NetworkState | None]:
        """Logits [n, classes] and their n targets, without padding, and the state to carry on."""
        if self.task.per_step:
            logits, state = self(batch.inputs, state, batch.lengths)
            if (mask := padding_mask(batch.lengths, len(logits))) is not None:
                return logits[mask], batch.targets[mask], state
            return logits.flatten(0, 1), batch.targets.flatten(0, 1), state
        weights = self.time_weights(batch.inputs, batch.lengths)
        if stacked := self.stacked(batch):
            (pooled,) = stacked.backend.pool_stack(self._stack(stacked, batch, weights))
        elif self.skips_to_last(batch):
            pooled = self._last_features(batch.inputs)
        else:
            pooled = self.pool_in_pieces(batch, weights)
        return self.decode(pooled, weights), batch.targets, None

    def pool_in_pieces(self, batch: Batch, weights: Tensor) -> Tensor:
        """The body's pooled output. Without a gradient to keep, memory does not grow with T."""
        in_pieces = self.streams and not torch.is_grad_enabled()
        size = steps_at_once(weights.device) if in_pieces else len(weights)
        pooled: Any = 0
        state = None
        with one_sequence():
            for steps, piece in batch.pieces(size):
                features, state = self.features(piece.inputs, state, piece.lengths)
                pooled = pooled + pool(features, weights[steps])
        return pooled

    def backward(
        self, batch: Batch, state: NetworkState | None = None
    ) -> tuple[Tensor, NetworkState | None]:
        """Add the gradient of the loss and the rate penalty to `.grad`. Return it and the state."""
        if stacked := self.stacked(batch):
            loss = self._stack_loss(stacked, batch)
        elif self._has_plain_step_loss(batch):
            return self._step_backward(batch, state)
        else:
            with self._batch_penalties(batch) as penalties:
                logits, targets, state = self.predict(batch, state)
            loss = sum(penalties, self.task.loss(logits, targets))
        loss.backward()
        return loss.detach(), state

    def rate_weights(self, batch: Batch) -> Tensor:
        """What a layer's mean output at each step and sample [T, B] adds to the loss."""
        real = time_weights("sum", 0, batch.inputs, batch.lengths)
        return real * (self.rate_penalty / max(1, len(self.spiking_layers())) / real.sum())

    @contextmanager
    def penalties(self, weights: Tensor) -> Iterator[list[Tensor]]:
        """Collect the rate penalty of each layer that runs in the block."""
        found: list[Tensor] = []

        def collect(_: nn.Module, arguments: Any, output: tuple[Tensor, Any]) -> None:
            own, spikes = weights, output[0]
            if spikes.shape[:2] != weights.shape:  # The layer has steps of its own.
                own = time_weights("sum", 0, spikes, arguments[2] if arguments[2:] else None)
                own = own * (weights.sum() / own.sum())
            found.append((spikes.mean(-1) * own).sum())

        with ExitStack() as hooks:
            for layer in self.spiking_layers().values() if self.rate_penalty else ():
                hooks.enter_context(layer.register_forward_hook(collect))
            yield found

    def _batch_penalties(self, batch: Batch) -> AbstractContextManager[list[Tensor]]:
        return self.penalties(self.rate_weights(batch)) if self.rate_penalty else nullcontext([])

    def stacked(self, batch: Batch) -> Stacked | None:
        """What takes the whole body at once, for a batch of this shape and padding, if anything."""
        chain, like = self.body.chain(), self.decoder.weight
        if self.task.per_step or not chain or (layers := folded(chain, batch)) is None:
            return None
        backend, *others = (choose_backend(layer, like) for layer in chain)
        if not isinstance(backend, StackBackend) or any(other is not backend for other in others):
            return None
        if any(a.fuses_input and backend.prefers_current(a, batch.inputs.shape[:2]) for a in chain):
            return None
        if any(a.is_folded and backend.refusal(a, like) for a in layers):
            return None
        return Stacked(backend, layers)

    def skips_to_last(self, batch: Batch) -> bool:
        """Whether only the last step's output is needed, and the body has a shorter way to it."""
        if not describes(type(self.body), "last_output", "forward") or batch.lengths is not None:
            return False
        if self.task.per_step or self.readout != "last" or self.readout_decay:
            return False
        # Firing rates are over all steps.
        layers = self.spiking_layers().values()
        return not any(self.rate_penalty or layer.activity is not None for layer in layers)

    def _last_features(self, inputs: Tensor) -> Tensor:
        x = self._encode(inputs)
        with dense_products(self.precision, x.device):
            return self.body.last_output(x).to(self.decoder.weight.dtype)

    def _encode(self, inputs: Tensor) -> Tensor:
        return inputs if self.encoder is None else self.encoder(inputs)

    def _decode_steps(self, features: Tensor) -> Tensor:
        with dense_products(self.precision, features.device):
            return self.decoder(features)

    @property
    def _has_plain_loss(self) -> bool:
        return type(self.task).loss is Task.loss

    def _has_plain_step_loss(self, batch: Batch) -> bool:
        plain = self._has_plain_loss and not batch.targets.is_floating_point()
        return self.task.per_step and plain and not (self.readout_decay or self.body.has_readout)

    def _step_backward(
        self, batch: Batch, state: NetworkState | None
    ) -> tuple[Tensor, NetworkState]:
        with self._batch_penalties(batch) as penalties:
            features, final = self.features(batch.inputs, state and state.body, batch.lengths)
        targets = batch.targets
        if (mask := padding_mask(batch.lengths, len(targets))) is not None:
            targets = targets.where(mask, IGNORED)
        classes, smoothing = self.decoder.out_features, self.task.label_smoothing
        loss, gradient = loss_and_gradient(
            self._decode_steps, features, targets, classes, smoothing
        )
        if features.requires_grad:  # The body may be frozen.
            sum(penalties, (features * gradient).sum()).backward()
        return sum(penalties, loss).detach(), NetworkState(final)

    def _bias(self, weights: Tensor) -> Tensor:
        bias = self.decoder.bias
        if bias is None:
            bias = self.decoder.weight.new_zeros(self.decoder.out_features)
        return weights.sum(0)[:, None] * bias

    def _stack(
        self, stacked: Stacked, batch: Batch, weights: Tensor, rate_weights: Tensor | None = None
    ) -> Stack:
        x = self._encode(batch.inputs)
        first, *others = stacked.layers
        calls = [first.begin(x), *(layer.plan(len(x), x.shape[1], None, x) for layer in others)]
        calls = with_scales(calls, x, stacked.backend)
        rates = [] if rate_weights is None else [Pool(n, rate_weights) for n in range(len(calls))]
        return Stack(calls, x, batch.lengths, [Pool(len(calls) - 1, weights), *rates])

    def _stack_loss(self, stacked: Stacked, batch: Batch) -> Tensor:
        backend = stacked.backend
        weights = self.time_weights(batch.inputs, batch.lengths)
        rates: list[Tensor] = []
        if self.rate_penalty or not self._has_plain_loss:
            rate_weights = self.rate_weights(batch) if self.rate_penalty else None
            pooled, *rates = backend.pool_stack(self._stack(stacked, batch, weights, rate_weights))
        else:
            bias, smoothing = self._bias(weights).detach(), self.task.label_smoothing
            head = CrossEntropyHead(self.decoder.weight, bias, batch.targets, smoothing)
            pooled = backend.train_stack(self._stack(stacked, batch, weights), head)
        loss = self.task.loss(self.decode(pooled, weights), batch.targets)
        return sum((rate.mean(-1).sum() for rate in rates), loss)
