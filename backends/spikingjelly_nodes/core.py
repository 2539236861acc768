"""One step of a pointwise program, and its derivative, in operators that FlexSN can fuse."""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from neurobench_temporal.compiler import Loop, Node, Op, Pointwise, Program, first_order_only

Leaf = tuple[str, Any]
"""A leaf's operation and key, such as (Op.VECTOR, 0)."""

_OPERATORS: dict[Op, Callable[..., Tensor]] = {
    Op.WHERE: lambda condition, x, y: torch.where(condition != 0, x, y),
    Op.POWER: torch.pow,
    Op.ABSOLUTE: torch.abs,
    # FlexSN would fuse a plain `round`, and take halves away from zero.
    Op.NEAREST: lambda x: torch.round(x, decimals=0),
}
"""Every other operation has the name of its function in `torch`."""


class Core:
    """A program as a FlexSN core: `core(*inputs, *states, *statics)` is `(spikes, *states)`."""

    def __init__(self, program: Program, idle: Container[str]) -> None:
        """`idle` names the variables that the step only hands on, which may have other widths."""
        self.constants = program.constants
        self.results = _results(program.forward)
        self.gradients = _results(program.backward)
        self.inputs: list[Leaf] = [(Op.INPUT, field) for field in program.inputs]
        self.inputs += [*((Op.SIGNAL, field) for field in program.signals), (Op.TIME, None)]
        self.states: list[Leaf] = [
            (Op.STATE, field) for field in program.states if field.name not in idle
        ]
        vectors = {n.key for step in _passes(program) for n in step.nodes if n.op == Op.VECTOR}
        self.statics: list[Leaf] = [(Op.VECTOR, number) for number in sorted(vectors)]
        self.statics += [("sum", number) for number in range(program.sum_count)]
        self.operands = [*self.inputs, *self.states, *self.statics]
        self.output: Leaf = (Op.STATE, program.output.buffer.field)

    def __call__(self, *operands: Tensor) -> tuple[Tensor, ...]:
        return _Step.apply(self, *operands)

    def evaluate(self, roots: Iterable[Node | None], leaves: Mapping[Leaf, Tensor]) -> list[Tensor]:
        zeros = torch.zeros_like(leaves[self.output])
        known: dict[Node, Tensor] = {}

        def value(node: Node) -> Tensor:
            if node.op in (Op.LITERAL, Op.CONSTANT):
                number = node.key if node.op == Op.LITERAL else self.constants[node.key]
                return torch.scalar_tensor(number, dtype=zeros.dtype, device=zeros.device)
            if not node.args:
                return leaves[node.op, node.key]
            if node not in known:
                function = _OPERATORS.get(node.op) or getattr(torch, node.op)
                known[node] = function(*map(value, node.args)).to(zeros.dtype)
            return known[node]

        # Adding zeros broadcasts each result to a full row, and copies it.
        return [zeros + (0 if root is None else value(root)) for root in roots]


def _passes(program: Program) -> list[Pointwise]:
    steps = [*program.forward.passes, *program.backward.passes]
    return [step for step in steps if isinstance(step, Pointwise)]


def _results(loop: Loop) -> dict[Leaf, Node]:
    """Return the node that the loop computes for each operand: its next value or its gradient."""
    found: dict[Leaf, Node] = {}
    for step in loop.passes:
        assert isinstance(step, Pointwise)
        for node, place in step.stores:
            found[place.buffer.role.removesuffix("_gradient"), place.buffer.field] = node
        for node, target in step.sums:
            found["sum" if isinstance(target, int) else "signal", target] = node
    return found


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, core: Core, *operands: Tensor) -> tuple[Tensor, ...]:
        ctx.core = core
        ctx.save_for_backward(*operands)
        roots = [core.results[leaf] for leaf in (core.output, *core.states)]
        return tuple(core.evaluate(roots, dict(zip(core.operands, operands, strict=True))))

    @staticmethod
    @first_order_only
    def backward(ctx: Any, saved: Sequence[Tensor], *incoming: Tensor) -> Any:
        core = ctx.core
        names = [*core.operands, (Op.OUTPUT_GRADIENT, None)]
        names += [(Op.STATE_GRADIENT, field) for _, field in core.states]
        leaves = dict(zip(names, (*saved, *incoming), strict=True))
        return None, *core.evaluate(map(core.gradients.get, core.operands), leaves)
