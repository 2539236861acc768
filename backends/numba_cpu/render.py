"""Writes a program as the source of two Numba functions, `forward` and `backward`.

Both take an array of arguments, and the tile of samples and steps to work on. Since the widths are
among the arguments, one compiled kernel serves layers of every size.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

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
    in_order,
)

from ..kernel_arguments import FLOATS, Argument, Kind, Parameters
from .fission import Apply, split

_IMPORTS = {"compilation": "generated_command", "simd": "*"}
_TILE_FIELDS = ("first_sample", "samples", "first_step", "steps")
_FLOATS_PREFETCHED = 512
_FUSED = (Op.ADD, Op.SUB, Op.MUL)
_INFIX = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/"}
_INFIX |= {Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="}


class Rendered(NamedTuple):
    source: str
    arguments: list[Argument]


Lifetime = Literal["page", "sweep", "kernel"]


def lifetime_of(buffer: Buffer) -> Lifetime:
    """Whether each window needs a buffer of its own, each layer does, or all may share one."""
    if buffer.lasting and buffer.kept and not buffer.role.endswith("gradient"):
        return "page"
    return "sweep" if buffer.lasting or buffer.field is not None else "kernel"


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
        self.is_forward, self.pass_number = True, 0
        steps = (step for step in program.forward.passes if isinstance(step, Pointwise))
        roots = (node for step in steps for node in (*step.nodes, step.gate) if node)
        self.forward_nodes = set(in_order(roots))
        """The backward pass recomputes these, and must get the same bits."""

    def function(self, name: str, loop: Loop) -> list[str]:
        self.preamble = {}
        self.is_forward = name == "forward"
        inside = [line for step in loop.inside for line in self.guarded(step, whole=False)]
        steps = "range(steps)" if self.is_forward else "range(steps - 1, -1, -1)"
        body = [
            *(line for step in loop.before for line in self.guarded(step, whole=True)),
            *([f"for t in {steps}:", *_indented(inside)] if inside else []),
            *(line for step in loop.after for line in self.guarded(step, whole=True)),
        ]
        unpack = [f"{field} = tile.{field}" for field in _TILE_FIELDS]
        head = ["", "", "@generated_command", f"def {name}(arguments, tile):"]
        return head + _indented([*unpack, "rows = steps * samples", *self.preamble, *body])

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

    def size(self, kind: Kind, label: str, width: int) -> str:
        # Keyed by where it is used, so that the source is the same whether or not widths coincide.
        return self.argument(kind, (self.pass_number, label, width))

    def buffer(self, place: Place) -> str:
        return self.argument(Kind.BUFFER, place.buffer)

    def guarded(self, step: Pass, *, whole: bool) -> list[str]:
        self.pass_number += 1
        if isinstance(step, Delay):
            lines = [self.delay(step)]
        elif isinstance(step, Rank):
            lines = [self.rank(step, whole=whole)]
        elif not isinstance(step, Pointwise):
            lines = self.product(step, whole=whole)
        elif whole:
            lines = ["for t in range(steps):", *_indented(self.pointwise(step))]
        else:
            lines = self.pointwise(step)
        if step.optional:
            return [f"if {self.argument(Kind.WANTS_INPUT_GRADIENT)}:", *_indented(lines)]
        return lines

    def rows(self, place: Place, label: str, *, whole: bool = False) -> str:
        """Return the address of a place's rows: at step t, or if `whole` from step 0."""
        row = self.size(Kind.PADDED_WIDTH, label, place.buffer.width)
        time = _time(place, "0" if whole else "t")
        return f"at({self.buffer(place)}, {time} * samples * {row})"

    def delay(self, step: Delay) -> str:
        learns, done = "0", "first_step + t"
        if step.sent:
            learns, done = "1", f"{self.argument(Kind.STEPS)} - 1 - ({done})"
        args = [
            *(self.rows(place, "layer") for place in (step.out, step.left)),
            *map(self.argument, (Kind.RING, Kind.TAPS)),
            self.rows(step.sent or step.left, "layer"),
            *(self.argument(Kind.TAP_GRADIENT), learns, self.argument(Kind.LAGS), done, "samples"),
            self.size(Kind.WIDTH, "layer", step.out.buffer.width),
        ]
        return f"call({self.argument(Kind.DELAY)}, ({', '.join(args)}))"

    def rank(self, step: Rank, *, whole: bool) -> str:
        args = [self.rows(place, "layer", whole=whole) for place in (step.out, step.left)]
        args.append("rows" if whole else "samples")
        args.append(self.size(Kind.WIDTH, "layer", step.out.buffer.width))
        return f"call({self.argument(Kind.RANK)}, ({', '.join(args)}))"

    def product(self, step: Product | Outer, *, whole: bool) -> list[str]:
        rows = functools.partial(self.rows, whole=whole)
        if isinstance(step, Product) and step.matrix in self.program.ones:
            function, wide = self.argument(Kind.TIMES_ONES), step.out
            args = [rows(wide, "out"), rows(step.left, "left")]
        elif isinstance(step, Product):
            wide = step.out
            shape = self.pass_number, step.left.buffer.width, wide.buffer.width
            function = self.argument(Kind.MULTIPLY, shape)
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
        args.append(self.size(Kind.WIDTH, "inner", step.left.buffer.width))
        args.append(self.size(Kind.WIDTH, "columns", wide.buffer.width))
        plain = f"call({function}, ({', '.join(args)}))"
        if not (isinstance(step, Product) and step.gradient_of) or step.matrix in self.program.ones:
            return [plain]
        gated = self.argument(Kind.MULTIPLY_GATED, step.matrix)
        # Gates lie in the row of the state that a step leaves, so a window's first row has none.
        row = "0" if whole else "t"
        row, has_gates = (
            (f"({row} + 1)", gated) if step.gradient_of == "input" else (row, f"{gated} and {row}")
        )
        args += [function, self.argument(Kind.GATES, step.gradient_of), f"{row} * samples"]
        args.append(self.argument(Kind.TRANSPOSED, step.matrix))
        return [
            f"if {has_gates}:",
            f"    call({gated}, ({', '.join(args)}))",
            "else:",
            f"    {plain}",
        ]

    def pointwise(self, step: Pointwise) -> list[str]:
        row, lines = self.size(Kind.PADDED_WIDTH, "layer", step.width), []
        # What the backward pass reads again has left the cache, and so has the memory for it.
        moved = [place for _, place in step.stores] if self.is_forward else step.loads.values()
        distant = {p.buffer: p for p in moved if lifetime_of(p.buffer) == "page"}
        for part in split(step):
            if isinstance(part, Apply):
                function, values = self.argument(Kind.FUNCTION, part.op), part.place
                lines.append(f"call({function}, ({self.rows(values, 'layer')}, samples * {row}))")
            else:
                used = [*part.loads.values(), *(place for _, place in part.stores)]
                fetched = [distant.pop(p.buffer) for p in used if p.buffer in distant]
                lines += self.over_vectors(part, row, fetched)
        return lines

    def over_vectors(self, step: Pointwise, row: str, prefetched: list[Place]) -> list[str]:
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
            body += [f"if {self.argument(Kind.HAS_GATES)}:", *_indented(lines)]
        ahead = f"{'+' if self.is_forward else '-'} (samples * {row} + {_FLOATS_PREFETCHED})"
        body += [f"prefetch_line({address(place)} {ahead})" for place in prefetched]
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
        if node.op in _FUSED and node not in self.forward_nodes:
            return f"fused_{node.op}({', '.join(args)})"
        if node.op in _INFIX:
            return f" {_INFIX[node.op]} ".join(args)
        return f"{node.op}({', '.join(args)})"


def _time(place: Place, step: str = "t") -> str:
    """Return the row that holds a place at this step."""
    step = f"({step} + 1)" if place.ahead else step
    return step if place.buffer.kept else f"({step} & 1)"


def _interleaved(number: int, count: int) -> str:
    """Return where column n of a row is among `count` interleaved ones, which share a register."""
    return f"n * {count} + {number} * LANES"
