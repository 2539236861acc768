"""Writes a program as the source of two Numba functions, `forward` and `backward`.

Both take an array of arguments, and the tile of samples and steps to work on. Since the widths are
among the arguments, one compiled kernel serves layers of every size.
"""

import functools
from typing import NamedTuple

from neurobench_temporal.compiler import (
    Delay,
    Loop,
    Outer,
    Pass,
    Pointwise,
    Product,
    Program,
    Rank,
)

from ..kernel_arguments import Argument, Kind
from .operands import indented
from .render_pointwise import PointwiseRenderer

_IMPORTS = {"compilation": "generated_command", "simd": "*"}
_TILE_FIELDS = ("first_sample", "samples", "first_step", "steps")


class Rendered(NamedTuple):
    source: str
    arguments: list[Argument]


def render(program: Program) -> Rendered:
    renderer = _Renderer(program)
    lines = [f"from {__package__}.{module} import {names}" for module, names in _IMPORTS.items()]
    lines += renderer.function("forward", program.forward)
    lines += renderer.function("backward", program.backward)
    return Rendered("\n".join(lines) + "\n", list(renderer.parameters))


class _Renderer(PointwiseRenderer):
    def function(self, name: str, loop: Loop) -> list[str]:
        self.preamble = {}
        self.is_forward = name == "forward"
        inside = [line for step in loop.inside for line in self.guarded(step, whole=False)]
        steps = "range(steps)" if self.is_forward else "range(steps - 1, -1, -1)"
        body = [
            *(line for step in loop.before for line in self.guarded(step, whole=True)),
            *([f"for t in {steps}:", *indented(inside)] if inside else []),
            *(line for step in loop.after for line in self.guarded(step, whole=True)),
        ]
        unpack = [f"{field} = tile.{field}" for field in _TILE_FIELDS]
        head = ["", "", "@generated_command", f"def {name}(arguments, tile):"]
        return head + indented([*unpack, "rows = steps * samples", *self.preamble, *body])

    def guarded(self, step: Pass, *, whole: bool) -> list[str]:
        self.pass_number += 1
        if isinstance(step, Delay):
            lines = [self.delay(step)]
        elif isinstance(step, Rank):
            lines = [self.rank(step, whole=whole)]
        elif not isinstance(step, Pointwise):
            lines = self.product(step, whole=whole)
        elif whole:
            lines = ["for t in range(steps):", *indented(self.pointwise(step))]
        else:
            lines = self.pointwise(step)
        if step.optional:
            return [f"if {self.argument(Kind.WANTS_INPUT_GRADIENT)}:", *indented(lines)]
        return lines

    def delay(self, step: Delay) -> str:
        learns, done = "0", "first_step + t"
        if step.sent:
            learns, done = "1", f"tile.stop - 1 - ({done})"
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
        # Gates lie in the row of the state that a step leaves, so a window's first row has none.
        row = f"({'0' if whole else 't'} + {int(step.gradient_of == 'input')})"
        key = step.matrix, step.gradient_of
        gated = self.argument(Kind.MULTIPLY_GATED, key)
        args += [function, self.argument(Kind.GATES, step.gradient_of), f"{row} * samples"]
        args += [self.argument(Kind.TRANSPOSED, key), self.argument(Kind.SCRATCH)]
        skipping = f"call({gated}, ({', '.join(args)}))"
        return [f"if {gated} and {row}:", *indented([skipping]), "else:", *indented([plain])]
