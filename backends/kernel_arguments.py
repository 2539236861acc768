"""The arguments of generated kernels, for the CPU and the CUDA backend alike.

A renderer asks its `Parameters` for the name of each `Argument` that the code needs. At a launch,
the backend looks up the value of each by its `Kind`, in the same order. All are 64 bits wide.
"""

import re
from enum import StrEnum, auto
from typing import Any, NamedTuple

from torch import Tensor

from neurobench_temporal.compiler import Buffer, Field


class Kind(StrEnum):
    """What an argument holds. Where there can be several, the comment gives their key."""

    # Addresses of floats.
    BUFFER = auto()  # A Buffer.
    CONSTANTS = auto()
    VECTOR = auto()  # All vectors, as one array.
    MATRIX = auto()  # Its number.
    SIGNAL = auto()  # A Field.
    SIGNAL_GRADIENT = auto()  # A Field.
    SUM = auto()  # All accumulators of rows, as one array.
    OUTER = auto()  # The number of the accumulator. CPU only.
    GATES = auto()  # Bits, not floats: "spikes" for the layer's own, "input" for those below it.
    TRANSPOSED = auto()  # A product's `matrix` and `gradient_of`. CPU only, as are the gates.
    SCRATCH = auto()  # Room for a gated product. CPU only.
    TAPS = auto()
    TAP_GRADIENT = auto()
    RING = auto()  # The ring buffer of the spike history.

    # Integers.
    START = auto()  # The index of the call's first time step.
    STEPS = auto()  # The length of the call's sequence.
    LAGS = auto()  # The number of taps, and of rows in the ring buffer.
    STEP_STRIDE = auto()  # A signal's Field.
    SAMPLE_STRIDE = auto()  # A signal's Field.

    # CPU only.
    WIDTH = auto()  # The number of a pass, a label, and the width.
    PADDED_WIDTH = auto()  # The same.
    INPUT_LEAD = auto()  # The floats to skip, for each sample, at the start of the input buffer.
    WANTS_INPUT_GRADIENT = auto()
    MULTIPLY = auto()  # The number of a pass, and the matrix's shape. The address of a function.
    MULTIPLY_GATED = auto()  # As for TRANSPOSED. The address of that function, or 0.
    HAS_GATES = auto()
    ADD_OUTER = auto()  # The address of that function.
    DELAY = auto()  # The same.
    FUNCTION = auto()  # The same, for the pointwise function of an Op.
    RANK = auto()  # The same.
    TIMES_ONES = auto()  # The same.

    # CUDA only.
    BATCH = auto()
    ARRIVALS = auto()  # The address of the counters at which blocks wait for one another.


READ_ONLY_FLOATS = {Kind.CONSTANTS, Kind.VECTOR, Kind.MATRIX, Kind.SIGNAL, Kind.TAPS}
FLOATS = {*READ_ONLY_FLOATS, Kind.BUFFER, Kind.SIGNAL_GRADIENT, Kind.SUM, Kind.OUTER}
FLOATS |= {Kind.TAP_GRADIENT, Kind.RING, Kind.GATES, Kind.TRANSPOSED, Kind.SCRATCH}


class Argument(NamedTuple):
    kind: Kind
    key: Any = None


class Parameters(dict[Argument, str]):
    """The identifier of each argument of a kernel, in the order in which they are passed."""

    def name(self, kind: Kind, key: Any = None) -> str:
        """Return an argument's identifier, and append the argument if it is new."""
        role, field = (key.role, key.field) if isinstance(key, Buffer) else (kind, key)
        label = f"{role}_{field.name}" if isinstance(field, Field) else role
        identifier = f"{re.sub(r'[^0-9A-Za-z]', '_', label)}_{len(self)}"
        return self.setdefault(Argument(kind, key), identifier)


def signal_stride(signal: Tensor, axis: int) -> int:
    """Return the stride of a signal [T or 1, B or 1, N], which is 0 along a broadcast axis."""
    return signal.stride(axis) if signal.shape[axis] > 1 else 0
