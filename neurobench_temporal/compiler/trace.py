"""Records a layer's step, and the backward step that PyTorch derives from it, as one graph."""

import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx

from ..base.blame import PluginError
from ..base.devices import isolated
from ..base.quick_trace import quick_graph
from ..base.torch_private import gradients_of, layer_tensors, record_graph, schema, swapped
from ..contracts.state import HISTORY, State
from ..layers.history import ARRIVING
from ..layers.layer import SpikingLayer
from ..layers.placement import unplaced
from .complex_pairs import real_graph
from .decompositions import decompositions
from .ir import Unsupported
from .purity import Operations, Reads, Watcher

TRACE_BATCH = 3

Slot = tuple[str, str]
"""A role and a name, such as ("state", "v") or ("tensor", "input.weight")."""


@dataclass(frozen=True)
class Trace:
    """The graph of one step forward and backward, and the meaning of its inputs and outputs."""

    module: fx.GraphModule
    inputs: dict[Slot, fx.Node]
    """Roles: tensor, input, state, signal, time, state_gradient, output_gradient."""
    examples: dict[Slot, Tensor]
    next_state: dict[str, fx.Node]
    gradients: dict[Slot, fx.Node]
    """The gradient of each input that has one."""


class ExampleStep:
    """One step of a layer, forward and backward, as a function of example tensors.

    What the layer's code uses on the way is added to `reads`.
    """

    def __init__(self, layer: SpikingLayer, like: Tensor, reads: Reads, batch: int) -> None:
        self.layer, self.module, self.reads, self.like = layer, unplaced(layer), reads, like

        def rows(*shape: int) -> Tensor:
            return like.new_zeros(batch, *shape)

        with isolated(like.device):
            x = (
                rows(layer.spec.in_features or 0)
                if layer.fuses_input
                else rows(*layer.current_shape)
            )
            with Watcher(self.module, reads, strict=False):
                call = layer.plan(1, batch, None, x)
            examples = {("tensor", k): value.detach() for k, value in layer_tensors(layer).items()}
            examples["input", "x"] = x
            examples["time", ""] = rows(layer.spec.size)
            examples["output_gradient", ""] = rows(layer.spec.size)
            self.delays_each_synapse = call.taps is not None and call.taps.dim() > 2
            if layer.delayed:  # Kernels keep it in a ring buffer, or never see it.
                del call.state[HISTORY]
            if call.taps is not None:
                examples["signal", ARRIVING] = rows(layer.spec.size)
            for name, value in call.state.items():
                examples["state", name] = rows(*value.shape[1:])
                examples["state_gradient", name] = rows(*value.shape[1:])
                if name in layer.recorded:
                    examples["output_gradient", name] = rows(*value.shape[1:])
            for name, value in call.signals.items():
                examples["signal", name] = rows(*value.shape[2:])
        learned = {("tensor", k) for k, p in layer.named_parameters() if p.is_floating_point()}
        self.examples = examples
        self.variables = [
            s for s in examples if s in learned or s[0] in ("input", "state", "signal")
        ]

    def observe(self, *, gradients: bool = True) -> list[tuple[Any, str]]:
        """Run on real tensors and return the forward operations. Raises `Impure`."""
        watcher = Watcher(self.module, self.reads, strict=True)
        # On one thread, so that the watcher also follows the backward pass on a GPU.
        with isolated(self.like.device), torch.autograd.set_multithreading_enabled(False):
            tensors = [example.clone() for example in self.examples.values()]
            operations = Operations(watcher, tensors)
            with torch.set_grad_enabled(gradients):
                self._run(tensors, watcher, operations)
        return operations.found

    def trace(self, *, with_lines: bool = False) -> Trace:
        """Record the graph. `with_lines` puts the user's line into each node's `stack_trace`."""
        if self.delays_each_synapse:
            raise Unsupported("it has a delay for each synapse, and kernels one for each source")
        marker = _marking_lines(self.reads) if with_lines else nullcontext()
        try:
            with isolated(self.like.device), fx.traceback.preserve_node_meta():
                module = self._record(
                    lambda values: self._run(values, marker, nullcontext()), with_lines
                )
        except Unsupported:
            raise
        except Exception as error:
            raise Unsupported(f"its step cannot be traced: {cause(error)}") from error
        state_names = [name for role, name in self.examples if role == "state"]
        outputs: Any = module.graph.output_node().args[0]
        gradients = zip(self.variables, outputs[len(state_names) :], strict=True)
        return Trace(
            module,
            dict(zip(self.examples, module.graph.find_nodes(op="placeholder"), strict=True)),
            self.examples,
            dict(zip(state_names, outputs, strict=False)),
            {slot: gradient for slot, gradient in gradients if gradient is not None},
        )

    def _run(
        self,
        tensors: list[Tensor],
        around_both: AbstractContextManager[Any],
        around_forward: AbstractContextManager[Any],
    ) -> list[Tensor | None]:
        """The next state, and then the gradient of each variable."""
        given = dict(zip(self.examples, tensors, strict=True))
        if torch.is_grad_enabled():
            given |= {slot: given[slot].detach().requires_grad_() for slot in self.variables}

        def of(role: str) -> dict[str, Tensor]:
            return {name: value for (found, name), value in given.items() if found == role}

        x, state, signals = given["input", "x"], State(of("state")), of("signal")
        signals["t"], through_input = given["time", ""], self.layer.fuses_input
        gradients: tuple[Tensor | None, ...] = (None,) * len(self.variables)
        with swapped(self.module, of("tensor")), around_both:
            with around_forward:
                after = self.layer.step(x, state, signals, through_input=through_input)
            incoming = of("state_gradient")
            for name, gradient in of("output_gradient").items():
                incoming[name or "s"] = incoming[name or "s"] + gradient
            if names := [name for name, value in after.items() if value.requires_grad]:
                gradients = gradients_of(
                    [after[name] for name in names],
                    [given[slot] for slot in self.variables],
                    [incoming[name] for name in names],
                )
        return [*(after[name] for name in state), *gradients]

    def _record(self, function: Callable[..., Any], with_lines: bool) -> fx.GraphModule:
        def record(target: Any) -> fx.GraphModule:
            given = target, list(self.examples.values()), decompositions()
            return (not with_lines and quick_graph(*given)) or record_graph(*given)

        module = functional_graph(function, record)
        if in_pairs := real_graph(module, len(layer_tensors(self.layer))):
            module = record(lambda values: in_pairs(values))
        return module


