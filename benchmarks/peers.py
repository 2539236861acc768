"""The peers: a network's equations and weights in other libraries, each in its own idiom.

A peer takes over a trainer of its own. Its `outcome` of a batch is the body's output and each
parameter's gradient, and `training_steps` yields after each update.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transcriptions
from torch import Tensor
from torch.nn import functional

import neurobench_temporal as ntb
from neurobench_temporal.runs.studies.timing import training_steps
from neurobench_temporal.runs.train.training import Trainer

Step = Callable[[Tensor, dict[str, Tensor]], dict[str, Tensor]]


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


def _spike_function(layer: ntb.SpikingLayer) -> Callable[[Tensor], Tensor]:
    if layer.surrogate.name != "rectangle":
        return layer.surrogate
    width = layer.surrogate.surrogate_width
    return lambda z: _Rectangle.apply(z, width)


class _Variables:
    def __init__(self, state: dict[str, Tensor]) -> None:
        for name, value in state.items():
            setattr(self, name, value)


def plain_step(layer: ntb.SpikingLayer) -> Step:
    neuron = layer.neuron
    vars(neuron)["spike"] = _spike_function(layer)

    def step(current: Tensor, state: dict[str, Tensor]) -> dict[str, Tensor]:
        spikes, after = neuron.step(current, _Variables(state))
        return {"s": spikes, **after}

    return step


def compiled_step(layer: ntb.SpikingLayer) -> Step:
    return torch.compile(plain_step(layer), dynamic=False, fullgraph=True)


def spikingjelly_step(layer: ntb.SpikingLayer) -> Step:
    """Use SpikingJelly's single-step mode: its multi-step backward is quadratic in T on a CPU."""
    from spikingjelly.activation_based.neuron import IFNode, LIFNode

    lif = layer.neuron
    node = IFNode(lif.threshold)
    if lif.decay < 1:
        node = LIFNode(1 / (1 - lif.decay), decay_input=False, v_threshold=lif.threshold)
    del node.surrogate_function
    node.surrogate_function = _spike_function(layer)

    def step(current: Tensor, state: dict[str, Tensor]) -> dict[str, Tensor]:
        node.v = state["v"]
        return {"s": node(current), "v": node.v}

    return step


def snntorch_step(layer: ntb.SpikingLayer) -> Step:
    import snntorch

    lif, spike = layer.neuron, _spike_function(layer)
    node = snntorch.Leaky(
        lif.decay, lif.threshold, spike, reset_mechanism="zero", reset_delay=False
    )
    return lambda current, state: dict(zip("sv", node(current, state["v"]), strict=True))


def _scan(layer: ntb.SpikingLayer, step: Step, x: Tensor) -> Iterator[Tensor]:
    call = layer.begin(x)
    currents, state = layer.feed(x, call.state)
    state = {name: value.contiguous().requires_grad_() for name, value in state.items()}
    signals = {
        name: values.expand(len(x), *values.shape[1:]).unbind()
        for name, values in call.signals.items()
    }
    for t, current in enumerate(currents.unbind()):
        if recurrent := layer.recurrent:
            fed_back = functional.linear(state["s"], recurrent.weight, recurrent.bias)
            current = current + (fed_back.view_as(current) if current.dim() > 2 else fed_back)
        state = step(current, state | {name: rows[t] for name, rows in signals.items()})
        yield state["s"]


def full_batches(trainer: Trainer) -> Iterator[ntb.Batch]:
    """Yield training batches without end, but no short one, which a peer would compile again."""
    order = torch.Generator().manual_seed(0)
    size = min(trainer.keys.batch_size, len(trainer.data.train))
    while True:
        yield from (b for b in trainer.training_batches(order) if b.inputs.shape[1] == size)


def use_plain_modules(network: torch.nn.Module) -> None:
    """Give a network PyTorch's own dropout."""
    for module in network.modules():
        if isinstance(module, ntb.Dropout):
            module.__class__ = torch.nn.Dropout


def outcome_of(trainer: Trainer, batch: ntb.Batch) -> dict[str, Tensor]:
    """Return the body's output, and the gradients that a training step would apply."""
    network = trainer.network
    with torch.random.fork_rng([]), torch.no_grad():
        x, _, lengths = network.encoded(batch)
        output, _ = network.features(x, None, lengths)
    trainer.rule.train_step(network, batch, None, lambda: None)
    found = {name: p.grad for name, p in network.named_parameters() if p.grad is not None}
    network.zero_grad()
    return {"output": output, **found}


