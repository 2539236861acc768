"""A network in JAX: a `scan` for each layer, with loss, gradient and optimiser under one `jit`."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import optax
import torch
from peers import full_batches, use_plain_modules
from to_jax import Rules, Translation, normalize, random_rules
from torch import Tensor

import neurobench_temporal as ntb
from neurobench_temporal.base.torch_private import swapped
from neurobench_temporal.contracts.state import HISTORY
from neurobench_temporal.data.batches import padding_mask
from neurobench_temporal.layers import currents
from neurobench_temporal.runs.train.training import Trainer

_MOST_SPLIT_VARIABLES = 4
_CORES = "cores"
_COMPILE_QUICKLY = {"xla_backend_optimization_level": 0}

jax.config.update("jax_num_cpu_devices", torch.get_num_threads())


# Three operators that stand, in a recording, for what JAX must do in its own way.
@torch.library.custom_op("peer::spike", mutates_args=())
def _spike(z: Tensor, value: Tensor, slope: Tensor) -> Tensor:
    return value.clone()


@torch.library.custom_op("peer::traced_product", mutates_args=())
def _traced_product(x: Tensor, weight: Tensor, trace: Tensor) -> Tensor:
    return x @ weight.T


@torch.library.custom_op("peer::time_loop", mutates_args=())
def _time_loop(index: int, shape: list[int], tensors: list[Tensor]) -> Tensor:
    return torch.zeros(shape)


@jax.custom_jvp
def _jax_spike(z: Any, value: Any, slope: Any) -> Any:
    return value


_jax_spike.defjvp(lambda given, tangents: (given[1], tangents[0] * given[2]))


@jax.custom_jvp
def _jax_traced_product(x: Any, weight: Any, trace: Any) -> Any:
    return x @ weight.T


_jax_traced_product.defjvps(
    lambda tangent, _, x, weight, trace: tangent @ weight.T,
    lambda tangent, _, x, weight, trace: trace @ tangent.T,
    None,
)
_RULES: Rules = {"spike": _jax_spike, "traced_product": _jax_traced_product}


def _batch_norm(x: Any, weight: Any, bias: Any, *rest: Any) -> Any:
    return normalize(x, lambda y: jax.lax.pmean(y.mean(0), _CORES), weight, bias, rest[-1])


def _fire(surrogate: Any, z: Tensor, signals: Any = None) -> Tensor:
    fixed = z.detach()
    return _spike(z, surrogate.value(fixed, signals or {}), surrogate.derivative(fixed).to(z.dtype))


def _transmit(x: Tensor, weight: Tensor, bias: Any, trace: Any, *_: Any) -> Tensor:
    current = x @ weight.T if trace is None else _traced_product(x, weight, trace)
    return current if bias is None else current + bias


class _Loop(NamedTuple):
    """The arguments of one layer's time loop."""

    fixed: dict[str, Any]
    """The parameters, the taps of delays, and the signals that are the same at every step."""
    state: dict[str, Any]
    rows: dict[str, Any]
    """The input and the other signals, with a row for each step."""


def _has_input_trace(layer: ntb.SpikingLayer) -> bool:
    return "input" in layer.rule.traced_synapses


def _step(layer: ntb.SpikingLayer, loop: _Loop) -> dict[str, Tensor]:
    signals = loop.fixed["signals"] | loop.rows["signals"]
    signals = {k: v.expand(*loop.state["s"].shape, *v.shape[2:]) for k, v in signals.items()}
    how = {"through_input": _has_input_trace(layer), "taps": loop.fixed["taps"]}
    with swapped(layer, loop.fixed["parameters"]):
        return dict(layer.step(loop.rows["x"], ntb.State(loop.state), signals, **how))


