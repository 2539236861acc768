"""Writes passes of a program as a CUDA kernel that runs them for all steps.

Without a matrix product, a thread has one neuron of one sample and keeps its state in registers.
With one, a team of blocks has a few samples, as `geometry` lays out.
"""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from neurobench_temporal.compiler import Buffer, Field, Node, Pass, Place, Pointwise, Product

from .driver import Kernel
from .geometry import Geometry
from .team_code import team_code

POINTWISE_THREADS = 128
_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_FUNCTIONS = {"absolute": "fabsf", "nearest": "rintf", "power": "powf"}
_COUNTS = ("steps", "batch", "start", "per_step", "per_sample")
_READ_ONLY = ("constants", "vectors", "signal", "matrix")

Slot = tuple[str, Any]
"""What an argument is: a kind, and which one of that kind."""


class Rendered(NamedTuple):
    kernel: Kernel
    slots: list[Slot]


def _block(head: str, lines: Sequence[str]) -> list[str]:
    return [f"{head} {{", *(f"  {line}" for line in lines), "}"]


def _literal(number: float) -> str:
    single = torch.tensor(number, dtype=torch.float32)
    if math.isfinite(single):
        return f"({float(single)!r}f)"
    return f"__int_as_float({int(single.view(torch.int32))})"


class Renderer:
    """Writes one kernel."""

    def __init__(self, name: str, kept: Collection[Buffer], widest: int, backward: bool) -> None:
        self.name, self.kept, self.widest, self.backward = name, kept, widest, backward
        self.names: dict[Slot, str] = {("steps", None): "steps", ("batch", None): "batch"}
        self.over_time = (
            "for (long long t = steps - 1; t >= 0; --t)"
            if backward
            else "for (long long t = 0; t < steps; ++t)"
        )

    def per_neuron(self, passes: Sequence[Pointwise]) -> Rendered:
        body = ["const long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;"]
        for step in passes:
            body += _block(f"if (i < batch * {step.width})", self.in_registers(step))
        source = self.function(POINTWISE_THREADS, body, " __restrict__")
        return Rendered(Kernel(self.name, source, POINTWISE_THREADS), list(self.names))

    def in_teams(self, passes: Sequence[Pass], geometry: Geometry) -> Rendered:
        arrivals = self.slot("arrivals")
        body = [
            "extern __shared__ __align__(16) float chip[];",
            "const int part = blockIdx.x % PARTS, team = blockIdx.x / PARTS;",
            "unsigned expected = 0;",
        ]
        inside: list[str] = []
        chip_end = geometry.scratch_floats
        unpublished: set[Buffer] | None = None  # Written since the team met; None for anything.
        for step in passes:
            if isinstance(step, Pointwise):
                inside += self.in_memory(step)
                unpublished = None
                continue
            assert isinstance(step, Product)
            if unpublished is None or step.left.buffer in unpublished:
                inside.append(f"meet({arrivals} + team, expected);")
                unpublished = set()
            unpublished.add(step.out.buffer)
            shape = f"<{step.left.buffer.width}, {step.out.buffer.width}>"
            weights = self.slot("matrix", step.matrix)
            if geometry.on_chip:
                body.append(f"keep_on_chip{shape}(chip + {chip_end}, {weights}, part);")
                weights = f"chip + {chip_end}"
                chip_end += step.left.buffer.width * geometry.share(step.out.buffer.width)
            out, left = (self.element(p, sample="first", column="0") for p in (step.out, step.left))
            inside.append(f"multiply{shape}(&{out}, &{left}, {weights}, chip, part, samples);")
        body += _block(
            "for (long long first = team * SAMPLES; first < batch; "
            "first += gridDim.x / PARTS * SAMPLES)",
            [
                "const int samples = batch - first < SAMPLES ? batch - first : SAMPLES;",
                *_block(self.over_time, inside),
            ],
        )
        # No __restrict__: it would let loads of other blocks' writes come from a stale cache.
        source = team_code(geometry) + self.function(geometry.threads, body, "")
        cooperative = geometry.parts > 1
        kernel = Kernel(self.name, source, geometry.threads, geometry.shared_bytes, cooperative)
        return Rendered(kernel, list(self.names))

    def function(self, threads: int, body: Sequence[str], qualifier: str) -> str:
        def declared(kind: str) -> str:
            if kind in _COUNTS:
                return "long long"
            if kind == "arrivals":
                return "unsigned*"
            return f"{'const ' * (kind in _READ_ONLY)}float*{qualifier}"

        parameters = ",\n".join(f"    {declared(k)} {name}" for (k, _), name in self.names.items())
        head = (
            f'extern "C" __global__ void __launch_bounds__({threads}) {self.name}(\n{parameters})'
        )
        return "\n".join(_block(head, body)) + "\n"

    def slot(self, kind: str, which: Any = None, label: str = "") -> str:
        """The parameter that holds an argument."""
        label = re.sub(r"[^0-9A-Za-z]", "_", label or kind)
        return self.names.setdefault((kind, which), f"{label}_{len(self.names)}")

    def element(self, place: Place, t: str = "t", sample: str = "b", column: str = "n") -> str:
        buffer = place.buffer
        label = buffer.role if buffer.field is None else f"{buffer.role}_{buffer.field.name}"
        row = f"({t} + 1)" if place.ahead else t
        row = row if buffer in self.kept else f"({row} & 1)"
        index = f"({row} * batch + {sample}) * {buffer.width} + {column}"
        return f"{self.slot('buffer', buffer, label)}[{index}]"

    def total(self, number: int) -> str:
        """Each sample has sums of its own, so that no atomic addition makes the order vary."""
        return f"{self.slot('sums')}[({number} * batch + b) * {self.widest} + n]"

    def in_registers(self, step: Pointwise) -> list[str]:
        written = {place.buffer: place for _, place in step.stores}
        carried = [place for place in step.loads.values() if place.buffer in written]
        registers = {place.buffer: f"carried{k}" for k, place in enumerate(carried)}
        first, last = ("(steps - 1)", "0") if self.backward else ("0", "(steps - 1)")
        before = [f"const long long b = i / {step.width};", f"const int n = i % {step.width};"]
        before += [f"float {registers[p.buffer]} = {self.element(p, first)};" for p in carried]
        inside, values = self.evaluate(step, registers)
        after = []
        for node, place in step.stores:
            if register := registers.get(place.buffer):
                inside.append(f"{register} = {values[node]};")
            if register and place.buffer not in self.kept:
                after.append(f"{self.element(place, last)} = {register};")
            else:
                inside.append(f"{self.element(place)} = {values[node]};")
        for node, number in step.sums:
            if not isinstance(number, Field):
                before.append(f"float sum{number} = 0.0f;")
                inside.append(f"sum{number} += {values[node]};")
                after.append(f"{self.total(number)} = sum{number};")
        # Unrolled, the loads of coming steps can start before this one has ended.
        return [*before, "#pragma unroll 4", *_block(self.over_time, inside), *after]

    def in_memory(self, step: Pointwise) -> list[str]:
        lines, values = self.evaluate(step, {})
        lines += [f"{self.element(place)} = {values[node]};" for node, place in step.stores]
        lines += [
            f"{self.total(number)} += {values[node]};"
            for node, number in step.sums
            if not isinstance(number, Field)
        ]
        share = f"SHARE<{step.width}>"
        return _block(
            f"for (int i = threadIdx.x; i < samples * {share}; i += THREADS)",
            [
                f"const long long b = first + i / {share};",
                f"const int n = part * {share} + i % {share};",
                f"if (n >= {step.width}) continue;",
                *lines,
            ],
        )

    def evaluate(
        self, step: Pointwise, registers: Mapping[Buffer, str]
    ) -> tuple[list[str], dict[Node, str]]:
        """Statements for a pass's nodes and its signals' gradients, and each node's variable."""
        values: dict[Node, str] = {}
        lines = []
        for node in step.nodes:
            if place := step.loads.get(node):
                expression = registers.get(place.buffer) or self.element(place)
            else:
                expression = self.expression(node, [values[arg] for arg in node.args])
            values[node] = f"x{len(values)}"
            lines.append(f"const float {values[node]} = {expression};")
        for node, field in step.sums:
            if isinstance(field, Field):
                out = self.slot("signal_gradient", field, f"signal_gradient_{field.name}")
                lines.append(
                    f"if ({out}) {out}[(t * batch + b) * {step.width} + n] = {values[node]};"
                )
        return lines, values

    def expression(self, node: Node, args: list[str]) -> str:
        match node.op:
            case "literal":
                return _literal(node.key)
            case "constant":
                return f"{self.slot('constants')}[{node.key}]"
            case "vector":
                return f"{self.slot('vectors')}[{node.key * self.widest} + n]"
            case "time":
                return f"{self.slot('start')} + t"
            case "signal":
                signal = self.slot("signal", node.key, f"signal_{node.key.name}")
                per_step, per_sample = (self.slot(k, node.key) for k in ("per_step", "per_sample"))
                return f"{signal}[t * {per_step} + b * {per_sample} + n]"
            case "where":
                return "{} != 0.0f ? {} : {}".format(*args)
            case op if op in _INFIX:
                return f" {_INFIX[op]} ".join(args)
        return f"{_FUNCTIONS.get(node.op, node.op + 'f')}({', '.join(args)})"
