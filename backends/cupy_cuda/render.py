"""Writes passes of a program as a CUDA kernel that runs them for all steps.

Without a matrix product, a thread has one neuron of one sample. With one, a team of blocks has a
few samples, as `geometry` lays out. Either way a step would spend its time waiting for memory, so
what the kernel computes stays in registers, and what it reads is fetched some steps early.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence
from typing import NamedTuple

import torch

from neurobench_temporal.compiler import Buffer, Field, Node, Place, Pointwise, Product

from .device_code import ARRIVALS_APART, PER_NEURON, team_code
from .driver import Kernel
from .geometry import Geometry
from .signature import Signature, Slot, block

POINTWISE_THREADS = 128
CARRIED = ("state", "state_gradient")
_FETCHED_AT_ONCE, _MOST_STEPS_AHEAD = 32, 16
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_FUNCTIONS = {"absolute": "fabsf", "nearest": "rintf", "power": "powf"}


class Rendered(NamedTuple):
    kernel: Kernel
    slots: list[Slot]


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


class Renderer:
    """Writes one kernel."""

    def __init__(
        self,
        passes: Sequence[Pointwise | Product],
        kept: Collection[Buffer],
        widest: int,
        backward: bool,
    ) -> None:
        self.passes, self.widest, self.backward = passes, widest, backward
        self.signature = Signature(kept)
        self.first, self.last = ("(steps - 1)", "0") if backward else ("0", "(steps - 1)")
        pointwise = [step for step in passes if isinstance(step, Pointwise)]
        self.lefts = {step.left for step in passes if isinstance(step, Product)}
        self.written = {place for step in pointwise for _, place in step.stores}
        self.used = self.written | {place for step in pointwise for place in step.loads.values()}
        self.registers: dict[Hashable, str] = {}
        self.declarations: list[str] = []
        self.fetched_rows: list[str] = []
        self.before, self.fetches, self.between, self.after = (_PerItem() for _ in range(4))

    def per_neuron(self, name: str) -> Rendered:
        step = [line for s in self.passes if isinstance(s, Pointwise) for line in self.pointwise(s)]
        ahead = max(1, min(_MOST_STEPS_AHEAD, _FETCHED_AT_ONCE // (len(self.fetched_rows) or 1)))
        body = ["const long long first = 0;", *self.over_time(step, ahead)]
        source = PER_NEURON + self.signature.function(name, POINTWISE_THREADS, body)
        return Rendered(Kernel(name, source, POINTWISE_THREADS), list(self.signature.names))

    def in_teams(self, name: str, geometry: Geometry) -> Rendered:
        body = ["extern __shared__ __align__(16) float chip[];", "unsigned expected = 0;"]
        inside: list[str] = []
        chip_end = geometry.scratch_floats
        staged, has_met = None, False
        for step in self.passes:
            if isinstance(step, Pointwise):
                inside += self.pointwise(step)
                has_met = False
                continue
            if step.left != staged:
                inside += self.stage(step.left, geometry, has_met)
                staged, has_met = step.left, True
            rows, columns = step.left.buffer.width, step.out.buffer.width
            weights = self.signature.slot("matrix", step.matrix)
            if geometry.on_chip:
                body.append(f"keep_on_chip<{rows}, {columns}>(chip + {chip_end}, {weights});")
                weights = f"chip + {chip_end}"
                chip_end += rows * geometry.share(columns)
            inside.append(f"multiply<{rows}, {columns}>(chip, {weights});")
            inside += block(
                f"EACH({columns})", self.write(step.out, f"product<{columns}>(chip, e)")
            )
            has_met = has_met and step.out not in self.lefts
        body += block(
            "for (long long first = blockIdx.x / PARTS * SAMPLES; first < batch; "
            "first += gridDim.x / PARTS * SAMPLES)",
            self.over_time(inside, ahead=1),
        )
        source = team_code(geometry) + self.signature.function(name, geometry.threads, body)
        kernel = Kernel(name, source, geometry.threads, geometry.shared_bytes, geometry.parts > 1)
        return Rendered(kernel, list(self.signature.names))

    def stage(self, left: Place, geometry: Geometry, has_met: bool) -> list[str]:
        """Statements that bring a product's left operand on chip."""
        width, signature = left.buffer.width, self.signature
        if geometry.parts == 1:
            return block(f"EACH({width})", [f"stage(chip, at, first, {self.read(left)});"])
        signature.exchanged.add(left.buffer)
        arrivals = f"{signature.slot('arrivals')} + blockIdx.x / PARTS * {ARRIVALS_APART}"
        rows = signature.element(left, sample="first", n="0")
        return [
            *([] if has_met else [f"meet({arrivals}, expected);"]),
            f"stage_rows<{width}>(chip, &{rows}, batch - first);",
        ]

    def over_time(self, step: Sequence[str], ahead: int) -> list[str]:
        """The loop. Each turn asks for the rows of the next turn's steps, then takes its own."""

        def each_step(done: str, lines: Sequence[str]) -> list[str]:
            t = f"steps - 1 - ({done} + d)" if self.backward else f"{done} + d"
            head = f"for (int d = 0; d < AHEAD; ++d) if ({done} + d < steps)"
            return ["#pragma unroll", *block(head, [f"const long long t = {t};", *lines])]

        turn = [
            *each_step("done + AHEAD", self.fetches.lines()),
            "if (done < 0) continue;",
            *each_step("done", [*step, *self.between.lines()]),
        ]
        return [
            f"constexpr int AHEAD = {ahead};",
            *self.declarations,
            *self.before.lines(),
            f"struct Fetched {{ {' '.join(self.fetched_rows)} }} coming = {{}};",
            *block(
                "for (long long done = -AHEAD; done < steps; done += AHEAD)",
                ["const Fetched now = coming;", *turn],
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
        # This row is the one that the step before had as its later one.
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

    def pointwise(self, step: Pointwise) -> list[str]:
        values: dict[Node, str] = {}
        lines, width, slot = [], step.width, self.signature.slot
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
                out = slot("signal_gradient", total, f"signal_gradient_{total.name}")
                element = f"{out}[(t * batch + at.b) * {width} + at.n]"
                lines.append(f"if ({out}) {element} = {values[node]};")
                continue
            # Each sample has sums of its own, so that no atomic addition makes the order vary.
            register = self.register(("sum", total), width)
            element = f"{slot('sums')}[({total} * batch + at.b) * {self.widest} + at.n]"
            lines.append(f"{register} += {values[node]};")
            self.after[width].append(f"{element} = {register};")
        return block(f"EACH({width})", lines)

    def expression(self, node: Node, width: int, args: list[str]) -> str:
        key, slot = (node.op, node.key, width), self.signature.slot
        match node.op:
            case "literal":
                return _literal(node.key)
            case "constant":
                return self.register(key, width, f"{slot('constants')}[{node.key}]")
            case "vector":
                element = f"{slot('vectors')}[{node.key * self.widest} + at.n]"
                return self.register(key, width, element)
            case "time":
                return f"{slot('start')} + t"
            case "signal":
                signal = slot("signal", node.key, f"signal_{node.key.name}")
                per_step, per_sample = (slot(k, node.key) for k in ("per_step", "per_sample"))
                element = f"{signal}[t * {per_step} + at.b * {per_sample} + at.n]"
                return self.fetched(key, width, element)
            case "where":
                return "{} != 0.0f ? {} : {}".format(*args)
            case op if op in _INFIX:
                return f" {_INFIX[op]} ".join(args)
        return f"{_FUNCTIONS.get(node.op, node.op + 'f')}({', '.join(args)})"
