"""Runs lists of compiled commands over a batch, one fixed share of the samples per thread.

A thread takes a few samples at a time through every section, in a workspace of its own that is
small enough to stay in cache. The shares depend on the thread count alone, so sums are repeatable.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numba import types
from torch import Tensor

from .compilation import native, versioned
from .products import PANEL
from .simd import INTEGERS, at, call, integers, local, swap_float_mode

_FLOAT_BYTES = 4
_CACHE_LINE_FLOATS = 16
# Gradients that decay through time become denormal, which is many times slower on x86.
_FLUSH_DENORMALS = 0x9FC0


class Offset(int):
    """An address in each thread's own workspace, counted in floats."""

    def plus(self, floats: int) -> "Offset":
        return Offset(self + floats)


Command = tuple[Any, Sequence[int]]
"""A compiled function and its arguments."""


class Section(NamedTuple):
    """Commands that run in order for each window of the steps from `start` to `stop`."""

    start: int
    stop: int
    window: int
    commands: Sequence[Command]


class Allocator:
    def __init__(self, start: int = 0) -> None:
        self.end = start

    def take(self, floats: int) -> Offset:
        start = self.end
        # The extra line keeps equally long buffers out of the same cache sets.
        self.end += (floats // _CACHE_LINE_FLOATS + 2) * _CACHE_LINE_FLOATS
        return Offset(start)


@native(INTEGERS)
def _run_share(table: Any) -> None:
    caller_mode = swap_float_mode(_FLUSH_DENORMALS)
    tile = local(types.int64, 4)
    for first in range(table[0], table[1], table[2]):
        tile[0], tile[1] = first, min(table[2], table[1] - first)
        section = at(table, 4)
        for _ in range(table[3]):
            for step in range(section[1], section[2], section[3]):
                tile[2], tile[3] = step, min(section[3], section[2] - step)
                position = 4
                while position < section[0]:
                    call(section[position + 1], (at(section, position + 2), tile))
                    position += section[position]
            section = at(section, section[0])
    swap_float_mode(caller_mode)


def _run_shares(function: int, tables: int, table_bytes: int, count: int) -> None:
    for share in numba.prange(count):
        call(function, (integers(tables + np.int64(share) * table_bytes),))


def _compile_launcher() -> Any:
    threads = torch.get_num_threads()
    signature = types.void(*[types.int64] * 4)
    launcher = numba.njit(signature, parallel=True, nogil=True, cache=True)(versioned(_run_shares))
    numba.get_num_threads()
    # Numba and PyTorch share OpenMP's threads, and starting Numba's pool resets their number.
    torch.set_num_threads(threads)
    return launcher


_launch = _compile_launcher()


class _Workspace:
    """Memory that is kept between calls, since paging it in costs as much as the work."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.memory = torch.empty(0)

    def reserve(self, shares: int, floats: int) -> Tensor:
        if self.memory.numel() < shares * floats:
            with torch.inference_mode(False):
                self.memory = torch.zeros(shares * floats, dtype=torch.float32, device="cpu")
        return self.memory[: shares * floats].view(shares, floats)


workspace = _Workspace()


def share_count(batch: int) -> int:
    return min(batch, torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


@contextmanager
def execute(
    sections: Sequence[Section], batch: int, tile: int, floats: int, zeroed: int
) -> Iterator[Tensor]:
    """Run the sections, and yield the first `zeroed` floats of each thread's workspace."""
    words = [0, 0, tile, len(sections)]
    for section in sections:
        body = [w for f, args in section.commands for w in (len(args) + 2, f.address, *args)]
        words += [len(body) + 4, section.start, section.stop, section.window, *body]
    relative = np.array([type(word) is Offset for word in words])
    shares = share_count(batch)
    tables = np.tile(np.array(words, dtype=np.int64), (shares, 1))
    bounds = np.arange(shares + 1) * batch // shares
    tables[:, 0], tables[:, 1] = bounds[:-1], bounds[1:]
    with workspace.lock:
        # Kernels load whole panels, also from the last row.
        memory = workspace.reserve(shares, floats + PANEL)
        memory[:, :zeroed] = 0
        starts = memory.data_ptr() + np.arange(shares) * memory.stride(0) * _FLOAT_BYTES
        tables[:, relative] = tables[:, relative] * _FLOAT_BYTES + starts[:, None]
        if shares == 1:
            _run_share.ctypes(tables.ctypes.data_as(_run_share.ctypes.argtypes[0]))
        else:
            caller_threads = numba.get_num_threads()
            numba.set_num_threads(shares)
            try:
                _launch(_run_share.address, tables.ctypes.data, tables.strides[0], shares)
            finally:
                numba.set_num_threads(caller_threads)
        yield memory[:, :zeroed]
