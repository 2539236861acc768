"""Finds where the gradient of a spike cannot matter.

A surrogate such as `rectangle` is 0 for most neurons. It multiplies the gradient of their spikes,
so a backend need not compute that gradient for them. Such a factor is called a *gate*.
"""

from collections.abc import Collection, Container, Sequence

from .ir import ACROSS_COLUMNS, Node, Op, in_order


def find_gate(gradients: Collection[Node], roots: Sequence[Node]) -> Node | None:
    """Return a value at whose zeros none of the `roots` depends on those columns of `gradients`."""
    nodes = in_order(roots)
    factors = dict.fromkeys(factor for node in nodes for factor in _zeroing(node))
    return next((gate for gate in factors if _blocks(gate, gradients, nodes, roots)), None)


def own_products(root: Node, others: Sequence[Node], known: Container[Node]) -> list[Node]:
    """Return the products of which each column is used for the same column of `root` alone."""
    nodes = in_order([root], known)
    mixed = [arg for node in nodes if node.op in ACROSS_COLUMNS for arg in node.args]
    shared = set(in_order([*others, *mixed], known))
    return [n for n in nodes if n.op == Op.PRODUCT and n not in shared and n not in known]


def _zeroing(node: Node) -> list[Node]:
    """Return the values that are often 0, and that then make the node 0."""
    if node.is_comparison:
        return [node]
    if node.op == Op.WHERE and node.args[2].equals(0):
        return [node.args[0]]
    if node.op == Op.WHERE and node.args[1].equals(0):
        return [node]
    factors = node.args if node.op == Op.MUL else node.args[:1] if node.op == Op.DIV else ()
    return [found for factor in factors for found in _zeroing(factor)]


def _blocks(
    gate: Node, gradients: Collection[Node], nodes: Sequence[Node], roots: Sequence[Node]
) -> bool:
    reached = set(gradients)
    for node in nodes:
        if reached.isdisjoint(node.args):
            continue
        if node.op in ACROSS_COLUMNS or node is gate:
            return False
        if gate not in _zeroing(node):
            reached.add(node)
    return reached.isdisjoint(roots)
