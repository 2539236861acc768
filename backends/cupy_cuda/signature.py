"""The parameter list of a CUDA kernel, which grows as the kernel's code asks for arguments."""

from collections.abc import Collection, Sequence

from neurobench_temporal.compiler import Buffer, Place

from ..kernel_arguments import FLOATS, READ_ONLY_FLOATS, Argument, Kind, Parameters


def block(head: str, lines: Sequence[str]) -> list[str]:
    """Return the lines of `head { lines }`, or none if the body is empty."""
    return [f"{head} {{", *(f"  {line}" for line in lines), "}"] if lines else []


class Signature(Parameters):
    """A kernel's parameters. Buffers in `kept` hold all time steps, and the others two."""

    def __init__(self, kept: Collection[Buffer]) -> None:
        super().__init__({Argument(Kind.STEPS): "steps", Argument(Kind.BATCH): "batch"})
        self.kept = kept
        self.exchanged: set[Buffer] = set()
        """The buffers in which a block reads what other blocks have written."""

    def element(self, place: Place, t: str = "t", sample: str = "at.b", n: str = "at.n") -> str:
        """Return the C expression for one element of a buffer."""
        buffer = place.buffer
        row = f"({t} + 1)" if place.ahead else t
        row = row if buffer in self.kept else f"({row} & 1)"
        start = f"{self.name(Kind.BUFFER, buffer)} + ({sample} * {buffer.width} + {n})"
        return f"({start})[{row} * (batch * {buffer.width})]"

    def function(self, name: str, threads: int, resident_blocks: int, body: Sequence[str]) -> str:
        """Return the kernel's source. `resident_blocks` share a multiprocessor's registers."""
        parameters = ",\n".join(f"    {self._type(argument)} {n}" for argument, n in self.items())
        bounds = f"__launch_bounds__({threads}, {resident_blocks})"
        head = f'extern "C" __global__ void {bounds} {name}(\n{parameters})'
        return "\n".join(block(head, body)) + "\n"

    def _type(self, argument: Argument) -> str:
        if argument.kind not in FLOATS:
            return "unsigned*" if argument.kind == Kind.ARRIVALS else "long long"
        if argument.key in self.exchanged:  # __restrict__ would let a load come from a stale cache.
            return "float*"
        return f"{'const ' * (argument.kind in READ_ONLY_FLOATS)}float* __restrict__"
