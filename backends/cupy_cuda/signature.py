"""A kernel's parameters, which are named as its code asks for them."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from neurobench_temporal.compiler import Buffer, Place

_COUNTS = ("steps", "batch", "start", "per_step", "per_sample")
_READ_ONLY = ("constants", "vectors", "signal", "matrix")

Slot = tuple[str, Any]
"""What an argument is: a kind, and which one of that kind."""


def block(head: str, lines: Sequence[str]) -> list[str]:
    return [f"{head} {{", *(f"  {line}" for line in lines), "}"] if lines else []


class Signature:
    def __init__(self, kept: Collection[Buffer]) -> None:
        self.kept = kept
        self.names: dict[Slot, str] = {("steps", None): "steps", ("batch", None): "batch"}
        self.exchanged: set[Buffer] = set()
        """What blocks read of one another."""

    def slot(self, kind: str, which: Any = None, label: str = "") -> str:
        """The parameter that holds an argument."""
        label = re.sub(r"[^0-9A-Za-z]", "_", label or kind)
        return self.names.setdefault((kind, which), f"{label}_{len(self.names)}")

    def element(self, place: Place, t: str = "t", sample: str = "at.b", n: str = "at.n") -> str:
        buffer = place.buffer
        label = buffer.role if buffer.field is None else f"{buffer.role}_{buffer.field.name}"
        row = f"({t} + 1)" if place.ahead else t
        row = row if buffer in self.kept else f"({row} & 1)"
        start = f"{self.slot('buffer', buffer, label)} + ({sample} * {buffer.width} + {n})"
        return f"({start})[{row} * (batch * {buffer.width})]"

    def function(self, name: str, threads: int, together: int, body: Sequence[str]) -> str:
        """`together` blocks share a multiprocessor, and so its registers."""
        parameters = ",\n".join(f"    {self._type(*slot)} {n}" for slot, n in self.names.items())
        bounds = f"__launch_bounds__({threads}, {together})"
        head = f'extern "C" __global__ void {bounds} {name}(\n{parameters})'
        return "\n".join(block(head, body)) + "\n"

    def _type(self, kind: str, which: Any) -> str:
        if kind in _COUNTS:
            return "long long"
        if kind == "arrivals":
            return "unsigned*"
        if which in self.exchanged:  # __restrict__ would let a load come from a stale cache.
            return "float*"
        return f"{'const ' * (kind in _READ_ONLY)}float* __restrict__"
