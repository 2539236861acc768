"""Helpers for the operations of a traced `torch.fx` graph."""

import operator
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import torch
from torch import fx

from ..base.torch_private import schema


def name_of(operation: fx.Node) -> str:
    """Return the operator's name, with its namespace unless it is one of PyTorch's own."""
    target = getattr(operation.target, "overloadpacket", operation.target)
    is_foreign = getattr(operation.target, "namespace", "aten") not in ("aten", "prims")
    return str(target) if is_foreign else getattr(target, "__name__", "constant")


def has_tag(operation: fx.Node, tag: torch.Tag) -> bool:
    return tag in getattr(operation.target, "tags", ())


def named_arguments(operation: fx.Node) -> dict[str, Any]:
    """Return an operator's arguments by name, with the defaults of those left out."""
    declared = {a.name: a.default_value for a in schema(operation.target).arguments}
    return declared | dict(zip(declared, operation.args, strict=False)) | operation.kwargs


def evaluate(operation: fx.Node, values: dict[fx.Node, Any]) -> Any:
    """Run one operation on the `values` of its inputs."""
    if operation.op == "get_attr":
        return operator.attrgetter(str(operation.target))(operation.graph.owning_module)
    args, kwargs = fx.node.map_arg((operation.args, operation.kwargs), values.__getitem__)
    return operation.target(*args, **kwargs)  # type: ignore[operator]


def as_function(
    root: fx.GraphModule,
    inputs: Iterable[fx.Node],
    operations: Iterable[fx.Node],
    outputs: Iterable[fx.Node],
) -> Callable[..., Sequence[Any]]:
    """Return a part of the graph as Python code, which runs faster than `evaluate` does."""
    graph = fx.Graph()
    copies = {node: graph.placeholder(f"input_{n}") for n, node in enumerate(inputs)}
    for operation in operations:
        if operation not in copies:
            copies[operation] = graph.node_copy(operation, copies.__getitem__)
            copies[operation].meta = {}
    graph.output([copies[node] for node in outputs])
    return fx.GraphModule(root, graph).forward


def ancestors(roots: Iterable[fx.Node], ends: Container[fx.Node] = ()) -> set[fx.Node]:
    """Return `roots` and all that they are computed from, without `ends` and what lies behind."""
    found, pending = set(), list(roots)
    while pending:
        if (operation := pending.pop()) not in found and operation not in ends:
            found.add(operation)
            pending += operation.all_input_nodes
    return found
