"""Writes the CUDA loop over time steps that each thread runs.

Memory latency would dominate a step. So values that the loop computes stay in registers, and those
that it only reads are prefetched several steps ahead.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import torch

from neurobench_temporal.compiler import Delay, Field, Node, Op, Place, Pointwise

from ..kernel_arguments import Kind
from .signature import Signature, block

CARRIED = ("state", "state_gradient")
_INFIX = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/"}
_INFIX |= {Op.LT: "<", Op.LE: "<=", Op.EQ: "==", Op.NE: "!="}
_FUNCTIONS = {Op.ABSOLUTE: "fabsf", Op.NEAREST: "rintf", Op.POWER: "powf"}


def _literal(number: float) -> str:
    single = torch.tensor(number, dtype=torch.float32)
    if math.isfinite(single):
        return f"({float(single)!r}f)"
    return f"__int_as_float({int(single.view(torch.int32))})"


class _PerItem(defaultdict[int, list[str]]):
    """Statements for the items of each width."""

    def __init__(self) -> None:
        super().__init__(list)

    def lines(self) -> list[str]:
        return [line for width, own in self.items() for line in block(f"EACH({width})", own)]


class TimeLoop:
    """Renders the statements of one time step, pass by pass, and then the loop around them."""

    def __init__(
        self, passes: Sequence[Pointwise], signature: Signature, widest: int, backward: bool
    ) -> None:
        self.signature, self.widest, self.backward = signature, widest, backward
        self.first, self.last = ("(steps - 1)", "0") if backward else ("0", "(steps - 1)")
        self.written = {place for step in passes for _, place in step.stores}
        self.used = self.written | {place for step in passes for place in step.loads.values()}
        self.registers: dict[Hashable, str] = {}
        self.declarations: list[str] = []
        self.fetched_rows: list[str] = []
        self.before, self.fetches, self.between, self.after = (_PerItem() for _ in range(4))

    def around(self, step: Sequence[str], ahead: int) -> list[str]:
        """Return the loop. An iteration prefetches the next `ahead` steps, and runs its own."""

        def unrolled(done: str, lines: Sequence[str]) -> list[str]:
            t = f"const long long t = {'steps - 1 - ' * self.backward}({done} + d);"
            *head, _ = block(f"unrolled<AHEAD>(steps - ({done}), [&](int d) INLINED", [t, *lines])
            return [*head, "});"]

        return [
            f"constexpr int AHEAD = {ahead};",
            *self.declarations,
            *self.before.lines(),
            f"struct Fetched {{ {' '.join(self.fetched_rows)} }} coming = {{}};",
            *block(
                "for (long long done = -AHEAD; done < steps; done += AHEAD)",
                [
                    "const Fetched now = coming;",
                    *unrolled("done + AHEAD", self.fetches.lines()),
                    "if (done < 0) continue;",
                    *unrolled("done", [*step, *self.between.lines()]),
                ],
            ),
            *self.after.lines(),
        ]

    def register(self, key: Hashable, width: int, initial: str | None = None) -> str:
        if key not in self.registers:
            name = f"r{len(self.registers)}"
            self.registers[key] = f"{name}[e]"
            self.declarations.append(f"float {name}[ITEMS<{width}>] = {{}};")
            if initial:
                self.before[width].append(f"{name}[e] = {initial};")
        return self.registers[key]

    def fetched(self, key: Hashable, width: int, element: str) -> str:
        if key not in self.registers:
            name = f"f{len(self.registers)}"
            self.registers[key] = f"now.{name}[d][e]"
            self.fetched_rows.append(f"float {name}[AHEAD][ITEMS<{width}>];")
            self.fetches[width].append(f"coming.{name}[d][e] = {element};")
        return self.registers[key]

    def read(self, place: Place) -> str:
        if place in self.registers:
            return self.registers[place]
        width, later = place.buffer.width, Place(place.buffer, 1 - place.ahead)
        if place.ahead != self.backward or later not in self.used:
            return self.fetched(place, width, self.signature.element(place))
        # The previous step wrote or read this row as `later`, so it is handed on in a register.
        own = self.register(place, width, self.signature.element(place, self.first))
        handed = self.register(later, width) if later in self.written else self.read(later)
        self.between[width].append(f"{own} = {handed};")
        return own

    def write(self, place: Place, value: str) -> list[str]:
        buffer = place.buffer
        register = self.register(place, buffer.width)
        if buffer in self.signature.kept:
            return [f"{self.signature.element(place)} = {register} = {value};"]
        if buffer.role in CARRIED:
            final = self.signature.element(place, self.last)
            self.after[buffer.width].append(f"{final} = {register};")
        return [f"{register} = {value};"]

    def delay(self, step: Delay) -> list[str]:
        width, name = step.out.buffer.width, self.signature.name
        args = [
            *(self.read(step.left), self.read(step.sent) if step.sent else "0.0f"),
            *(
                name(Kind.RING),
                name(Kind.TAPS),
                name(Kind.TAP_GRADIENT) if step.sent else "nullptr",
            ),
            *(name(Kind.LAGS), "steps - 1 - t" if self.backward else "t", "batch", "at"),
        ]
        value = f"delay<{width}, {str(bool(step.sent)).lower()}>({', '.join(args)})"
        return block(f"EACH({width})", self.write(step.out, value))

    def pointwise(self, step: Pointwise) -> list[str]:
        values: dict[Node, str] = {}
        lines, width, name = [], step.width, self.signature.name
        for node in step.nodes:
            if place := step.loads.get(node):
                expression = self.read(place)
            else:
                expression = self.expression(node, width, [values[arg] for arg in node.args])
            values[node] = f"x{len(values)}"
            lines.append(f"const float {values[node]} = {expression};")
        for node, place in step.stores:
            lines += self.write(place, values[node])
        for node, total in step.sums:
            if isinstance(total, Field):
                out = name(Kind.SIGNAL_GRADIENT, total)
                element = f"{out}[(t * batch + at.b) * {width} + at.n]"
                lines.append(f"if ({out}) {element} = {values[node]};")
                continue
            # Each sample has sums of its own, so that no atomic addition makes the order vary.
            register = self.register(("sum", total), width)
            element = f"{name(Kind.SUM)}[({total} * batch + at.b) * {self.widest} + at.n]"
            lines.append(f"{register} += {values[node]};")
            self.after[width].append(f"{element} = {register};")
        return block(f"EACH({width})", lines)

    def expression(self, node: Node, width: int, args: list[str]) -> str:
        key, name = (node.op, node.key, width), self.signature.name
        match node.op:
            case Op.LITERAL:
                return _literal(node.key)
            case Op.CONSTANT:
                return self.register(key, width, f"{name(Kind.CONSTANTS)}[{node.key}]")
            case Op.VECTOR:
                element = f"{name(Kind.VECTOR)}[{node.key * self.widest} + at.n]"
                return self.register(key, width, element)
            case Op.TIME:
                return f"{name(Kind.START)} + t"
            case Op.SIGNAL:
                signal = name(Kind.SIGNAL, node.key)
                per_step = name(Kind.STEP_STRIDE, node.key)
                per_sample = name(Kind.SAMPLE_STRIDE, node.key)
                element = f"{signal}[t * {per_step} + at.b * {per_sample} + at.n]"
                return self.fetched(key, width, element)
            case Op.WHERE:
                return "{} != 0.0f ? {} : {}".format(*args)
            case op if op in _INFIX:
                return f" {_INFIX[op]} ".join(args)
        return f"{_FUNCTIONS.get(node.op, node.op + 'f')}({', '.join(args)})"
