"""Runs a split through a network, and counts what each module does."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..base.draws import one_sequence
from ..base.torch_private import outside_dispatch_modes
from ..contracts.architecture import CountedModule, Rate
from ..contracts.encoder import Encoder
from ..contracts.neuron import Operations
from ..contracts.state import HISTORY, TRACES, detached
from ..data.batches import Batch, Split
from ..layers.activity import Activity, Tally
from ..layers.layer import SpikingLayer
from ..layers.synapses import Synapses
from ..network.network import Network
from ..network.plan import STACK
from ..network.routes import inference_chunk
from .chains import count_by_layer, count_in_kernel, plain_chain, real_rows
from .counter import OperatorCounter
from .work import Operand, Work

ENCODER, INPUT_ENCODER, READOUT = "task encoder", "input encoder", "readout"
_DENSE = (nn.Linear.forward, Synapses.forward)
_ACTIVATIONS = (nn.ReLU, nn.Sigmoid)  # What NeuroBench counts, besides spiking neurons.
_DECLARED = SpikingLayer | CountedModule
"""Modules that declare their cost, so that their operators are not counted."""


@dataclass
class Signal:
    """Counts of the values at one point of the network, such as a layer's output."""

    values: int = 0
    nonzero: float = 0
    real: bool = False

    def add(self, rows: Operand) -> Operand:
        self.values += rows.size * len(rows.nonzero)
        self.nonzero += float(rows.nonzero.sum())
        self.real |= rows.real
        return rows

    @property
    def share(self) -> float:
        return self.nonzero / self.values if self.values else 0.0

    @property
    def rate(self) -> Rate:
        return None if self.real else self.share


@dataclass
class _CallCount(Tally):
    """Counts the calls of a layer's `forward` in place of its spikes."""

    calls: int = 0

    def count(self, sequence: Tensor, mask: Tensor | None) -> None:
        self.calls += 1


def connections(module: nn.Module) -> dict[str, Tensor]:
    """Return a spiking layer's or `CountedModule`'s weights [targets, features], by part."""
    found: dict[str, Tensor | None] = {}
    if isinstance(module, CountedModule):
        found["input"] = module.synapses()
    elif isinstance(module, SpikingLayer):
        if isinstance(module.input, nn.Linear):
            found["input"] = module.neuron.input_weight(module.input.weight)
        if isinstance(module.recurrent, nn.Linear):
            found["recurrent"] = module.neuron.recurrent_weight(module.recurrent.weight)
        if (part := module.delayed) and (weight := found.get(part)) is not None:
            taps = module.taps()  # Each lag at which a source arrives is a synapse of its own.
            found[part] = (taps.reshape(len(taps), -1, taps.shape[-1]) * weight).flatten(0, 1)
    return {part: weight for part, weight in found.items() if weight is not None}


