"""Writes a program as the source of two Numba functions, `forward` and `backward`.

Both take an array of arguments, and the tile of samples and steps to work on. Since the widths are
among the arguments, one compiled kernel serves layers of every size. Time is cut into strips, so
that what passes between the time loop and the products before and after it stays in cache.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from neurobench_temporal.compiler import (
    Buffer,
    Delay,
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
    Rank,
)

from ..kernel_arguments import FLOATS, Argument, Kind, Parameters

_IMPORTS = {"compilation": "generated_command", "simd": "*", "vector_math": "exp"}
_TILE_FIELDS = ("first_sample", "samples", "first_step", "steps")
_STEPS_PREFETCHED = 3
_INFIX = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/"}
_INFIX |= {Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="}


class Rendered(NamedTuple):
    source: str
    arguments: list[Argument]


def spans_one_strip(buffer: Buffer) -> bool:
    """Whether a buffer only links a pass over a strip of steps with the time loop."""
    return buffer.kept and not buffer.lasting and buffer.field is None


def render(program: Program) -> Rendered:
    renderer = _Renderer(program)
    lines = [f"from {__package__}.{module} import {names}" for module, names in _IMPORTS.items()]
    lines += renderer.function("forward", program.forward)
    lines += renderer.function("backward", program.backward)
    return Rendered("\n".join(lines) + "\n", list(renderer.parameters))


def _indented(lines: Iterator[str] | list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class _Renderer:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.parameters = Parameters()
        self.preamble: dict[str, None] = {}
        self.pass_numbers = {
            id(step): n for n, step in enumerate(program.forward.passes + program.backward.passes)
        }

    def function(self, name: str, loop: Loop) -> list[str]:
        self.preamble = {}
        is_forward = name == "forward"
        inside = [line for step in loop.inside for line in self.guarded(step, whole=False)]
        inside += self.prefetches(loop, _STEPS_PREFETCHED * (1 if is_forward else -1))
        steps = "range(start, stop)" if is_forward else "range(stop - 1, start - 1, -1)"
        strip = self.argument(Kind.STRIP)
        last_start = f"(steps - 1) // {strip} * {strip}"
        starts = f"range(0, steps, {strip})" if is_forward else f"range({last_start}, -1, -{strip})"
        one_strip = [
            f"stop = min(start + {strip}, steps)",
            "rows = (stop - start) * samples",
            *(line for step in loop.before for line in self.guarded(step, whole=True)),
            *([f"for t in {steps}:", *_indented(inside)] if inside else []),
            *(line for step in loop.after for line in self.guarded(step, whole=True)),
        ]
        body = [f"for start in {starts}:", *_indented(one_strip)]
        unpack = [f"{field} = tile.{field}" for field in _TILE_FIELDS]
        head = ["", "", "@generated_command", f"def {name}(arguments, tile):"]
        return head + _indented([*unpack, *self.preamble, *body])

    def prefetches(self, loop: Loop, ahead: int) -> list[str]:
        """A product between two steps makes the hardware prefetcher lose track of the rows."""
        passes = loop.inside if any(isinstance(step, Product) for step in loop.inside) else []
        used = {
            place.buffer: (step, place)
            for step in passes
            if isinstance(step, Pointwise)
            for place in (*step.loads.values(), *(place for _, place in step.stores))
            if place.buffer.lasting and place.buffer.kept
        }
        lines = []
        for step, place in used.values():
            size = f"samples * {self.size(Kind.PADDED_WIDTH, 'layer', step, step.width)}"
            lines.append(f"prefetch({self.buffer(place)}, (t + {ahead}) * {size}, {size})")
        return lines

    def argument(self, kind: Kind, key: Any = None) -> str:
        """Return the variable for an argument, which the function's preamble then reads."""
        name = self.parameters.name(kind, key)
        value = f"arguments[{list(self.parameters.values()).index(name)}]"
        if kind in FLOATS:
            value = f"floats({value})"
        if kind == Kind.BUFFER and key.role == "input":
            # In a stack this is the state of the layer below, which is one step ahead.
            value = f"at({value}, samples * {self.argument(Kind.INPUT_LEAD)})"
        self.preamble[f"{name} = {value}"] = None
        return name

    def size(self, kind: Kind, label: str, step: Pass, width: int) -> str:
        # Keyed by where it is used, so that the source is the same whether or not widths coincide.
        return self.argument(kind, (self.pass_numbers[id(step)], label, width))

    def buffer(self, place: Place) -> str:
        return self.argument(Kind.BUFFER, place.buffer)

    def guarded(self, step: Pass, *, whole: bool) -> list[str]:
        if isinstance(step, Delay):
            lines = [self.delay(step)]
        elif isinstance(step, Rank):
            lines = [self.rank(step, whole=whole)]
        elif not isinstance(step, Pointwise):
            lines = [self.product(step, whole=whole)]
        elif whole:
            lines = ["for t in range(start, stop):", *_indented(self.pointwise(step))]
        else:
            lines = self.pointwise(step)
        if step.optional:
            return [f"if {self.argument(Kind.WANTS_INPUT_GRADIENT)}:", *_indented(lines)]
        return lines

    def rows(self, step: Pass, place: Place, label: str, *, whole: bool = False) -> str:
        """Return the address of a place's rows: at step t, or if `whole` from the strip's start."""
        row = self.size(Kind.PADDED_WIDTH, label, step, place.buffer.width)
        time = _time(place, "start" if whole else "t")
        return f"at({self.buffer(place)}, {time} * samples * {row})"

    def delay(self, step: Delay) -> str:
        # A gradient that crosses time makes the backward loop take all steps as one tile.
        learns, done = ("1", "steps - 1 - t") if step.sent else ("0", "first_step + t")
        args = [
            *(self.rows(step, place, "layer") for place in (step.out, step.left)),
            *map(self.argument, (Kind.RING, Kind.TAPS)),
            self.rows(step, step.sent or step.left, "layer"),
            *(self.argument(Kind.TAP_GRADIENT), learns, self.argument(Kind.LAGS), done, "samples"),
            self.size(Kind.WIDTH, "layer", step, step.out.buffer.width),
        ]
        return f"call({self.argument(Kind.DELAY)}, ({', '.join(args)}))"

    def rank(self, step: Rank, *, whole: bool) -> str:
        args = [self.rows(step, place, "layer", whole=whole) for place in (step.out, step.left)]
        args.append("rows" if whole else "samples")
        args.append(self.size(Kind.WIDTH, "layer", step, step.out.buffer.width))
        return f"call({self.argument(Kind.RANK)}, ({', '.join(args)}))"

    def product(self, step: Product | Outer, *, whole: bool) -> str:
        rows = functools.partial(self.rows, step, whole=whole)
        if isinstance(step, Product) and step.matrix in self.program.ones:
            function, wide = self.argument(Kind.TIMES_ONES), step.out
            args = [rows(wide, "out"), rows(step.left, "left")]
        elif isinstance(step, Product):
            function, wide = self.argument(Kind.MULTIPLY), step.out
            args = [
                rows(wide, "out"),
                rows(step.left, "left"),
                self.argument(Kind.MATRIX, step.matrix),
            ]
        else:
            function, wide = self.argument(Kind.ADD_OUTER), step.right
            args = [
                self.argument(Kind.OUTER, step.total),
                rows(step.left, "left"),
                rows(wide, "right"),
            ]
        args.append("rows" if whole else "samples")
        args.append(self.size(Kind.WIDTH, "inner", step, step.left.buffer.width))
        args.append(self.size(Kind.WIDTH, "columns", step, wide.buffer.width))
        return f"call({function}, ({', '.join(args)}))"

    def pointwise(self, step: Pointwise) -> list[str]:
        row = self.size(Kind.PADDED_WIDTH, "layer", step, step.width)
        offsets: dict[str, str] = {}

        def offset(expression: str) -> str:
            return offsets.setdefault(expression, f"row{len(offsets)}") + " + n"

        def address(place: Place) -> str:
            return f"{self.buffer(place)}, {offset(f'({_time(place)} * samples + b) * {row}')}"

        def signal(kind: Kind, field: Field) -> str:
            per_step = self.argument(Kind.STEP_STRIDE, field)
            per_sample = self.argument(Kind.SAMPLE_STRIDE, field)
            start = f"(first_step + t) * {per_step} + (first_sample + b) * {per_sample}"
            return f"{self.argument(kind, field)}, {offset(start)}"

        values: dict[Node, str] = {}
        body: list[str] = []
        for node in step.nodes:
            if node in step.loads:
                expression = f"load({address(step.loads[node])}, LANES)"
            elif node.op == Op.SIGNAL:
                expression = f"load({signal(Kind.SIGNAL, node.key)}, LANES)"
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
                total = signal(Kind.SIGNAL_GRADIENT, target)
            else:
                total = f"{self.argument(Kind.SUM)}, {_interleaved(target, self.program.sum_count)}"
            body.append(f"store({total}, load({total}, LANES) + {values[node]})")
        lines = [f"{name} = {expression}" for expression, name in offsets.items()]
        lines += [f"for n in range(0, {row}, LANES):", *_indented(body)]
        return ["for b in range(samples):", *_indented(lines)]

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
        if node.op in _INFIX:
            return f" {_INFIX[node.op]} ".join(args)
        return f"{node.op}({', '.join(args)})"


def _time(place: Place, step: str = "t") -> str:
    """Return the row that holds a place at this step."""
    if spans_one_strip(place.buffer):
        return f"({step} - start)"
    step = f"({step} + 1)" if place.ahead else step
    return step if place.buffer.kept else f"({step} & 1)"


def _interleaved(number: int, count: int) -> str:
    """Return where column n of a row is among `count` interleaved ones, which share a register."""
    return f"n * {count} + {number} * LANES"
