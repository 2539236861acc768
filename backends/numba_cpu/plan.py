"""Runs lists of compiled commands over a batch, one fixed share of the samples per thread.

A thread takes a few samples at a time through every section, in a workspace of its own that is
small enough to stay in cache. The shares depend on the thread count alone, so sums are repeatable.
"""

import ctypes
import threading
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numba
import torch
from numba import types
from torch import Tensor

from neurobench_temporal.compiler import in_each_replay

from .compilation import TILE, Native, Tile, native, record_type
from .products import PANEL
from .simd import (
    CACHE_LINE_FLOATS,
    INTEGERS,
    as_record,
    at,
    call,
    floats,
    integers,
    local,
    swap_float_mode,
)
from .threads import launch

_FLOAT_BYTES = 4
# Gradients that decay through time become denormal, which is many times slower on x86.
_FLUSH_DENORMALS = 0x9FC0


class Offset(int):
    """An address in each thread's own workspace, counted in floats."""

    def plus(self, floats: int) -> "Offset":
        return type(self)(self + floats)


class Paged(Offset):
    """An `Offset` that moves on by its section's `page` with each window of steps."""


Command = tuple[Native, Sequence[int]]
"""A compiled function and its arguments."""


class Section(NamedTuple):
    """Commands that run in order for each window of steps from `start` to a later `stop`."""

    start: int
    stop: int
    window: int
    commands: Sequence[Command]
    page: int = 0
    backwards: bool = False
    """Whether the last window comes first."""
    lengths: int = 0
    """The address of each sample's steps, or 0. A tile stops where its longest sample does."""


