"""The peer: LIF and TC-LIF networks as a careful PyTorch user would write them."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import neurobench_temporal as ntb
from neurobench_temporal.runs.training import Trainer


def spike(z: Tensor, width: float) -> Tensor:
    return _Rectangle.apply(z, width)


class _Rectangle(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, width: float) -> Tensor:
        ctx.save_for_backward(z)
        ctx.width = width
        # No booleans: the compiled step would save them, and storing those is several times slower.
        return z.sign().clamp(min=0)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient * (ctx.width / 2 - ctx.saved_tensors[0].abs()).sign().clamp(min=0), None


def _step_function(layer: ntb.SpikingLayer) -> Callable[..., tuple[Tensor, ...]]:
    options: Any = layer.neuron
    threshold, width = options.threshold, layer.surrogate.surrogate_width
    if options.name == "lif":
        decay = options.decay

        def lif(current: Tensor, s: Tensor, v: Tensor) -> tuple[Tensor, ...]:
            v = decay * v * (1 - s) + current
            return spike(v - threshold, width), v

        return lif
    gamma = options.dendrite_reset

    def tclif(current: Tensor, _: Tensor, v: Tensor, d: Tensor, c: Tensor) -> tuple[Tensor, ...]:
        d = d - c[0] * v + current
        v = v + c[1] * d
        s = spike(v - threshold, width)
        return s, v - threshold * s, d - gamma * s

    return tclif


class Peer:
    """Runs on the parameters of an ntb network, and on none of its code."""

    def __init__(self, trainer: Trainer, *, compiled: bool) -> None:
        self.trainer = trainer
        self.layers = list(trainer.network.spiking_layers().values())
        steps = [_step_function(layer) for layer in self.layers]
        self.steps = [torch.compile(step, dynamic=False) if compiled else step for step in steps]

    def spikes(self, x: Tensor) -> list[Tensor]:
        for layer, step in zip(self.layers, self.steps, strict=True):
            assert isinstance(layer.input, nn.Linear)
            couplings = [torch.sigmoid(logit) for logit in layer.neuron.parameters()]
            shape = (x.shape[1], layer.spec.size)
            state = [torch.zeros(shape, requires_grad=True) for _ in range(2 + len(couplings))]
            outputs = []
            for current in layer.input(x).unbind():
                if layer.recurrent is not None:
                    current = current + layer.recurrent(state[0])
                state = list(step(current, *state, *couplings))
                outputs.append(state[0])
            if layer is not self.layers[-1]:
                x = torch.stack(outputs)
        return outputs

    def loss(self, batch: ntb.Batch) -> Tensor:
        network = self.trainer.network
        logits = network.decoder(self.spikes(batch.inputs.contiguous())[-1])
        smoothing = network.task.label_smoothing
        return functional.cross_entropy(logits, batch.targets, label_smoothing=smoothing)

    def endless_steps(self) -> Iterator[None]:
        trainer, order = self.trainer, torch.Generator().manual_seed(0)
        while True:
            for batch in trainer.data.train.batches(trainer.keys.batch_size, order):
                self.loss(batch).backward()
                trainer.optimizer.step()
                trainer.optimizer.zero_grad()
                yield