class Measurement:
    """One pass over a split: the `work` of each module by name, and the activity of layers."""

    @torch.inference_mode()
    def __init__(self, network: Network, split: Split, batch_size: int) -> None:
        self.network = network.eval()
        self.counter = OperatorCounter(network)
        self.work = self.counter.work
        self.input = Signal()
        self.encoder = network.encoder if isinstance(network.encoder, Encoder) else None
        if self.encoder:
            self.work[INPUT_ENCODER] = Work()  # So that its row comes first.
        self.outputs: dict[nn.Module, Signal] = defaultdict(Signal)
        """The outputs of spiking layers and activation functions."""
        self.layers = {m: name for name, m in self._modules() if isinstance(m, SpikingLayer)}
        self.samples = self.steps = 0
        self._weights = {
            module: {part: Operand.weights(w) for part, w in connections(module).items()}
            for module in network.modules()
        }
        self._synapses_ahead = {a: _synapses_ahead(a) for a in self.layers}
        self._decoder = Operand.weights(network.decoder.weight)
        self._open_calls: list[ExitStack] = []
        self._missed = {layer: _CallCount() for layer in self.layers}
        """Each layer's calls that bypassed its hooks, and so were not counted."""
        # Asked before any hooks are set, which would keep every sequence whole.
        self._chunk = inference_chunk(network) if network.streams else None
        self._carried: tuple[Any, Any] = None, None
        chain = plain_chain(network)
        for batch in split.batches(batch_size):
            batch = batch.to(network.decoder.weight.device)
            if batch.lengths is not None and (batch.lengths >= len(batch.inputs)).all():
                batch = batch._replace(lengths=None)
            if not (chain and self._count_chain(chain, batch)):
                with self._hooked():
                    self._watch(batch)
        self.uncounted = [*self._charge_encoder(), *self._charge_neurons()]
        self.uncounted += [*self.counter.unknown, *self._unread()]

    def _count_chain(self, chain: Sequence[SpikingLayer], batch: Batch) -> bool:
        """Count a batch from its layers' spikes, if that is faster. Return whether it was."""
        plan = self.network.plan(batch)
        if plan.body != STACK and batch.lengths is None:
            return False
        x, _, lengths = batch = self.network.encoded(batch)
        lags = [len(self._synapses_ahead[layer].get("recurrent", ())) for layer in chain]
        if (counts := count_in_kernel(plan, batch, lags) if plan.body == STACK else None) is None:
            if lengths is None:
                return False
            counts = count_by_layer(chain, x, lengths, lags)
        rows = self.input.add(real_rows(x, lengths))
        self.samples += x.shape[1] if lengths is None else int(lengths.count_nonzero())
        self.steps += rows.size
        for layer, fired in zip(chain, counts, strict=True):
            ahead = self._synapses_ahead[layer].items()
            unsent = {part: float((fired.last * own).sum()) for part, own in ahead}
            self._count_synapses(layer, rows, fired.rows, unsent)
            rows = fired.rows
        if not self.network.body.has_readout:
            self._read_out(rows)
        return True

    def _watch(self, batch: Batch) -> None:
        """Count a batch by watching its modules and operators."""
        network, (state, encoding) = self.network, self._carried
        if batch.lengths is not None:
            # Run the samples of each length together, so that no module sees padding.
            for length in filter(None, batch.lengths.unique().tolist()):
                self._run(network.encode(batch.inputs[:length, batch.lengths == length])[0], None)
            return
        inputs, _, encoding = network.encode(batch.inputs, encoding)
        state = self._run(inputs, state)
        if network.task.continuous:
            self._carried = detached(state, next_window=True), encoding

    def _run(self, inputs: Tensor, state: Any) -> Any:
        network, (steps, samples) = self.network, inputs.shape[:2]
        self.samples += samples
        self.steps += steps * samples
        with one_sequence():
            for piece in inputs.split(self._chunk or steps):
                with self._counting():
                    x = network.embed(piece)
                self.input.add(Operand.rows(x))
                with self._counting():
                    features, state = network.body(x, state, None)
                if not network.body.has_readout:
                    self._read_out(Operand.rows(features))
        return state

    def _read_out(self, rows: Operand) -> None:
        work, bias = self.work[READOUT], self.network.decoder.bias
        work.products("input").add(rows, self._decoder)
        work.words += 0 if bias is None else rows.size * len(bias)

    @contextmanager
    def _counting(self) -> Iterator[None]:
        with self.counter:
            try:
                yield
            finally:
                while self._open_calls:  # Ctrl-C skips the hooks that end a call.
                    self._open_calls.pop().close()

    @contextmanager
    def _hooked(self) -> Iterator[None]:
        with ExitStack() as undo:
            # The fast path of PyTorch's transformer layers is one operator that hides all others.
            undo.callback(
                torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
            )
            torch.backends.mha.set_fastpath_enabled(False)
            for name, module in self._modules():
                if isinstance(module, torch.jit.ScriptModule):
                    continue  # It takes no hooks, so its operators count towards its caller.
                begin, end = (functools.partial(f, name) for f in (self._begin, self._end))
                undo.enter_context(module.register_forward_pre_hook(begin))
                undo.enter_context(
                    module.register_forward_hook(
                        end, prepend=True, with_kwargs=True, always_call=True
                    )
                )
            for layer, missed in self._missed.items():
                undo.callback(setattr, layer, "activity", layer.activity)
                layer.activity = Activity(_CallCount(), missed)
            yield

    def _modules(self) -> Iterator[tuple[str, nn.Module]]:
        """Yield each module with its name in the report, except those inside a declared one."""
        hidden = {self.network, *self.network.decoder.modules()}
        for declared in (self.encoder, self.network.readout_filter):
            hidden.update(() if declared is None else declared.modules())
        for path, module in self.network.named_modules():
            name = ENCODER if path.startswith("encoder") else path.removeprefix("body.")
            if name == READOUT and not self.network.body.has_readout:
                name = path
            if module not in hidden:
                yield name, module
            if isinstance(module, _DECLARED):
                hidden.update(module.modules())

    def _begin(self, name: str, module: nn.Module, _: Any) -> None:
        scope = outside_dispatch_modes() if isinstance(module, _DECLARED) else self.counter.at(name)
        self._open_calls.append(call := ExitStack())
        call.enter_context(scope)

    def _end(self, name: str, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        with self._open_calls.pop():
            if output is None:  # The call raised an exception.
                return
            if isinstance(module, _ACTIVATIONS):
                with outside_dispatch_modes():
                    self.outputs[module].add(Operand.rows(output))
            elif isinstance(module, _DECLARED):
                x, *others = inspect.signature(module.forward).bind(*args, **kwargs).args
                if isinstance(module, SpikingLayer):
                    self._count_layer(module, x, others[0] if others else None, output)
                else:
                    self._count_declared(name, module, x)

    def _count_declared(self, name: str, module: CountedModule, x: Tensor) -> None:
        work, rows = self.work[name], x.shape[:-1].numel()
        for part, weights in self._weights[module].items():
            work.products(part).add(Operand.rows(x), weights)
        if any(operations := module.operations()):
            work.charge("neurons", operations, rows)
        work.words += 2 * rows * module.state_size

    def _count_layer(self, layer: SpikingLayer, x: Tensor, state: Any, output: Any) -> None:
        spikes, final = output
        self._missed[layer].calls -= 1
        unsent = {
            part: _on_the_way(layer, part, ahead, {**final, "s": spikes[-1]})
            - _on_the_way(layer, part, ahead, state or {})
            for part, ahead in self._synapses_ahead[layer].items()
        }
        entering = Operand.rows(x) if "input" in self._weights[layer] else None
        self._count_synapses(layer, entering, Operand.rows(spikes), unsent)

    def _count_synapses(
        self,
        layer: SpikingLayer,
        entering: Operand | None,
        fired: Operand,
        unsent: dict[str, float],
    ) -> None:
        work = self.work[self.layers[layer]]
        self.outputs[layer].add(fired)
        for part, weights in self._weights[layer].items():
            products = work.products(part)
            products.add(entering if part == "input" and entering else fired, weights)
            if getattr(layer, part).bias is not None:
                work.words += fired.size * layer.width
            if part == layer.delayed:
                work.words += 2 * fired.size * len(weights.nonzero)  # Into the history, and out.
            products.unsent += unsent.get(part, 0)

    def _charge_encoder(self) -> Iterator[str]:
        """Add the encoder's declared work, or yield that it declares none."""
        if self.encoder is None:
            return
        work = self.work[INPUT_ENCODER]
        work.words += 2 * self.encoder.state_size * self.steps
        if (operations := self.encoder.operations(self.input.share)) is None:
            yield f"{INPUT_ENCODER}: {self.encoder.name} does not define `operations`"
        else:
            work.charge("encoding", operations, self.steps)

    def _charge_neurons(self) -> Iterator[str]:
        """Add each layer's neuron updates to its work, and yield what could not be counted."""
        for layer, name in self.layers.items():
            if self._missed[layer].calls > 0:
                yield f"{name}: its `forward` is called directly. Write layer(x) to have it counted"
            work, output = self.work[name], self.outputs[layer]
            for part in ("input", "recurrent"):
                synapses = getattr(layer, part)
                if synapses is not None and type(synapses).forward not in _DENSE:
                    yield f"{name}.{part}: what its own forward computes"
            per_neuron: Operations | None = layer.neuron.operations(output.share)
            if per_neuron is None:
                yield f"{name}: {layer.neuron.name} does not define `operations`"
            else:
                work.charge("neurons", per_neuron, output.values)
            apart = ("s", *TRACES, *([HISTORY] if layer.delayed else []))
            state = [v.numel() for k, v in layer.initial_state(1).items() if k not in apart]
            words = 2 * sum(state) + sum(weight.numel() for weight in gates(layer))
            work.words += words * (output.values // layer.spec.size)

    def _unread(self) -> Iterator[str]:
        """Yield a note on each parameter whose use the counter did not see."""
        for name, module in self._modules():
            if isinstance(module, _DECLARED):
                continue
            for key, parameter in module.named_parameters(name, recurse=False):
                if parameter.layout == torch.strided and (
                    parameter.untyped_storage() in self.counter.unread
                ):
                    yield f"{key}: no operator that was seen reads this parameter"


def _synapses_ahead(layer: SpikingLayer) -> dict[str, Tensor]:
    """For the parts that deliver later, count each source's synapses with at least each lag."""
    counts = {
        part: weights.unflatten(0, (-1, layer.width)).count_nonzero(1).cpu()  # [lags, sources]
        for part, weights in connections(layer).items()
        if part in ("recurrent", layer.delayed)
    }
    return {part: count.flip(0).cumsum(0).flip(0) for part, count in counts.items()}


def _on_the_way(layer: SpikingLayer, part: str, remaining: Tensor, state: Any) -> float:
    """Count the synapses that the values in a layer's state have yet to reach."""
    count = 0
    if part == layer.delayed and HISTORY in state:
        history = state[HISTORY].count_nonzero(0)[: len(remaining) - 1].cpu()
        count += (history * remaining[1 : len(history) + 1]).sum()
    if part == "recurrent" and "s" in state:
        count += (state["s"].count_nonzero(0).cpu() * remaining[0]).sum()
    return float(count)


def gates(layer: SpikingLayer) -> list[Tensor]:
    """Return the weights of the matrix products inside a neuron's step."""
    return [part.weight for part in layer.neuron.modules() if isinstance(part, nn.Linear)]