class Allocator:
    """Hands out consecutive parts of the workspace."""

    def __init__(self, start: int = 0, kind: type[Offset] = Offset) -> None:
        self.end, self.kind = start, kind

    def take(self, floats: int) -> Offset:
        start = self.end
        # The extra line keeps equally long buffers out of the same cache sets.
        self.end += (floats // CACHE_LINE_FLOATS + 2) * CACHE_LINE_FLOATS
        return self.kind(start)


# A thread reads its plan from a table of integers: a share's header, and then each section's
# header followed by its commands. A command is a header followed by its arguments. The table has
# three such rows: the words, the kind of each, and room for them with offsets made addresses.
_PLAIN = 0
_KINDS: dict[type, int] = {Offset: 1, Paged: 2}


class _ShareHeader(NamedTuple):
    first_sample: int
    stop_sample: int
    tile_samples: int
    sections: int
    words: int
    zeroed: int
    workspace: int


class _SectionHeader(NamedTuple):
    words: int  # Of its commands.
    start: int
    stop: int
    window: int
    page: int
    backwards: int
    lengths: int


class _CommandHeader(NamedTuple):
    function: int
    arguments: int


_SHARE, _SHARE_WORDS = record_type(_ShareHeader), len(_ShareHeader._fields)
_SECTION, _SECTION_WORDS = record_type(_SectionHeader), len(_SectionHeader._fields)
_COMMAND, _COMMAND_WORDS = record_type(_CommandHeader), len(_CommandHeader._fields)
_WORKSPACE = _ShareHeader._fields.index("workspace")
_TILE_WORDS = len(Tile._fields)


@native(INTEGERS)
def _run_share(table: Any) -> None:
    caller_mode = swap_float_mode(_FLUSH_DENORMALS)
    share, tile = as_record(table, _SHARE), as_record(local(types.int64, _TILE_WORDS), TILE)
    totals = floats(share.workspace)
    for n in range(share.zeroed):
        totals[n] = 0
    for first in range(share.first_sample, share.stop_sample, share.tile_samples):
        tile.first_sample, tile.samples = first, min(share.tile_samples, share.stop_sample - first)
        position = at(table, _SHARE_WORDS)
        for _ in range(share.sections):
            section, words = as_record(position, _SECTION), at(position, _SECTION_WORDS)
            kinds, moved = at(words, share.words), at(words, 2 * share.words)
            tile.stop = 0 if section.lengths else section.stop
            for sample in range(first, first + tile.samples * (section.lengths != 0)):
                tile.stop = max(tile.stop, min(section.stop, integers(section.lengths)[sample]))
            windows = -((section.start - tile.stop) // section.window)
            for done in range(windows):
                number = windows - 1 - done if section.backwards else done
                tile.first_step = section.start + number * section.window
                tile.steps = min(section.window, tile.stop - tile.first_step)
                for n in range(section.words):
                    offset = words[n] + (kinds[n] - 1) * number * section.page
                    address = share.workspace + _FLOAT_BYTES * offset
                    moved[n] = words[n] if kinds[n] == _PLAIN else address
                n = 0
                while n < section.words:
                    command = as_record(at(moved, n), _COMMAND)
                    call(command.function, (at(moved, n + _COMMAND_WORDS), tile))
                    n += _COMMAND_WORDS + command.arguments
            position = at(words, section.words)
    swap_float_mode(caller_mode)


class _Workspace:
    """The threads' scratch memory. It is reused, since paging it in costs as much as the work."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.memory = torch.empty(0)

    def reserve(self, shares: int, size: int) -> Tensor:
        if self.memory.numel() < shares * size:
            with torch.inference_mode(False):
                self.memory = torch.zeros(shares * size, dtype=torch.float32, device="cpu")
        return self.memory.as_strided((shares, size), (size, 1))


workspace = _Workspace()


def share_count(batch: int) -> int:
    """Return the number of threads among which to split `batch` samples."""
    return min(batch, torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)


def execute(sections: Sequence[Section], batch: int, tile: int, size: int, zeroed: int) -> Tensor:
    """Run the sections on `tile` samples at a time, with `size` floats of workspace a thread.

    The first `zeroed` floats are accumulators that start at 0. Returns their sums over the threads.
    Every address in the sections must come from a tensor's `data_ptr()`, as a replay keeps only
    those alive.
    """
    run = _Run(sections, batch, tile, size, zeroed)
    in_each_replay(run)
    return run.totals


class _Run:
    """The threads' tables. A call runs them, wherever the workspace then is."""

    def __init__(
        self, sections: Sequence[Section], batch: int, tile: int, size: int, zeroed: int
    ) -> None:
        shares = share_count(batch)
        words = [0] * _SHARE_WORDS
        for start, stop, window, commands, *others in sections:
            listed: list[int] = []
            for function, arguments in commands:
                listed += function.address, len(arguments)
                listed += arguments
            words += _SectionHeader(len(listed), start, stop, window, *others)
            words += listed
        kinds = [_KINDS.get(type(word), _PLAIN) for word in words]
        self.tables, self.length = array("q", [*words, *kinds, *kinds]) * shares, 3 * len(words)
        for share in range(shares):
            first, stop = share * batch // shares, (share + 1) * batch // shares
            header = _ShareHeader(first, stop, tile, len(sections), len(words), zeroed, 0)
            place = share * self.length
            self.tables[place : place + _SHARE_WORDS] = array("q", header)
        # Kernels load whole panels, also from the last row.
        self.shares, self.size, self.zeroed = shares, size + PANEL, zeroed
        self.totals = torch.empty(zeroed, dtype=torch.float32, device="cpu")

    def __call__(self) -> None:
        tables, shares, size = self.tables, self.shares, self.size
        first, _ = tables.buffer_info()
        with workspace.lock:
            memory = workspace.reserve(shares, size)
            start = memory.data_ptr()
            for share in range(shares):
                tables[share * self.length + _WORKSPACE] = start + share * size * _FLOAT_BYTES
            if shares == 1:
                run = _run_share.compiled.ctypes
                run(ctypes.cast(first, run.argtypes[0]))
            else:
                launch(_run_share.address, first, self.length * tables.itemsize, shares)
            if self.zeroed:
                torch.sum(memory.narrow(1, 0, self.zeroed), 0, out=self.totals)
