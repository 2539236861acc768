"""Helpers for the operations of a traced `torch.fx` graph."""

import operator
from collections.abc import Container, Iterable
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


def ancestors(roots: Iterable[fx.Node], ends: Container[fx.Node] = ()) -> set[fx.Node]:
    """Return `roots` and all that they are computed from, without `ends` and what lies behind."""
    found, pending = set(), list(roots)
    while pending:
        if (operation := pending.pop()) not in found and operation not in ends:
            found.add(operation)
            pending += operation.all_input_nodes
    return found
