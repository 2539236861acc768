"""Splits a pointwise pass at its costly functions, each of which gets a loop of its own.

A processor overlaps only a few dozen operations, so one long chain would leave it mostly waiting.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from neurobench_temporal.compiler import Buffer, Node, Op, Place, Pointwise, in_order

from .vector_math import VECTORISED

_MOST_REPEATED = 8
"""A value of more operations is stored for the later passes that need it."""


class Apply(NamedTuple):
    """A pass that replaces each value of a place with a function of it."""

    op: Op
    place: Place


def split(step: Pointwise) -> Iterator[Pointwise | Apply]:
    """Yield passes with the effect of that one. Only cheap values are computed in several."""
    loads = dict(step.loads)
    roots = [node for node, _ in (*step.stores, *step.sums)] + ([step.gate] if step.gate else [])

    def work(wanted: Iterable[Node]) -> list[Node]:
        return [node for node in in_order(wanted, loads) if node.args and node not in loads]

    def waiting(wanted: Iterable[Node]) -> list[Node]:
        return [node for node in work(wanted) if node.op in VECTORISED]

    def part(stores: list[Any], sums: list[Any], gate: Node | None) -> Pointwise:
        nodes = in_order((node for node, _ in (*stores, *sums)), loads)
        return replace(step, nodes=nodes, loads=dict(loads), stores=stores, sums=sums, gate=gate)

    def new_place() -> Place:
        return Place(Buffer("row", step.width, kept=False, lasting=False))

    while found := waiting(roots):
        applied = {node: new_place() for node in found if not waiting(node.args)}
        done = dict.fromkeys(work(node.args[0] for node in applied))
        later = (node for node in work(roots) if node not in done and node not in applied)
        needed = {*roots, *(arg for node in later for arg in node.args)}
        saved = {n: new_place() for n in done if n in needed and len(work([n])) > _MOST_REPEATED}
        arguments = [(node.args[0], place) for node, place in applied.items()]
        yield part([*arguments, *saved.items()], [], None)
        yield from (Apply(node.op, place) for node, place in applied.items())
        loads |= applied | saved
    yield part(step.stores, step.sums, step.gate)
