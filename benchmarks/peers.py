"""The peers: a network's equations and weights in other libraries, each in its own idiom."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

import neurobench_temporal as ntb
from neurobench_temporal.layers.synapses import advance_trace, transmit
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
        return functools.partial(layer.surrogate, signals=vars(layer).setdefault("row", {}))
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
    call, rule = layer.begin(x), layer.rule
    currents, first = layer.feed(x, call.state)
    state = first = {k: v.contiguous().requires_grad_() for k, v in first.items()}
    trace, _ = (first.pop(f"{name}_trace", None) for name in ("recurrent", "input"))
    signals = {k: v.expand(len(x), -1, -1).unbind() for k, v in call.signals.items()}
    if recurrent := layer.recurrent:
        weight = layer.neuron.recurrent_weight(recurrent.weight)
    for t, (current, is_cut) in enumerate(zip(currents.unbind(), _cuts(rule, len(x)), strict=True)):
        if not rule.keeps_state:
            state = first
        elif is_cut:
            state = {name: value.detach() for name, value in state.items()}
        if recurrent:
            if trace is not None:
                trace = advance_trace(trace, state["s"], layer.neuron.trace_decay())
            fed_back = transmit(state["s"], weight, recurrent.bias, trace)
            current = current + fed_back.view(current.shape)
        row = {name: rows[t] for name, rows in signals.items()}
        vars(layer).get("row", {}).update(row)
        state = step(current, state | row)
        yield state["s"]


def _cuts(rule: ntb.LearningRule, steps: int) -> list[bool]:
    """Return, for each step, whether the rule cuts the gradient to the step before."""
    probe = torch.ones(steps, requires_grad=True)
    (rule.carry(probe, torch.arange(float(steps))) + 0 * probe).sum().backward()
    return (probe.grad == 0).tolist()


class Loop:
    """A PyTorch time loop, run layer by layer, with the input synapses applied to all steps."""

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
        """Return the last layer's spikes, and each parameter's gradient."""
        outputs, named = self._outputs(batch.inputs), dict(self.network.named_parameters())
        loss = self._loss(batch, outputs)
        found = torch.autograd.grad(loss, list(named.values()), materialize_grads=True)
        return {"spikes": torch.stack(outputs), **dict(zip(named, found, strict=True))}

    def training_steps(self) -> Iterator[None]:
        for batch in _batches(self.trainer):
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


class Jax:
    """LIF layers as `scan`s, with the loss, its gradient and AdamW under one `jit`."""

    def __init__(self, trainer: Trainer) -> None:
        import jax
        import optax

        self.trainer, self.network = trainer, trainer.network
        self.optimizer = optax.adamw(trainer.keys.lr, weight_decay=trainer.keys.weight_decay)
        self.gradient = jax.grad(self._loss, has_aux=True)

        def update(weights: Any, moments: Any, x: Any, targets: Any) -> Any:
            gradients, _ = self.gradient(weights, x, targets)
            change, moments = self.optimizer.update(gradients, moments, weights)
            return optax.apply_updates(weights, change), moments

        self.update = jax.jit(update, donate_argnums=(0, 1))

    def _loss(self, weights: Any, x: Any, targets: Any) -> Any:
        import jax
        import optax

        for name, layer in self.network.spiking_layers().items():
            own = {k: weights[f"body.{name}.{k}"] for k, _ in layer.named_parameters()}
            currents = x @ own["input.weight"].T + own["input.bias"]
            rest = jax.numpy.zeros(currents.shape[1:])
            _, x = jax.lax.scan(functools.partial(_jax_lif, layer, own), (rest, rest), currents)
        pooled = x[-1] if self.network.readout == "last" else x.mean(0)
        logits = pooled @ weights["decoder.weight"].T + weights["decoder.bias"]
        wanted = jax.nn.one_hot(targets, logits.shape[1])
        wanted = optax.smooth_labels(wanted, self.network.task.label_smoothing)
        return optax.softmax_cross_entropy(logits, wanted).mean(), x

    def _weights(self) -> dict[str, Any]:
        import jax

        return {k: jax.numpy.array(p.detach().numpy()) for k, p in self.network.named_parameters()}

    def outcome(self, batch: ntb.Batch) -> dict[str, Tensor]:
        found, spikes = self.gradient(self._weights(), batch.inputs.numpy(), batch.targets.numpy())
        return {k: torch.tensor(np.array(v)) for k, v in {"spikes": spikes, **found}.items()}

    def training_steps(self) -> Iterator[None]:
        weights = self._weights()
        moments = self.optimizer.init(weights)
        for x, targets, _ in _batches(self.trainer):
            weights, moments = self.update(weights, moments, x.numpy(), targets.numpy())
            weights["decoder.bias"].block_until_ready()
            yield


def _jax_lif(layer: Any, own: Any, state: Any, current: Any) -> Any:
    import jax

    (v, s), lif, half = state, layer.neuron, layer.surrogate.surrogate_width / 2

    @jax.custom_jvp
    def spike(z: Any) -> Any:
        return (z > 0).astype(z.dtype)

    spike.defjvps(lambda tangent, _, z: tangent * (abs(z) < half))
    if layer.recurrent:
        current = current + (s @ own["recurrent.weight"].T + own["recurrent.bias"])
    v = lif.decay * v * (1 - s) + current
    s = spike(v - lif.threshold)
    return (v, s), s


def _batches(trainer: Trainer) -> Iterator[ntb.Batch]:
    order = torch.Generator().manual_seed(0)
    while True:
        yield from trainer.data.train.batches(trainer.keys.batch_size, order)


_LOOPS = {
    "plain loop": functools.partial(Loop, make_step=plain_step),
    "compiled step": functools.partial(Loop, make_step=compiled_step),
}
_LIBRARIES = {
    "SpikingJelly": functools.partial(Loop, make_step=spikingjelly_step),
    "snnTorch": functools.partial(Loop, make_step=snntorch_step),
    "JAX": Jax,
}
PEERS: dict[str, dict[str, Any]] = {"none": {}, "loops": _LOOPS, "all": _LOOPS | _LIBRARIES}
