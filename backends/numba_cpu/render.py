"""Writes a program as the source of two Numba functions, `forward` and `backward`.

Both take a *frame*, which holds addresses and sizes, and the tile of samples and steps to work on.
Since sizes are in the frame, one compiled kernel serves layers of every width.
"""

import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from neurobench_temporal.compiler import (
    Field,
    Loop,
    Node,
    Op,
    Outer,
    Pass,
    Place,
    Pointwise,
    Product,
    Program,
)

_IMPORTS = {"compilation": "command", "simd": "*", "vector_math": "exp"}
_STEPS_PREFETCHED = 3
_INFIX = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/"}
_INFIX |= {Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="}
_ADDRESSES = {
    "buffer",
    "constants",
    "vector",
    "matrix",
    "sum",
    "outer",
    "signal",
    "signal_gradient",
}

Slot = tuple[str, Any]
"""What a frame's entry holds: a kind, and which one of that kind."""


class Rendered(NamedTuple):
    source: str
    frame: list[Slot]


def render(program: Program) -> Rendered:
    renderer = _Renderer(program)
    lines = [f"from {__package__}.{module} import {names}" for module, names in _IMPORTS.items()]
    lines += renderer.function("forward", program.forward)
    lines += renderer.function("backward", program.backward)
    return Rendered("\n".join(lines) + "\n", list(renderer.names))


def _indented(lines: Iterator[str] | list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class _Renderer:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.names: dict[Slot, str] = {}
        self.preamble: dict[str, None] = {}
        self.prefetched = 0
        """The step, counted from the present one, whose rows are fetched ahead; 0 for none."""
        self.pass_numbers = {
            id(step): n for n, step in enumerate(program.forward.passes + program.backward.passes)
        }

    def function(self, name: str, loop: Loop) -> list[str]:
        self.preamble = {}
        # The processor loses track of the rows while it works on a product between two steps.
        is_recurrent = any(isinstance(step, Product) for step in loop.inside)
        self.prefetched = is_recurrent * _STEPS_PREFETCHED * (1 if name == "forward" else -1)
        steps = "range(steps)" if name == "forward" else "range(steps - 1, -1, -1)"
        inside = [line for step in loop.inside for line in self.guarded(step, whole=False)]
        body = [
            *(line for step in loop.before for line in self.guarded(step, whole=True)),
            *([f"for t in {steps}:", *_indented(inside)] if inside else []),
            *(line for step in loop.after for line in self.guarded(step, whole=True)),
        ]
        unpack = "first_sample, samples, first_step, steps = tile[0], tile[1], tile[2], tile[3]"
        head = ["", "", "@command", f"def {name}(frame, tile):"]
        return head + _indented([unpack, *self.preamble, *body])

    def slot(self, kind: str, which: Any = None, label: str = "") -> str:
        """The variable that holds a frame's entry."""
        label = re.sub(r"[^0-9A-Za-z]", "_", label or kind)
        name = self.names.setdefault((kind, which), f"{label}_{len(self.names)}")
        entry = f"frame[{list(self.names).index((kind, which))}]"
        if kind in _ADDRESSES:
            entry = f"floats({entry})"
        if kind == "buffer" and which.role == "input":
            # In a stack this is the state of the layer below, which is one step ahead.
            entry = f"at({entry}, samples * {self.slot('input_lead')})"
        self.preamble[f"{name} = {entry}"] = None
        return name

    def size(self, kind: str, step: Pass, value: int) -> str:
        return self.slot(kind, (self.pass_numbers[id(step)], kind, value))

    def buffer(self, place: Place) -> str:
        buffer = place.buffer
        label = buffer.role if buffer.field is None else f"{buffer.role}_{buffer.field.name}"
        return self.slot("buffer", buffer, label)

    def guarded(self, step: Pass, *, whole: bool) -> list[str]:
        if not isinstance(step, Pointwise):
            lines = [self.product(step, whole=whole)]
        elif whole:
            lines = ["for t in range(steps):", *_indented(self.pointwise(step))]
        else:
            lines = self.pointwise(step)
        if step.optional:
            return [f"if {self.slot('wants_input_gradient')}:", *_indented(lines)]
        return lines

    def product(self, step: Product | Outer, *, whole: bool) -> str:
        def rows(place: Place, label: str) -> str:
            if whole and not place.ahead:
                return self.buffer(place)
            row = self.size(f"{label}_row", step, place.buffer.width)
            return f"at({self.buffer(place)}, {'1' if whole else _time(place)} * samples * {row})"

        if isinstance(step, Product):
            function, wide = self.slot("multiply"), step.out
            args = [rows(wide, "out"), rows(step.left, "left"), self.slot("matrix", step.matrix)]
        else:
            function, wide = self.slot("add_outer"), step.right
            args = [self.slot("outer", step.total), rows(step.left, "left"), rows(wide, "right")]
        args.append("steps * samples" if whole else "samples")
        args.append(self.size("inner", step, step.left.buffer.width))
        args.append(self.size("columns", step, wide.buffer.width))
        return f"call({function}, ({', '.join(args)}))"

    def pointwise(self, step: Pointwise) -> list[str]:
        row = self.size("layer_row", step, step.width)
        offsets: dict[str, str] = {}

        def offset(expression: str) -> str:
            return offsets.setdefault(expression, f"row{len(offsets)}") + " + n"

        def address(place: Place) -> str:
            return f"{self.buffer(place)}, {offset(f'({_time(place)} * samples + b) * {row}')}"

        def signal(kind: str, field: Field) -> str:
            per_step, per_sample = self.slot("per_step", field), self.slot("per_sample", field)
            start = f"(first_step + t) * {per_step} + (first_sample + b) * {per_sample}"
            return f"{self.slot(kind, field, f'{kind}_{field.name}')}, {offset(start)}"

        values: dict[Node, str] = {}
        body: list[str] = []
        for node in step.nodes:
            if node in step.loads:
                expression = f"load({address(step.loads[node])}, LANES)"
            elif node.op == Op.SIGNAL:
                expression = f"load({signal('signal', node.key)}, LANES)"
            else:
                expression = self.expression(node, [values[arg] for arg in node.args])
            if expression.isidentifier():
                values[node] = expression
            else:
                values[node] = f"x{len(body)}"
                body.append(f"{values[node]} = {expression}")
        body += [f"store({address(place)}, {values[node]})" for node, place in step.stores]
        for node, target in step.sums:
            if isinstance(target, Field):
                total = signal("signal_gradient", target)
            else:
                total = f"{self.slot('sum', target)}, n"
            body.append(f"store({total}, load({total}, LANES) + {values[node]})")
        if self.prefetched:
            used = [*step.loads.values(), *(place for _, place in step.stores)]
            kept = {place.buffer: place for place in used if place.buffer.kept}.values()
            ahead = f"{self.prefetched} * samples * {row}"
            body += [f"prefetch({address(place)} + {ahead})" for place in kept]
        lines = [f"{name} = {expression}" for expression, name in offsets.items()]
        lines += [f"for n in range(0, {row}, LANES):", *_indented(body)]
        return ["for b in range(samples):", *_indented(lines)]

    def expression(self, node: Node, args: list[str]) -> str:
        if node.op == Op.LITERAL:
            number = node.key if math.isfinite(node.key) else f"float('{node.key}')"
            return f"splat({number}, LANES)"
        if node.op == Op.CONSTANT:
            constants, name = self.slot("constants"), f"c{node.key}"
            self.preamble[f"{name} = splat({constants}[{node.key}], LANES)"] = None
            return name
        if node.op == Op.VECTOR:
            return f"load({self.slot('vector', node.key)}, n, LANES)"
        if node.op == Op.TIME:
            return f"splat({self.slot('start')} + first_step + t, LANES)"
        if node.op in _INFIX:
            return f" {_INFIX[node.op]} ".join(args)
        return f"{node.op}({', '.join(args)})"


def _time(place: Place) -> str:
    step = "(t + 1)" if place.ahead else "t"
    return step if place.buffer.kept else f"({step} & 1)"
