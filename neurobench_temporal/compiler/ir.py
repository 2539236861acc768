"""The intermediate representation: a node is a row of floats, for one sample at one step.

Leaves
    input                       a `Field` of the layer's input
    output_gradient             the gradient that reaches its output
    state, state_gradient       a `Field` before the step, and its gradient after the step
    signal                      a `Field` of values known in advance
    time                        the index of the step
    literal                     a number that is part of the code
    constant, vector            the number or row of that index among the kernel's arguments
product
    its argument times the matrix of that index among the kernel's arguments
Everything else is pointwise. Comparisons give 0 or 1.
"""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Unsupported(Exception):
    """The step does something that has no kernel. The message says what."""


class Field(NamedTuple):
    """One row of a named tensor: all of [B, N], or one branch of [B, N, K]."""

    name: str
    branch: int | None
    width: int

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self.branch is None else tensor[..., self.branch]


def join_branches(rows: Mapping[Field, Tensor]) -> dict[str, Tensor]:
    """The named tensors that these are the rows of."""
    groups: dict[str, dict[int | None, Tensor]] = {}
    for field, row in rows.items():
        groups.setdefault(field.name, {})[field.branch] = row
    return {
        name: group[None] if None in group else torch.stack([*group.values()], -1)
        for name, group in groups.items()
    }


@dataclass(frozen=True, eq=False)
class Node:
    """Make nodes with `node`: equal ones are then one object, and are computed once."""

    op: str
    args: tuple[Node, ...]
    width: int
    key: Any = None

    def apply(self, op: str, *others: Operand) -> Node:
        return node(op, (self, *map(self.like, others)), self.width)

    def like(self, value: Operand) -> Node:
        return value if isinstance(value, Node) else leaf("literal", self.width, float(value))

    def equals(self, number: float) -> bool:
        return self.op == "literal" and self.key == number

    def __add__(self, other: Operand) -> Node:
        right = self.like(other)
        return right if self.equals(0) else self if right.equals(0) else self.apply("add", right)

    def __sub__(self, other: Operand) -> Node:
        return self if self.like(other).equals(0) else self.apply("sub", other)

    def __mul__(self, other: Operand) -> Node:
        right = self.like(other)
        if self.equals(0) or right.equals(1):
            return self
        return right if right.equals(0) or self.equals(1) else self.apply("mul", right)

    def __truediv__(self, other: Operand) -> Node:
        return self.apply("div", other)

    def __rsub__(self, other: float) -> Node:
        return self.like(other) - self

    def __neg__(self) -> Node:
        return self * -1

    def __lt__(self, other: Operand) -> Node:
        return self.apply("lt", other)

    def __le__(self, other: Operand) -> Node:
        return self.apply("le", other)

    def __gt__(self, other: Operand) -> Node:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Node:
        return self.like(other) <= self

    def where(self, chosen: Operand, otherwise: Operand) -> Node:
        if self.like(chosen) is self.like(otherwise):
            return self.like(chosen)
        return self.apply("where", chosen, otherwise)


Operand = Node | float

_nodes: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()


def node(op: str, args: tuple[Node, ...], width: int, key: Any = None) -> Node:
    return _nodes.setdefault((op, args, width, key), Node(op, args, width, key))


def leaf(op: str, width: int, key: Any = None) -> Node:
    return node(op, (), width, key)


def in_order(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """The roots and what they need, arguments first, not looking behind `known` nodes."""
    ordered: dict[Node, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        current, expanded = pending.pop()
        if expanded or current in known:
            ordered[current] = None
        elif current not in ordered:
            pending += [(current, True), *((arg, False) for arg in reversed(current.args))]
    return list(ordered)
