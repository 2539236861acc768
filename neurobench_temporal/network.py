"""A task's encoder, an architecture's body and a readout, as one model."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .contracts.architecture import Architecture
from .contracts.backend import CrossEntropyHead, Pool, Stack, StackBackend
from .contracts.task import Task
from .data import Batch, Data, padding_mask
from .dispatch import choose_backend
from .layer import SpikingLayer
from .readout import Readout, pool, time_weights


class Network(nn.Module):
    """`logits, state = network(inputs)`: [B, classes], or [T, B, classes] on a per-step task."""

    def __init__(self, task: Task, data: Data, body: Architecture, readout: Readout) -> None:
        super().__init__()
        self.task = task
        self.encoder = task.encoder(data)
        self.body = body
        self.decoder = task.decoder(data, body.out_features, self.encoder)
        self.readout = readout

    def spiking_layers(self) -> dict[str, SpikingLayer]:
        return {n: m for n, m in self.body.named_modules() if isinstance(m, SpikingLayer)}

    def forward(
        self, inputs: Tensor, state: Any = None, lengths: Tensor | None = None
    ) -> tuple[Tensor, Any]:
        features, state = self.body(self._encode(inputs), state, lengths)
        if self.task.per_step:
            return self.decoder(features), state
        weights = time_weights(self.readout, features, lengths)
        return self._decode(pool(features, weights), weights), state

    def predict(self, batch: Batch, state: Any = None) -> tuple[Tensor, Tensor, Any]:
        """Logits [n, classes] and their n targets, without padding, and the state to carry on."""
        if backend := self.stack_backend():
            stack = self._stack(batch)
            logits = self._decode(backend.pool_stack(stack)[0], stack.pools[0].weights)
            return logits, batch.targets, None
        logits, state = self(batch.inputs, state, batch.lengths)
        if not self.task.per_step:
            return logits, batch.targets, None
        if (mask := padding_mask(batch.lengths, len(logits))) is not None:
            return logits[mask], batch.targets[mask], state
        return logits.flatten(0, 1), batch.targets.flatten(0, 1), state

    def backward(self, batch: Batch, state: Any = None) -> tuple[Tensor, Any]:
        """Add the gradient of the task's loss to `.grad`. Return the loss and the state."""
        backend = self.stack_backend()
        if backend and type(self.task).loss is Task.loss:
            logits, targets = self._train_stack(backend, batch), batch.targets
        else:
            logits, targets, state = self.predict(batch, state)
        loss = self.task.loss(logits, targets)
        loss.backward()
        return loss.detach(), state

    def stack_backend(self) -> StackBackend | None:
        """The backend that takes the whole body at once, if there is one."""
        layers = self.body.chain()
        if self.task.per_step or not layers or not all(layer.fuses_input for layer in layers):
            return None
        like = self.decoder.weight
        first, *others = (choose_backend(layer, like) for layer in layers)
        if isinstance(first, StackBackend) and all(other is first for other in others):
            return first
        return None

    def _encode(self, inputs: Tensor) -> Tensor:
        return inputs if self.encoder is None else self.encoder(inputs)

    def _bias(self, weights: Tensor) -> Tensor:
        bias = self.decoder.bias
        if bias is None:
            bias = self.decoder.weight.new_zeros(self.decoder.out_features)
        return weights.sum(0)[:, None] * bias

    def _decode(self, pooled: Tensor, weights: Tensor) -> Tensor:
        # The decoder is linear, so pooling its input equals pooling the logits of every step.
        return functional.linear(pooled, self.decoder.weight) + self._bias(weights)

    def _stack(self, batch: Batch) -> Stack:
        x = self._encode(batch.inputs)
        first, *others = self.body.chain() or ()
        calls = [first.begin(x), *(layer.plan(len(x), x.shape[1], None, x) for layer in others)]
        top = Pool(len(calls) - 1, time_weights(self.readout, x, batch.lengths))
        return Stack(calls, x, batch.lengths, [top])

    def _train_stack(self, backend: StackBackend, batch: Batch) -> Tensor:
        stack = self._stack(batch)
        weights = stack.pools[0].weights
        with torch.no_grad():
            bias = self._bias(weights)
        head = CrossEntropyHead(self.decoder.weight, bias, batch.targets, self.task.label_smoothing)
        return self._decode(backend.train_stack(stack, head), weights)
