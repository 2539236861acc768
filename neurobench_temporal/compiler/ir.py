"""The intermediate representation (IR): a node is a row of floats for one sample and time step."""

from __future__ import annotations

import weakref
from collections.abc import Container, Iterable, Mapping
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx


class Unsupported(Exception):
    """Raised when a step cannot be compiled. The message gives the reason."""

    operation: fx.Node | None = None
    """The traced operation that could not be lowered, if a single one is the cause."""


class Op(StrEnum):
    """The operation of a `Node`. Each member equals its name in lower case: `Op.ADD == "add"`."""

    # Leaves. Their `key` is the Field to read, where there can be several.
    INPUT = auto()
    OUTPUT_GRADIENT = auto()
    STATE = auto()  # Before the step.
    STATE_GRADIENT = auto()  # After the step.
    SIGNAL = auto()
    TIME = auto()  # The index of the step.
    LITERAL = auto()  # The number `key`, written into the code.
    CONSTANT = auto()  # Program.constants[key]
    VECTOR = auto()  # Binding.vectors[key]

    PRODUCT = auto()  # Its argument times Binding.matrices[key].
    # The spike history: Σ_k taps[k] · its first argument k steps earlier in the loop. Backward,
    # its second argument is the spikes that were sent, from which the taps' gradient follows.
    DELAY = auto()
    RANK = auto()  # Each value's place in its row from 0, by descending value and then by column.

    # All others are pointwise. Comparisons give 0 or 1.
    WHERE = auto()  # The second argument where the first is not 0, else the third.
    ADD, SUB, MUL, DIV = "add", "sub", "mul", "div"
    LT, LE, EQ, NE = "lt", "le", "eq", "ne"
    ABSOLUTE, NEAREST, POWER = "absolute", "nearest", "power"  # In C: fabs, rint, pow.
    # These have the same name in C's math library and in PyTorch.
    FLOOR, FMOD, COPYSIGN, SQRT = "floor", "fmod", "copysign", "sqrt"
    EXP, EXP2, EXPM1, ERF, ERFC = "exp", "exp2", "expm1", "erf", "erfc"
    LOG, LOG2, LOG10, LOG1P = "log", "log2", "log10", "log1p"
    SIN, COS, TAN, ASIN, ACOS, ATAN, ATAN2 = "sin", "cos", "tan", "asin", "acos", "atan", "atan2"
    SINH, COSH, ASINH, ACOSH, ATANH = "sinh", "cosh", "asinh", "acosh", "atanh"


ACROSS_COLUMNS = (Op.PRODUCT, Op.DELAY, Op.RANK)
"""The operations that are not pointwise. Each is a pass of its own."""


class Field(NamedTuple):
    """A part of a named tensor that kernels handle as one row of `width` values per sample.

    It is all of a tensor [B, N] if `branch` is None, and else one branch of a tensor [B, N, K].
    """

    name: str
    branch: int | None
    width: int

    def of(self, tensor: Tensor) -> Tensor:
        """Return this part of `tensor` as a view [..., N]."""
        return tensor if self.branch is None else tensor[..., self.branch]


def join_branches(rows: Mapping[Field, Tensor]) -> dict[str, Tensor]:
    """Undo `Field.of`: return each name's tensor, with its branches stacked on the last axis."""
    groups: dict[str, dict[int | None, Tensor]] = {}
    for field, row in rows.items():
        groups.setdefault(field.name, {})[field.branch] = row
    return {
        name: group[None] if None in group else torch.stack([*group.values()], -1)
        for name, group in groups.items()
    }


@dataclass(frozen=True, eq=False)
class Node:
    """A row of `width` floats: the result of `op` on `args`. `Op` says what `key` means.

    Create nodes with `node`, or with arithmetic on other nodes. Equal nodes are then the same
    object, so a common subexpression is computed once.
    """

    op: Op
    args: tuple[Node, ...]
    width: int
    key: Any = None

    def apply(self, op: Op, *others: Operand) -> Node:
        return node(op, (self, *map(self.like, others)), self.width)

    def like(self, value: Operand) -> Node:
        """Return `value` as a node; a number becomes a literal of this node's width."""
        return value if isinstance(value, Node) else leaf(Op.LITERAL, self.width, float(value))

    @property
    def is_comparison(self) -> bool:
        return self.op in (Op.LT, Op.LE, Op.EQ, Op.NE)

    def equals(self, number: float) -> bool:
        return self.op == Op.LITERAL and self.key == number

    def __add__(self, other: Operand) -> Node:
        right = self.like(other)
        return right if self.equals(0) else self if right.equals(0) else self.apply(Op.ADD, right)

    def __sub__(self, other: Operand) -> Node:
        return self if self.like(other).equals(0) else self.apply(Op.SUB, other)

    def __mul__(self, other: Operand) -> Node:
        right = self.like(other)
        if self.equals(0) or right.equals(1):
            return self
        return right if right.equals(0) or self.equals(1) else self.apply(Op.MUL, right)

    def __truediv__(self, other: Operand) -> Node:
        return self.apply(Op.DIV, other)

    def __rsub__(self, other: float) -> Node:
        return self.like(other) - self

    def __neg__(self) -> Node:
        return self * -1

    def __lt__(self, other: Operand) -> Node:
        return self.apply(Op.LT, other)

    def __le__(self, other: Operand) -> Node:
        return self.apply(Op.LE, other)

    def __gt__(self, other: Operand) -> Node:
        return self.like(other) < self

    def __ge__(self, other: Operand) -> Node:
        return self.like(other) <= self

    def where(self, chosen: Operand, otherwise: Operand) -> Node:
        if self.like(chosen) is self.like(otherwise):
            return self.like(chosen)
        return self.apply(Op.WHERE, chosen, otherwise)


Operand = Node | float

_nodes: weakref.WeakValueDictionary[tuple[Any, ...], Node] = weakref.WeakValueDictionary()


def node(op: Op, args: tuple[Node, ...], width: int, key: Any = None) -> Node:
    return _nodes.setdefault((op, args, width, key), Node(op, args, width, key))


def leaf(op: Op, width: int, key: Any = None) -> Node:
    return node(op, (), width, key)


def in_order(roots: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """Return the roots and all that they need, arguments first. `known` nodes count as leaves."""
    ordered: dict[Node, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        current, expanded = pending.pop()
        if expanded or current in known:
            ordered[current] = None
        elif current not in ordered:
            pending += [(current, True), *((arg, False) for arg in reversed(current.args))]
    return list(ordered)
