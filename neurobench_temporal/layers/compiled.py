"""A layer's call as one custom operator, which `torch.compile` places in its graph unopened.

The operator runs the layer as usual, on copies of its tensors, and keeps the autograd graph for as
long as a token among its outputs lives. The backward operator finds that graph by the token.
"""

import ast
import itertools
import threading
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..base.devices import forked_random
from ..base.errors import UserError
from ..base.precision import autocast_dtype
from ..base.snapshot import undoing
from ..base.torch_private import (
    dynamo_purpose,
    has_other_hooks,
    outside_dynamo,
    swapped,
    while_tracing,
    with_autograd,
    without_saved_tensor_hooks,
)
from ..contracts.handles import SpikingLayer
from ..contracts.state import RECORDED
from .endings import recorded_names
from .weights import run_on_present_weights

Shapes = tuple[tuple[str, tuple[int, ...]], ...]
"""The name of each state variable, and its shape after the batch axis."""

_layers: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_graphs: dict[int, tuple[list[Tensor], list[Tensor]]] = {}
"""By token, the outputs and inputs of a call that may yet be differentiated."""
_tokens = itertools.count()


class _StandIn(nn.Linear):
    def __init__(self) -> None:
        nn.Module.__init__(self)


class Handle:
    """What belongs to one layer object, and is made anew for a copy of it."""

    def __init__(self, layer: SpikingLayer, variables: Shapes) -> None:
        _layers[id(layer)] = layer
        self.number, self.variables = id(layer), variables
        self.key = torch.tensor(self.number, device="cpu")
        """The number as a graph's input, so that layers of one shape share the graph."""
        self.lock = threading.RLock()
        """Held during a call, which may exchange the layer's tensors and synapses."""
        self.stand_ins: dict[str, nn.Module] = defaultdict(_StandIn)

    def __getstate__(self) -> dict[str, Any]:
        return {"variables": self.variables}

    @staticmethod
    def variables_of(layer: SpikingLayer) -> Shapes:
        """The shapes of the state; none if that fails, as the first call will then report."""
        with suppress(UserError), forked_random(), undoing(layer):
            return tuple((k, tuple(v.shape[1:])) for k, v in layer.initial_state(1).items())
        return ()


class _Call(NamedTuple):
    """What the operator needs besides tensors. It is passed as text."""

    variables: Shapes
    record: tuple[str, ...]
    state: tuple[str, ...]
    parameters: tuple[str, ...]
    buffers: tuple[str, ...]


def run_in_graph(
    layer: SpikingLayer,
    x: Tensor,
    state: Mapping[str, Tensor],
    lengths: Tensor | None,
    record: bool | tuple[str, ...],
) -> tuple[Tensor, Mapping[str, Tensor]]:
    """`run_on_present_weights`, for `torch.compile` and a strict `torch.export` to trace."""
    variables, exports = layer.handle.variables, _prepare(None)
    if obstacle := _obstacle(layer):
        _prepare(obstacle)
        return outside_dynamo(run_on_present_weights, layer, x, state, lengths, record)
    parameters, buffers = dict(layer.named_parameters()), dict(layer.named_buffers())
    names = recorded_names(layer, [name for name, _ in variables], record)
    call = _as_text(variables, names, tuple(state), tuple(parameters), tuple(buffers))
    tensors = [x, *state.values(), *parameters.values(), *buffers.values()]
    if exports:
        outputs = _unrolled(layer.handle.number, call, tensors, lengths)
    else:
        wanted = [torch.is_grad_enabled() and tensor.requires_grad for tensor in tensors]
        mixed = autocast_dtype(x.device)
        outputs = torch.ops.ntb.run_layer(tensors, layer.handle.key, lengths, call, wanted, mixed)
    keys = _keys(variables, names)
    if any(module.training for module in layer.modules()) and not exports:
        for buffer, updated in zip(buffers.values(), outputs[1 + len(keys) :]):  # noqa: B905
            buffer.copy_(updated.detach())
    return outputs[0], dict(zip(keys, outputs[1 : 1 + len(keys)]))  # noqa: B905


def _obstacle(layer: SpikingLayer) -> str | None:
    if layer.delayed or not layer.handle.variables:
        return "the shape of its state is not fixed, as with learned delays"
    for path, module in layer.named_modules():
        if path and has_other_hooks(module):
            return "a module inside it has a hook"
    return None


@while_tracing
def _prepare(obstacle: str | None) -> bool:
    """Return whether this is an export. Refuse an obstacle unless the graph may break there."""
    purpose = dynamo_purpose()
    if obstacle and purpose != "compile":
        raise UserError(
            f"This spiking layer cannot be one operator of a graph, as {obstacle}. "
            "Use torch.compile without fullgraph, or torch.jit.trace."
        )
    torch.compiler.allow_in_graph(_unrolled)
    return purpose == "export"


@while_tracing
def _as_text(*fields: Any) -> str:
    return repr(fields)


def _keys(variables: Shapes, record: Sequence[str]) -> list[str]:
    return [*(name for name, _ in variables), "t", *(RECORDED + name for name in record)]


