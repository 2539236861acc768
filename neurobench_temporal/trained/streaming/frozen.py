"""Traces a function of tensors to a short graph, in which all that is constant is computed."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.overrides import TorchFunctionMode

from ...base.torch_private import (
    is_fake,
    outside_dispatch_modes,
    record_graph,
    schema,
    tree_leaves,
)
from ...compiler.complex_pairs import real_graph
from ...compiler.graphs import evaluate, has_tag, name_of, named_arguments
from ...compiler.ir import Unsupported
from ...compiler.trace import cause, functional_graph

aten = torch.ops.aten
_KEEP_ORDER = {
    *("view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "select", "slice", "expand"),
    *("alias", "detach", "clone", "lift_fresh_copy", "cat", "stack"),
}
"""Operators that only reshape their one input, if they return as many values as it has."""
_TRANSPOSITIONS = {"t", "transpose", "permute"}
_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "gt"}
_DIRECT = {*_ARITHMETIC, "addmm", "mm", "reshape", "select", "stack", "cat", "sigmoid", "maximum"}


def _batch_norm(x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *options: Any) -> Any:
    uses_batch, _, eps = options
    if uses_batch:
        return NotImplemented
    scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
    shift, shape = (0 if bias is None else bias) - mean * scale, (-1, *[1] * (x.dim() - 2))
    return x * scale.view(shape) + shift.view(shape), x.new_empty(0), x.new_empty(0)


_SIMPLER = {
    aten.native_batch_norm.default: _batch_norm,
    aten.unbind.int: lambda x, dim=0: [x.select(dim, n) for n in range(x.shape[dim])],
    aten.split.Tensor: lambda x, size, dim=0: [
        aten.slice(x, dim, start, start + size) for start in range(0, x.shape[dim], size)
    ],
}
"""Operators with several results, which are slow in ONNX and which old exporters fail on."""


def frozen(
    function: Callable[..., Any], examples: Sequence[Tensor], *, real: bool = False
) -> fx.GraphModule:
    """Return the graph of `function(*examples)`, for inputs of just those shapes and dtypes.

    With `real`, complex values become pairs of real ones. Raises `Unsupported` if Python reads a
    value that depends on the inputs, or if the function draws random numbers or has side effects.
    """

    def run(tensors: list[Tensor]) -> Any:
        with _ConstantsAtOnce():
            return function(*tensors)

    def record(target: Any) -> fx.GraphModule:
        # Copies, since the tracer takes one tensor that is given twice for one input.
        return record_graph(
            lambda tensors: target(tensors), [x.clone() for x in examples], _SIMPLER
        )

    onednn: Any = torch.backends.mkldnn
    was_enabled, onednn.enabled = onednn.enabled, False  # Its LSTM is one opaque operator.
    try:
        with torch.inference_mode(False), torch.no_grad():
            module = functional_graph(run, record)
            if real and (in_pairs := real_graph(module, 0)):
                module = record(in_pairs)
    except Unsupported:
        raise
    except Exception as error:
        raise Unsupported(f"its step cannot be traced: {cause(error)}") from error
    finally:
        onednn.enabled = was_enabled
    for node in module.graph.nodes:
        if has_tag(node, torch.Tag.nondeterministic_seeded):
            raise Unsupported(f"its step draws random numbers with `{name_of(node)}`")
    with torch.inference_mode(False), torch.no_grad():
        return _simplified(module)


class _ConstantsAtOnce(TorchFunctionMode):
    """Computes on real tensors, such as weights, for real, so that Python may read the result."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if not tensors or any(map(is_fake, tensors)):
            return function(*args, **kwargs or {})
        with outside_dispatch_modes():
            return function(*args, **kwargs or {})