def _scan(layer: ntb.SpikingLayer, loop: _Loop) -> Any:
    one = loop._replace(rows=jax.tree.map(lambda rows: rows[0], loop.rows))
    step = Translation(functools.partial(_step, layer), one, _RULES)
    # What follows from the parameters alone is computed once, before the loop.
    hoisted = step.advance(step.given(step.inputs.fixed, loop.fixed))
    # XLA is slow on a short last axis, such as that of a complex number's two parts.
    split = [
        k for k, v in loop.state.items() if v.ndim == 3 and v.shape[2] <= _MOST_SPLIT_VARIABLES
    ]

    def apart(state: Any) -> Any:
        return state | {name: jnp.unstack(state[name], axis=2) for name in split}

    def body(state: Any, row: Any) -> Any:
        state = state | {name: jnp.stack(state[name], 2) for name in split}
        after = step.result(hoisted | step.given(step.inputs[1:], (state, row)))
        return apart(after), after["s"]

    # Computing a step again is faster than storing its values. Unrolling gains nothing.
    return jax.lax.scan(jax.checkpoint(body, prevent_cse=False), apart(loop.state), loop.rows)[1]


class Jax:
    """The peer for any network of stepwise layers.

    If `sharded`, each core is a device with a share of the batch. Else XLA's threads share each
    operator.
    """

    def __init__(self, trainer: Trainer, *, sharded: bool) -> None:
        self.trainer, self.network = trainer, trainer.network
        use_plain_modules(self.network)
        self.loops: list[tuple[ntb.SpikingLayer, Any]] = []
        for layer in self.network.spiking_layers().values():
            layer.forward = functools.partial(self._mark_loop, layer)
        cores = math.gcd(jax.device_count(), trainer.keys.batch_size) if sharded else 1
        self.mesh = self.checked_mesh = _mesh(cores)
        self.gradient = jax.jit(self._gradient, static_argnums=0, compiler_options=_COMPILE_QUICKLY)
        threads = {"xla_cpu_multi_thread_eigen": cores == 1}
        self.update = jax.jit(self._update, donate_argnums=0, compiler_options=threads)
        keys = trainer.keys
        is_sgd = keys.optimizer == "sgd"
        self.optimizer = optax.trace(keys.momentum) if is_sgd else optax.scale_by_adam()

    def _mark_loop(
        self, layer: ntb.SpikingLayer, x: Tensor, _: Any = None, lengths: Any = None
    ) -> Any:
        call = layer.begin(x)
        state = call.state
        if not _has_input_trace(layer):
            x, state = layer.feed(x, state, 0, padding_mask(lengths, len(x)))
        state = {k: v for k, v in state.items() if k != HISTORY or call.taps is not None}
        signals = {**call.signals, "t": torch.arange(float(len(x)))[:, None, None]}
        constant = {name: value[0] for name, value in signals.items() if len(value) == 1}
        fixed = {
            "parameters": dict(layer.named_parameters()),
            "taps": call.taps,
            "signals": constant,
        }
        rows = {"x": x, "signals": {k: v for k, v in signals.items() if k not in constant}}
        tensors, structure = jax.tree.flatten(_Loop(fixed, state, rows))
        self.loops.append((layer, structure))
        return _time_loop(len(self.loops) - 1, [*x.shape[:2], layer.spec.size], tensors), None

    def _run_loop(self, index: int, _: Any, arrays: Any) -> Any:
        layer, structure = self.loops[index]
        return _scan(layer, jax.tree.unflatten(structure, arrays))

    def _loss(self, weights: Any, batch: Any, key: Any = None) -> Any:
        network = self.network

        def loss(given: Any) -> Any:
            (x, targets, lengths), features = given[1], []
            hook = network.body.register_forward_hook(lambda *seen: features.append(seen[2][0]))
            with hook, swapped(network, given[0]):
                logits, state = network(x, None, lengths)
                if network.task.per_step:
                    logits, targets = logits.flatten(0, 1), targets.flatten(0, 1)
                return network.loss(logits, targets, state, lengths), features[0]

        rules = {"time_loop": self._run_loop, "native_batch_norm": _batch_norm}
        rules |= {} if key is None else random_rules(key)
        with (
            # An `Encoder` has no parameters, and runs in PyTorch for both sides.
            mock.patch.object(network, "encode", lambda x, _, ends: (x, ends, None)),
            mock.patch.object(currents, "transmit", _transmit),
            mock.patch.object(ntb.Surrogate, "forward", _fire),
        ):
            # On the real weights, since the length of a spike history depends on them.
            like = dict(network.named_parameters()), batch
            return Translation(loss, like, rules)((weights, batch))

    def _gradient(self, mesh: Any, weights: Any, batch: Any, key: Any = None) -> Any:
        def of_share(weights: Any, batch: Any, key: Any) -> Any:
            key = key if key is None else jax.random.fold_in(key, jax.lax.axis_index(_CORES))
            found, output = jax.grad(self._loss, has_aux=True)(weights, batch, key)
            return jax.lax.pmean(found, _CORES), output

        whole, samples, sequences = jax.P(), jax.P(_CORES), jax.P(None, _CORES)
        shares = (sequences, sequences if self.network.task.per_step else samples, samples)
        specs = {"in_specs": (whole, shares, whole), "out_specs": (whole, sequences)}
        return jax.shard_map(of_share, mesh=mesh, check_vma=False, **specs)(weights, batch, key)

    def _bounded(self, weights: Any) -> Any:
        with swapped(self.network, weights):
            for module in self.network.modules():
                if isinstance(module, ntb.Component):
                    module.after_update()
        return weights

    def _update(self, carried: Any, batch: Any) -> Any:
        weights, moments, key = carried
        key, own = jax.random.split(key)
        found, _ = self._gradient(self.mesh, weights, batch, own)
        keys = self.trainer.keys
        if keys.grad_clip:
            found, _ = optax.clip_by_global_norm(keys.grad_clip).update(found, None)
        group_of = {p: g for g in self.trainer.optimizer.param_groups for p in g["params"]}
        groups = {name: group_of[p] for name, p in self.network.named_parameters()}

        def decayed(change: Any) -> Any:
            return {k: v + groups[k]["weight_decay"] * weights[k] for k, v in change.items()}

        is_decoupled = keys.optimizer == "adamw"
        change, moments = self.optimizer.update(found if is_decoupled else decayed(found), moments)
        change = decayed(change) if is_decoupled else change
        weights = {name: weights[name] - groups[name]["lr"] * v for name, v in change.items()}
        return Translation(self._bounded, weights, {})(weights), moments, key

    def _weights(self) -> dict[str, Any]:
        return {k: jnp.array(p.detach().numpy()) for k, p in self.network.named_parameters()}

    def _arrays(self, batch: ntb.Batch) -> Any:
        return tuple(part if part is None else part.numpy() for part in self.network.encoded(batch))

    def outcome(self, batch: ntb.Batch) -> dict[str, Tensor]:
        before = torch.get_rng_state()
        found, output = self.gradient(self.checked_mesh, self._weights(), self._arrays(batch))
        if self.checked_mesh.size > 1 and not torch.equal(before, torch.get_rng_state()):
            # PyTorch has drawn random numbers for one share, and ours are for the whole batch.
            torch.set_rng_state(before)
            self.checked_mesh = _mesh(1)
            return self.outcome(batch)
        return {k: torch.tensor(np.array(v)) for k, v in {"output": output, **found}.items()}

    def training_steps(self) -> Iterator[dict[str, Any]]:
        """Yield the weights after each update."""
        weights = self._weights()
        carried = weights, self.optimizer.init(weights), jax.random.key(0, impl="rbg")
        carried = jax.device_put(carried, jax.NamedSharding(self.mesh, jax.P()))
        for batch in _of_one_shape(self.trainer):
            carried = jax.block_until_ready(self.update(carried, self._arrays(batch)))
            yield carried[0]


def _mesh(cores: int) -> Any:
    return jax.sharding.Mesh(jax.devices()[:cores], (_CORES,))


def _of_one_shape(trainer: Trainer) -> Iterator[ntb.Batch]:
    """Yield batches without end. Of unequal lengths, only the median: a new one would compile."""
    batches = full_batches(trainer)
    if (first := next(batches)).lengths is None:
        return itertools.chain([first], batches)
    epoch = itertools.islice(batches, trainer.data.train.batch_count(trainer.keys.batch_size))
    ordered = sorted(epoch, key=lambda batch: len(batch.inputs))
    return itertools.repeat(ordered[len(ordered) // 2])
