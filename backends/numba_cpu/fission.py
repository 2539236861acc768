"""Splits a pointwise pass at its costly functions, each of which gets a loop of its own.

A processor overlaps only a few dozen operations, so one long chain would leave it mostly waiting.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from neurobench_temporal.compiler import Buffer, Node, Op, Place, Pointwise, in_order

from .vector_math import VECTORISED


class Apply(NamedTuple):
    """A pass that replaces each value of a place with a function of it."""

    op: Op
    place: Place


def split(step: Pointwise) -> Iterator[Pointwise | Apply]:
    """Yield passes with the effect of that one. The cheap nodes that they share are repeated."""
    loads, gates = dict(step.loads), [step.gate] if step.gate else []

    def waiting(roots: Iterable[Node]) -> list[Node]:
        return [n for n in in_order(roots, loads) if n.op in VECTORISED and n not in loads]

    def part(stores: list[Any], sums: list[Any], gate: Node | None) -> Pointwise:
        nodes = in_order((node for node, _ in (*stores, *sums)), loads)
        return replace(step, nodes=nodes, loads=dict(loads), stores=stores, sums=sums, gate=gate)

    while found := waiting([*step.nodes, *gates]):
        ready = [node for node in found if not waiting(node.args)]
        places = {n: Place(Buffer("row", step.width, kept=False, lasting=False)) for n in ready}
        yield part([(node.args[0], place) for node, place in places.items()], [], None)
        yield from (Apply(node.op, place) for node, place in places.items())
        loads |= places
    yield part(step.stores, step.sums, step.gate)