class TorchBackend:
    """`ntb run --backend torch`: the plain loop, which defines the answer."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.network = trainer, trainer.network

    def outcome(self, batch: ntb.Batch) -> dict[str, Tensor]:
        return outcome_of(self.trainer, batch)

    def training_steps(self) -> Iterator[Any]:
        return training_steps(self.trainer)


class _WholeLogits(ntb.LearningRule):
    def train_step(self, network: Any, batch: ntb.Batch, state: Any, update: Any) -> Any:
        logits, targets, state = network.predict(batch, state)
        (loss := network.task.loss(logits, targets)).backward()
        update()
        return loss, state


class PlainPyTorch(TorchBackend):
    """A transcription of an architecture's equations, decoder and loss."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        use_plain_modules(self.network)
        trainer.rule = _WholeLogits()
        if self.network.body.name != "mlp":  # Its plain loop is its transcription.
            transcriptions.transcribe(self.network.body)


class SpikingJellyNodes(TorchBackend):
    """Any body, with SpikingJelly's nodes in place of its LIF neurons."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer)
        for layer in self.network.spiking_layers().values():
            layer.forward = functools.partial(self._run, layer, spikingjelly_step(layer))

    def _run(self, layer: ntb.SpikingLayer, step: Step, x: Tensor, *_: Any, **__: Any) -> Any:
        return torch.stack(list(_scan(layer, step, x))), None


class Loop:
    """A PyTorch time loop for each layer, with the input synapses applied to all steps."""

    def __init__(self, trainer: Trainer, make_step: Callable[[ntb.SpikingLayer], Step]) -> None:
        self.trainer, self.network = trainer, trainer.network
        self.layers = list(self.network.spiking_layers().values())
        self.steps = [make_step(layer) for layer in self.layers]

    def _outputs(self, x: Tensor) -> Any:
        outputs: list[Tensor] = []
        for layer, step in zip(self.layers, self.steps, strict=True):
            outputs = list(_scan(layer, step, torch.stack(outputs) if outputs else x.contiguous()))
        return outputs

    def _mean(self, outputs: Any) -> Tensor:
        return sum(outputs) / len(outputs)

    def _loss(self, batch: ntb.Batch, outputs: list[Tensor]) -> Tensor:
        pooled = outputs[-1] if self.network.readout == "last" else self._mean(outputs)
        return self.network.task.loss(self.network.decoder(pooled), batch.targets)

    def outcome(self, batch: ntb.Batch) -> dict[str, Tensor]:
        outputs, named = self._outputs(batch.inputs), dict(self.network.named_parameters())
        loss = self._loss(batch, outputs)
        found = torch.autograd.grad(loss, list(named.values()), materialize_grads=True)
        return {"output": torch.stack(outputs), **dict(zip(named, found, strict=True))}

    def training_steps(self) -> Iterator[None]:
        for batch in full_batches(self.trainer):
            self._loss(batch, self._outputs(batch.inputs)).backward()
            self.trainer.optimizer.step()
            self.trainer.optimizer.zero_grad()
            yield


class OwnLoop(Loop):
    """The training loop of `Loop` around `ntb.SpikingLayer`s, as a user would write it."""

    def __init__(self, trainer: Trainer) -> None:
        super().__init__(trainer, lambda layer: layer)

    def _outputs(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x, _ = layer(x)
        return x

    def _mean(self, outputs: Any) -> Tensor:
        return outputs.sum(0) / len(outputs)


def _jax(trainer: Trainer, sharded: bool) -> Any:
    from jax_peer import Jax  # Other peers' peak memory must not include JAX.

    return Jax(trainer, sharded=sharded)


PEERS: dict[str, Callable[[Trainer], Any]] = {
    "JAX": functools.partial(_jax, sharded=True),
    "JAX, one device": functools.partial(_jax, sharded=False),
    "compiled step": functools.partial(Loop, make_step=compiled_step),
    "plain loop": functools.partial(Loop, make_step=plain_step),
    "SpikingJelly": functools.partial(Loop, make_step=spikingjelly_step),
    "snnTorch": functools.partial(Loop, make_step=snntorch_step),
    "torch backend": TorchBackend,
    "plain PyTorch": PlainPyTorch,
    "SpikingJelly nodes": SpikingJellyNodes,
}
