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
    loads = dict(step.loads)

    def waiting(nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if node.op in VECTORISED and node not in loads]

    def part(stores: list[Any], sums: list[Any], gate: Node | None = None) -> Pointwise:
        nodes = in_order((node for node, _ in (*stores, *sums)), loads)
        read = {n: loads[n] for n in in_order([*nodes, *filter(None, [gate])], loads) if n in loads}
        return replace(step, nodes=nodes, loads=read, stores=stores, sums=sums, gate=gate)

    while found := waiting(in_order([*step.nodes, *filter(None, [step.gate])], loads)):
        ready = [node for node in found if not waiting(in_order(node.args, loads))]
        places = {n: Place(Buffer("row", step.width, kept=False, lasting=False)) for n in ready}
        yield part([(node.args[0], place) for node, place in places.items()], [])
        yield from (Apply(node.op, place) for node, place in places.items())
        loads |= places
    yield part(step.stores, step.sums, step.gate)
