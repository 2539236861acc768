"""Records the graph that `record_graph` would, without the second that its imports take.

The function runs on tensors that have no values, and example tensors give the results' shapes.
"""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, fx

from .torch_private import (
    Hollow,
    TorchDispatchMode,
    composite_kernel,
    outside_dynamo,
    schema,
    tree_map_only,
)

_UNUSUAL = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.inplace_view}


class _Unusual(BaseException):
    """The function needs `record_graph`. No `except Exception` in a plugin can swallow it."""


def quick_graph(
    function: Callable[[list[Tensor]], Any],
    tensors: list[Tensor],
    decompositions: Mapping[Any, Any],
) -> fx.GraphModule | None:
    """Return `record_graph` of a pure function, or None if it fails or may depend on values."""
    try:
        return outside_dynamo(_Recorder(decompositions).record, function, tensors)
    except (_Unusual, Exception):
        return None


class _Recorder(TorchDispatchMode):
    has_values = False

    def __init__(self, decompositions: Mapping[Any, Any]) -> None:
        super().__init__()
        self.decompositions, self.graph = decompositions, fx.Graph()
        self.constants: dict[str, Tensor] = {}
        self.nodes: dict[Tensor, fx.Node] = {}
        self.examples: dict[Tensor, Tensor] = {}

    def record(self, function: Any, tensors: list[Tensor]) -> fx.GraphModule:
        inputs = [self.graph.placeholder(f"x{n}") for n in range(len(tensors))]
        given = list(map(self._track, map(Tensor.clone, tensors), inputs))
        try:
            with self:
                results = function(given)
            self.graph.output(tree_map_only(Tensor, self._node, results))
        finally:
            self.nodes, self.examples = {}, {}
        return fx.GraphModule(self.constants, self.graph)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace not in ("aten", "prims") or set(types) - {Hollow}:
            raise _Unusual
        examples = tree_map_only(Hollow, self.examples.__getitem__, (args, kwargs))
        if decompose := self.decompositions.get(func):
            decompose(*examples[0], **examples[1])  # What it imports must not be recorded.
        for define in filter(None, (decompose, composite_kernel(func))):
            with self:
                if (result := define(*args, **kwargs)) is not NotImplemented:
                    return result
        is_mutable = schema(func).is_mutable
        is_in_place = func.overloadpacket.__name__.endswith("_") and isinstance(args[0], Hollow)
        if _UNUSUAL.intersection(func.tags) or (is_mutable and not is_in_place):
            raise _Unusual
        if func is torch.ops.aten.lift_fresh.default:
            func = torch.ops.aten.lift_fresh_copy.default
        node = self.graph.call_function(func, *tree_map_only(Tensor, self._node, (args, kwargs)))
        result = func(*examples[0], **examples[1])
        if is_mutable:
            self.nodes[args[0]], node.meta["val"] = node, Hollow(result)
            return args[0]
        return self._track(result, node)

    def _track(self, example: Any, node: fx.Node) -> Any:
        """Return what stands for an operator's result."""
        if isinstance(example, tuple | list):
            parts = [
                self._track(part, self.graph.call_function(operator.getitem, (node, n)))
                for n, part in enumerate(example)
            ]
            node.meta["val"] = [Hollow(part) for part in example]
            return type(example)(parts)
        if not isinstance(example, Tensor) or example.layout != torch.strided:
            raise _Unusual
        if example.is_complex():  # A lazy conjugate would be recorded in another way.
            raise _Unusual
        hollow, node.meta["val"] = Hollow(example), Hollow(example)
        self.nodes[hollow], self.examples[hollow] = node, example
        return hollow

    def _node(self, tensor: Tensor) -> fx.Node:
        if tensor not in self.nodes:
            self.constants[name := f"constant{len(self.constants)}"] = tensor
            self.nodes[tensor] = self.graph.get_attr(name)
            self.nodes[tensor].meta["val"] = Hollow(tensor)
        return self.nodes[tensor]
