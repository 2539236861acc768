"""How generated source names its arguments, and the rows of its buffers."""

from collections.abc import Iterator
from typing import Any, Literal

from neurobench_temporal.compiler import Buffer, Place, Program

from ..kernel_arguments import FLOATS, Kind, Parameters

Lifetime = Literal["page", "sweep", "kernel"]


def lifetime_of(buffer: Buffer) -> Lifetime:
    """Whether each window needs a buffer of its own, each layer does, or all may share one."""
    if buffer.lasting and buffer.kept and not buffer.role.endswith("gradient"):
        return "page"
    return "sweep" if buffer.lasting or buffer.field is not None else "kernel"


def indented(lines: Iterator[str] | list[str]) -> list[str]:
    return [f"    {line}" for line in lines]


def row_at(place: Place, step: str = "t") -> str:
    """Return the row that holds a place at this step."""
    step = f"({step} + 1)" if place.ahead else step
    return step if place.buffer.kept else f"({step} & 1)"


class Operands:
    """Collects the arguments that a source uses. `preamble` has the lines that read them."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.parameters = Parameters()
        self.preamble: dict[str, None] = {}
        self.is_forward, self.pass_number = True, 0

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

    def rows(self, place: Place, label: str, *, whole: bool = False) -> str:
        """Return the address of a place's rows: at step t, or if `whole` from step 0."""
        row = self.size(Kind.PADDED_WIDTH, label, place.buffer.width)
        time = row_at(place, "0" if whole else "t")
        return f"at({self.buffer(place)}, {time} * samples * {row})"