def _unrolled(number: int, text: str, tensors: list[Tensor], lengths: Tensor | None) -> Any:
    """The spikes, the tensors of `_keys` and the buffers. An export records its operators."""
    layer, call = _layers[number], _Call(*ast.literal_eval(text))
    x, *rest = tensors
    state = dict(zip(call.state, rest, strict=False))
    own = dict(zip((*call.parameters, *call.buffers), rest[len(state) :], strict=True))
    with layer.handle.lock, swapped(layer, own):  # type: ignore[union-attr]
        spikes, final = run_on_present_weights(layer, x, state, lengths, call.record)
        buffers = [layer.get_buffer(name) for name in call.buffers]
    shapes = tuple((k, v.shape[1:]) for k, v in final.items() if k != "t" and RECORDED not in k)
    if dict(shapes) != dict(call.variables):
        raise UserError(
            "This layer's state has changed its variables or shapes since the layer was made, "
            "which torch.compile cannot follow. Make a new layer."
        )
    return [spikes, *(final[key] for key in _keys(call.variables, call.record)), *buffers]


def _copy(tensor: Tensor) -> Tensor:
    """The compiled graph may reuse the memory of an operator's inputs and outputs."""
    return tensor.detach().clone(memory_format=torch.contiguous_format)


def _forward(
    tensors: list[Tensor],
    key: Tensor,
    lengths: Tensor | None,
    text: str,
    wanted: list[bool],
    mixed: torch.dtype | None,
) -> list[Tensor]:
    autocast = torch.autocast(tensors[0].device.type, mixed, enabled=mixed is not None)
    with (
        with_autograd(),
        without_saved_tensor_hooks(),
        torch.set_grad_enabled(any(wanted)),
        autocast,
    ):
        inputs = [_copy(t).requires_grad_(w) for t, w in zip(tensors, wanted, strict=True)]
        ends = None if lengths is None else _copy(lengths)
        outputs = outside_dynamo(_unrolled, int(key), text, inputs, ends)
    token = torch.tensor(number := next(_tokens), device="cpu")
    if any(wanted):
        _graphs[number] = outputs, [tensor for tensor in inputs if tensor.requires_grad]
        weakref.finalize(token.untyped_storage(), _graphs.pop, number)
    return [*map(_copy, outputs), token]


def _forward_shapes(tensors: list[Tensor], key: Tensor, _: Any, text: str, *__: Any) -> Any:
    call, x = _Call(*ast.literal_eval(text)), tensors[0]
    shapes, (steps, batch) = dict(call.variables), x.shape[:2]
    buffers = tensors[len(tensors) - len(call.buffers) :]
    return [
        x.new_empty(steps, batch, *shapes["s"]),
        *(x.new_empty(batch, *shape) for shape in shapes.values()),
        key.new_empty(()),
        *(x.new_empty(steps, batch, *shapes[name]) for name in call.record),
        *(buffer.new_empty(buffer.shape) for buffer in buffers),
        key.new_empty(()),
    ]


def _backward(token: Tensor, gradients: list[Tensor | None], _: list[Tensor]) -> list[Tensor]:
    outputs, inputs = _graphs[int(token)]
    pairs = zip(outputs, gradients, strict=False)
    used = [(end, given) for end, given in pairs if end.requires_grad and given is not None]
    if not used:
        return [torch.zeros_like(tensor) for tensor in inputs]
    ends, weights = zip(*used, strict=True)
    with with_autograd():
        found = torch.autograd.grad(ends, inputs, weights, True, materialize_grads=True)
    return [*map(_copy, found)]


def _backward_shapes(_: Tensor, __: Any, inputs: list[Tensor]) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs]


def _keep(ctx: Any, inputs: Any, output: list[Tensor]) -> None:
    tensors, *_, ctx.wanted, _ = inputs
    ctx.save_for_backward(output[-1], *itertools.compress(tensors, ctx.wanted))


def _differentiate(ctx: Any, gradients: list[Tensor | None]) -> Any:
    token, *inputs = ctx.saved_tensors
    found = iter(torch.ops.ntb.run_layer_backward(token, gradients, inputs))
    return [next(found) if wanted else None for wanted in ctx.wanted], *[None] * 5


def _define(name: str, schema: str, run: Any, shapes: Any) -> None:
    # As a step may draw random numbers, equal calls must not be merged or repeated.
    torch.library.define(name, schema, tags=[torch.Tag.nondeterministic_seeded])
    torch.library.impl(name, "CompositeExplicitAutograd", run)
    torch.library.register_fake(name, shapes)


_define(
    "ntb::run_layer",
    "(Tensor[] tensors, Tensor key, Tensor? lengths, str text, bool[] wanted, ScalarType? mixed)"
    " -> Tensor[]",
    _forward,
    _forward_shapes,
)
_define(
    "ntb::run_layer_backward",
    "(Tensor token, Tensor?[] gradients, Tensor[] inputs) -> Tensor[]",
    _backward,
    _backward_shapes,
)
torch.library.register_autograd("ntb::run_layer", _differentiate, setup_context=_keep)