@contextmanager
def _marking_lines(reads: Reads) -> Iterator[None]:
    """Tell the tracer which of the user's lines each operation comes from."""

    def mark(frame: FrameType, event: str, _: Any) -> Any:
        if id(frame.f_globals) not in reads.variables:
            return None
        if event == "return" and frame.f_back and id(frame.f_back.f_globals) in reads.variables:
            frame = frame.f_back  # The rest of the caller's line is still to run.
        fx.traceback.set_stack_trace([f"{frame.f_code.co_filename}, line {frame.f_lineno}"])
        return mark

    outer = sys.gettrace()
    sys.settrace(mark)
    try:
        yield
    finally:
        sys.settrace(outer)


def cause(error: Exception) -> str:
    """Why tracing raised this error."""
    text = str(error).strip().partition("\n")[0]
    if "data-dependent" in text:
        where = f" ({error.where})" if isinstance(error, PluginError) else ""
        return f"it reads a tensor's value in Python, as `if` and `.item()` do{where}"
    return text


def functional_graph(
    function: Callable[..., Any], record: Callable[[Any], fx.GraphModule]
) -> fx.GraphModule:
    """Record a function of a list of tensors, with no operation that works in place."""
    module = record(function)
    if _mutates(module):
        run = functools.partial(fx.Interpreter(module).run, enable_io_processing=False)
        module = record(torch.func.functionalize(lambda values: run(*values)))
    if _mutates(module):
        raise Unsupported("its step changes an argument or a buffer in place")
    return module


def _mutates(module: fx.GraphModule) -> bool:
    return any(getattr(schema(node.target), "is_mutable", False) for node in module.graph.nodes)