def _simplified(module: fx.GraphModule) -> fx.GraphModule:
    """A graph without constant or repeated operations, and with each run of reshapes as one."""
    graph = fx.Graph()
    known: dict[fx.Node, Any] = {}
    held: dict[str, Tensor] = {}
    new: dict[fx.Node, fx.Node] = {}
    origins: dict[fx.Node, fx.Node] = {}
    made: dict[str, fx.Node] = {}

    def copy_of(node: fx.Node) -> fx.Node:
        if node not in new:
            held[name := f"constant{len(held)}"] = known[node].detach()
            new[node] = graph.get_attr(name)
        return new[node]

    def call(node: fx.Node, target: Any, args: Any, kwargs: Any) -> fx.Node:
        args, kwargs = fx.node.map_arg((args, kwargs), copy_of)
        if (key := repr((target, args, kwargs))) not in made:
            made[key] = graph.call_function(target, tuple(args), dict(kwargs))
            made[key].meta["val"] = node.meta.get("val")
        return made[key]

    for node in module.graph.nodes:
        if node.op == "placeholder":
            new[node] = graph.placeholder(f"input{len(new)}")
            new[node].meta["val"] = node.meta["val"]
        elif node.op == "output":
            graph.output(tuple(map(copy_of, tree_leaves(node.args))))
        elif all(source in known for source in node.all_input_nodes):
            known[node] = evaluate(node, known)
        elif (source := _reshaped(node)) is not None:
            origin = origins[node] = origins.get(source, source)
            shape = list(node.meta["val"].shape)
            is_same = list(origin.meta["val"].shape) == shape
            new[node] = (
                copy_of(origin)
                if is_same
                else call(node, aten.reshape.default, (origin, shape), {})
            )
        else:
            new[node] = call(node, node.target, node.args, node.kwargs)
    simple = fx.GraphModule(held, graph)
    simple.graph.eliminate_dead_code()
    return fx.GraphModule(simple, simple.graph)


def _reshaped(node: Any) -> fx.Node | None:
    """The node whose values this one has, in the same order, or None."""
    if not node.all_input_nodes or not isinstance(result := node.meta.get("val"), Tensor):
        return None
    name, source = name_of(node), node.all_input_nodes[0]
    if name == "select" and name_of(source) == "stack":
        stack, (_, axis, index) = named_arguments(source), node.args
        if (axis - stack["dim"]) % (result.dim() + 1) == 0:
            return stack["tensors"][index]
    given = source.meta.get("val")
    if not isinstance(given, Tensor) or given.numel() != result.numel():
        return None
    if name in _TRANSPOSITIONS:
        moved = node.target(torch.empty(given.shape, device="meta"), *node.args[1:])
        return source if moved.is_contiguous() else None
    return source if name in _KEEP_ORDER and given.dtype == result.dtype else None


def quickened(module: fx.GraphModule) -> Callable[..., tuple[Tensor, ...]]:
    """The graph as a function with the least overhead for each operator. It changes `module`."""
    for node in list(module.graph.nodes):
        if node.target is aten._to_copy.default and node.kwargs.keys() == {"dtype"}:
            node.op, node.target, node.args = (
                "call_method",
                "type",
                (*node.args, node.kwargs["dtype"]),
            )
            node.kwargs = {}
        if not schema(node.target) or name_of(node) not in _DIRECT or node.kwargs:
            continue
        if name_of(node) in _ARITHMETIC:
            first, second, *others = node.args
            like = first.meta.get("val")
            if others:
                continue
            is_float = like is not None and like.is_cpu and like.dtype == torch.float32
            if isinstance(second, int | float) and (is_float or isinstance(second, int)):
                # PyTorch would make a tensor of the number at every call.
                dtype = torch.float32 if is_float else torch.int64
                module.register_buffer(
                    name := f"{node.name}_number", torch.tensor(second, dtype=dtype)
                )
                with module.graph.inserting_before(node):
                    node.args = first, module.graph.get_attr(name)
        node.target = getattr(torch, name_of(node))
    module.recompile()
    vars(module).update(module.named_buffers(remove_duplicate=False))  # Skips `__getattr__`.
    return module.forward
