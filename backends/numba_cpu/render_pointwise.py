"""Writes a pointwise pass as loops over vectors."""

import math
from collections.abc import Iterator

from neurobench_temporal.compiler import (
    Field,
    Node,
    Op,
    Place,
    Pointwise,
    Product,
    Program,
    in_order,
)

from ..kernel_arguments import Kind
from .fission import Apply, split
from .operands import Operands, indented, lifetime_of, row_at

_FLOATS_PREFETCHED = 512
_FUSED = (Op.ADD, Op.SUB, Op.MUL)
_INFIX = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/"}
_INFIX |= {Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="}


class PointwiseRenderer(Operands):
    def __init__(self, program: Program) -> None:
        super().__init__(program)
        steps = (step for step in program.forward.passes if isinstance(step, Pointwise))
        roots = (node for step in steps for node in (*step.nodes, step.gate) if node)
        self.forward_nodes = set(in_order(roots))
        """The backward pass recomputes these, and must get the same bits."""

    def pointwise(self, step: Pointwise) -> list[str]:
        row, lines = self.size(Kind.PADDED_WIDTH, "layer", step.width), []
        # What the backward pass reads again has left the cache. The hardware fetches ahead for the
        # forward pass, unless a product between two steps makes it lose track.
        moved = list(step.loads.values())
        if self.is_forward:
            is_broken = any(isinstance(other, Product) for other in self.program.forward.inside)
            moved = [place for _, place in step.stores if is_broken]
        distant = {p.buffer: p for p in moved if lifetime_of(p.buffer) == "page"}
        for part in split(step):
            if isinstance(part, Apply):
                function, values = self.argument(Kind.FUNCTION, part.op), part.place
                lines.append(f"call({function}, ({self.rows(values, 'layer')}, samples * {row}))")
            else:
                used = [part.loads[node] for node in part.nodes if node in part.loads]
                used += [place for _, place in part.stores]
                fetched = [distant.pop(p.buffer) for p in used if p.buffer in distant]
                lines += self.over_vectors(part, row, fetched)
        return lines

    def over_vectors(self, step: Pointwise, row: str, prefetched: list[Place]) -> list[str]:
        offsets: dict[str, str] = {}

        def offset(expression: str) -> str:
            return offsets.setdefault(expression, f"row{len(offsets)}") + " + n"

        def address(place: Place) -> str:
            return f"{self.buffer(place)}, {offset(f'({row_at(place)} * samples + b) * {row}')}"

        def signal(kind: Kind, field: Field) -> str:
            per_step = self.argument(Kind.STEP_STRIDE, field)
            per_sample = self.argument(Kind.SAMPLE_STRIDE, field)
            start = f"(first_step + t) * {per_step} + (first_sample + b) * {per_sample}"
            return f"{self.argument(kind, field)}, {offset(start)}"

        values: dict[Node, str] = {}

        def compute(nodes: list[Node]) -> Iterator[str]:
            for node in (node for node in nodes if node not in values):
                args = [values[arg] for arg in node.args if node not in step.loads]
                if node in step.loads:
                    expression = f"load({address(step.loads[node])}, LANES)"
                elif node.op == Op.SIGNAL:
                    expression = f"load({signal(Kind.SIGNAL, node.key)}, LANES)"
                else:
                    expression = self.expression(node, args)
                values[node] = expression if expression.isidentifier() else f"x{len(values)}"
                if values[node] != expression:
                    yield f"{values[node]} = {expression}"

        body = list(compute(step.nodes))
        body += [f"store({address(place)}, {values[node]})" for node, place in step.stores]
        for node, target in step.sums:
            if isinstance(target, Field):
                total = signal(Kind.SIGNAL_GRADIENT, target)
            else:
                total = f"{self.argument(Kind.SUM)}, {_interleaved(target, self.program.sum_count)}"
            body.append(f"store({total}, fused_add(load({total}, LANES), {values[node]}))")
        if step.gate:
            bit = offset(f"((t + 1) * samples + b) * {row}")
            lines = list(compute(in_order([step.gate], {*values, *step.loads})))
            gates, bits = self.argument(Kind.GATES, "spikes"), f"nonzero_bits({values[step.gate]})"
            lines.append(f"store_bits({gates}, {bit}, {bits})")
            body += [f"if {self.argument(Kind.HAS_GATES)}:", *indented(lines)]
        ahead = f"{'+' if self.is_forward else '-'} (samples * {row} + {_FLOATS_PREFETCHED})"
        body += [f"prefetch_line({address(place)} {ahead})" for place in prefetched]
        lines = [f"{name} = {expression}" for expression, name in offsets.items()]
        lines += [f"for n in range(0, {row}, LANES):", *indented(body)]
        return ["for b in range(samples):", *indented(lines)]

    def expression(self, node: Node, args: list[str]) -> str:
        if node.op == Op.LITERAL:
            number = node.key if math.isfinite(node.key) else f"float('{node.key}')"
            return f"splat({number}, LANES)"
        if node.op == Op.CONSTANT:
            constants, name = self.argument(Kind.CONSTANTS), f"c{node.key}"
            self.preamble[f"{name} = splat({constants}[{node.key}], LANES)"] = None
            return name
        if node.op == Op.VECTOR:
            offset = _interleaved(node.key, self.program.vector_count)
            return f"load({self.argument(Kind.VECTOR)}, {offset}, LANES)"
        if node.op == Op.TIME:
            return f"splat({self.argument(Kind.START)} + first_step + t, LANES)"
        if node.op in _FUSED and node not in self.forward_nodes:
            return f"fused_{node.op}({', '.join(args)})"
        if node.op in _INFIX:
            return f" {_INFIX[node.op]} ".join(args)
        return f"{node.op}({', '.join(args)})"


def _interleaved(number: int, count: int) -> str:
    """Return where column n of a row is among `count` interleaved ones, which share a register."""
    return f"n * {count} + {number} * LANES"
