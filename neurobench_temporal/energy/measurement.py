"""Runs a split through a network, and counts what each module does."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..base.draws import one_sequence
from ..base.torch_private import outside_dispatch_modes
from ..contracts.architecture import CountedModule, Rate
from ..contracts.neuron import Operations
from ..contracts.state import TRACES, detached
from ..data.batches import Split
from ..layers.layer import SpikingLayer
from ..network.network import Network, steps_at_once
from .counter import Frame, OperatorCounter
from .work import Operand

ENCODER, READOUT = "task encoder", "readout"
_ACTIVATIONS = (nn.ReLU, nn.Sigmoid)  # NeuroBench's, beside spiking neurons.


@dataclass
class Signal:
    """The values that pass one point."""

    values: int = 0
    nonzero: float = 0
    real: bool = False

    def add(self, x: Tensor) -> Operand:
        rows = Operand.rows(x)
        self.values += x.numel()
        self.nonzero += float(rows.nonzero.sum())
        self.real |= rows.real
        return rows

    @property
    def share(self) -> float:
        return self.nonzero / self.values if self.values else 0.0

    @property
    def rate(self) -> Rate:
        return None if self.real else self.share


def connections(module: nn.Module) -> dict[str, Tensor]:
    """By part, the weights [targets, features] of a module that is not counted by its operators."""
    found: dict[str, Tensor | None] = {}
    if isinstance(module, CountedModule):
        found["input"] = module.synapses()
    elif isinstance(module, SpikingLayer):
        if module.input is not None:
            found["input"] = module.neuron.input_weight(module.input.weight)
        if module.recurrent is not None:
            found["recurrent"] = module.neuron.recurrent_weight(module.recurrent.weight)
    return {part: weight for part, weight in found.items() if weight is not None}


class Measurement:
    """`work` by module name, and the activity, of one pass over a split."""

    @torch.inference_mode()
    def __init__(self, network: Network, split: Split, batch_size: int) -> None:
        self.network = network.eval()
        self.counter = OperatorCounter(network)
        self.work = self.counter.work
        self.input = Signal()
        self.outputs: dict[nn.Module, Signal] = defaultdict(Signal)
        """Of spiking layers and activation functions."""
        self.layers = {m: name for name, m in self._modules() if isinstance(m, SpikingLayer)}
        self.samples = self.steps = 0
        self._weights = {
            module: {part: Operand.weights(w) for part, w in connections(module).items()}
            for module in network.modules()
        }
        self._decoder = Operand.weights(network.decoder.weight)
        with self._watching():
            state = None
            for batch in split.batches(batch_size):
                batch = batch.to(network.decoder.weight.device)
                if batch.lengths is not None and (batch.lengths < len(batch.inputs)).any():
                    # Samples of one length, cut to it: then no module need know of padding.
                    for length in filter(None, batch.lengths.unique().tolist()):
                        self._run(batch.inputs[:length, batch.lengths == length], None)
                    continue
                state = self._run(batch.inputs, state)
                state = detached(state, next_window=True) if network.task.continuous else None
        self.uncounted = [*self._charge_neurons(), *self.counter.unknown, *self._unread()]

    def _run(self, inputs: Tensor, state: Any) -> Any:
        network, (steps, samples) = self.network, inputs.shape[:2]
        self.samples += samples
        self.steps += steps * samples
        with one_sequence():
            for piece in inputs.split(steps_at_once(inputs.device) if network.streams else steps):
                with self.counter:
                    x = piece if network.encoder is None else network.encoder(piece)
                self.input.add(x)
                with self.counter:
                    features, state = network.body(x, state, None)
                if not network.body.has_readout:
                    self._read_out(features)
        return state

    def _read_out(self, features: Tensor) -> None:
        work, rows, bias = self.work[READOUT], Operand.rows(features), self.network.decoder.bias
        work.products("input").add(rows, self._decoder)
        work.words += 0 if bias is None else rows.size * len(bias)

    @contextmanager
    def _watching(self) -> Iterator[None]:
        with ExitStack() as undo:
            # The fast path of PyTorch's transformer layers is one operator that hides all others.
            undo.callback(
                torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled()
            )
            torch.backends.mha.set_fastpath_enabled(False)
            for name, module in self._modules():
                # Not hooks: a layer whose `forward` is called directly must be counted too.
                undo.callback(_restore, module, vars(module).get("forward"))
                vars(module)["forward"] = self._watched(name, module, module.forward)
            yield

    def _modules(self) -> Iterator[tuple[str, nn.Module]]:
        """With their names in the report. What lies within a declared module is its own affair."""
        hidden = {self.network, *self.network.decoder.modules()}
        for path, module in self.network.named_modules():
            name = ENCODER if path.startswith("encoder") else path.removeprefix("body.")
            if name == READOUT and not self.network.body.has_readout:
                name = path
            if module not in hidden:
                yield name, module
            if isinstance(module, SpikingLayer | CountedModule):
                hidden.update(module.modules())

    def _watched(self, name: str, module: nn.Module, forward: Any) -> Callable[..., Any]:
        def declared(x: Tensor, *args: Any, **kwargs: Any) -> Any:
            with outside_dispatch_modes():
                output = forward(x, *args, **kwargs)
                if isinstance(module, SpikingLayer):
                    state = args[0] if args else kwargs.get("state")
                    self._count_layer(name, module, x, state, output[0])
                else:
                    self._count_declared(name, module, x)
            return output

        def by_operators(*args: Any, **kwargs: Any) -> Any:
            self.counter.frames.append(Frame(name))
            try:
                output = forward(*args, **kwargs)
            finally:
                self.counter.frames.pop()
            if isinstance(module, _ACTIVATIONS):
                with outside_dispatch_modes():
                    self.outputs[module].add(output)
            return output

        return declared if isinstance(module, SpikingLayer | CountedModule) else by_operators

    def _count_declared(self, name: str, module: Any, x: Tensor) -> None:
        work, rows = self.work[name], x.shape[:-1].numel()
        for part, weights in self._weights[module].items():
            work.products(part).add(Operand.rows(x), weights)
        if any(operations := module.operations()):
            work.charge("neurons", operations, rows)
        work.words += 2 * rows * module.state_size

    def _count_layer(
        self, name: str, layer: SpikingLayer, x: Tensor, state: Any, spikes: Tensor
    ) -> None:
        work, fired = self.work[name], self.outputs[layer].add(spikes)
        for part, weights in self._weights[layer].items():
            products = work.products(part)
            products.add(Operand.rows(x) if part == "input" else fired, weights)
            if getattr(layer, part).bias is not None:
                work.words += fired.size * layer.width
            if part == "recurrent":
                unsent = Operand.rows(spikes[-1]).nonzero
                if state is not None and "s" in state:
                    unsent = unsent - Operand.rows(state["s"]).nonzero
                products.unsent += float(unsent @ weights.nonzero)

    def _charge_neurons(self) -> Iterator[str]:
        """Yields what could not be charged."""
        for layer, name in self.layers.items():
            work, output = self.work[name], self.outputs[layer]
            per_neuron: Operations | None = layer.neuron.operations(output.share)
            if per_neuron is None:
                yield f"{name}: {layer.neuron.name} does not define `operations`"
            else:
                work.charge("neurons", per_neuron, output.values)
            state = [
                v.numel() for k, v in layer.initial_state(1).items() if k not in ("s", *TRACES)
            ]
            words = 2 * sum(state) + sum(weight.numel() for weight in gates(layer))
            work.words += words * (output.values // layer.spec.size)

    def _unread(self) -> Iterator[str]:
        for name, module in self._modules():
            if isinstance(module, SpikingLayer | CountedModule):
                continue
            for key, parameter in module.named_parameters(name, recurse=False):
                if parameter.layout == torch.strided and (
                    parameter.untyped_storage() in self.counter.unread
                ):
                    yield f"{key}: no operator that was seen reads this parameter"


def gates(layer: SpikingLayer) -> list[Tensor]:
    """The weights of the matrix products within a neuron's step."""
    return [part.weight for part in layer.neuron.modules() if isinstance(part, nn.Linear)]


def _restore(module: nn.Module, forward: Any) -> None:
    del vars(module)["forward"]
    if forward is not None:
        vars(module)["forward"] = forward
