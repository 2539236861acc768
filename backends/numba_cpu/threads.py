"""Runs a compiled function on Numba's threads, without the cost of compiling a `prange`."""

import ctypes
import functools
from typing import Any

import numba
import torch
from llvmlite import binding
from numba import types

from .compilation import native
from .simd import INTEGERS, call, integers

_WORD = ctypes.c_int64
_PARALLEL_FOR = ctypes.CFUNCTYPE(
    None, _WORD, *[ctypes.POINTER(_WORD)] * 3, _WORD, _WORD, _WORD, ctypes.c_int
)
"""Takes a loop of a NumPy ufunc, its four arguments, the numbers of its inner axes and of its
arrays, and the number of threads."""


@native(INTEGERS, INTEGERS, INTEGERS, types.int64)
def _each_row(first: Any, count: Any, stride: Any, function: int) -> None:
    for row in range(count[0]):
        call(function, (integers(first[0] + row * stride[0]),))


@functools.cache
def _parallel_for() -> Any:
    threads = torch.get_num_threads()
    numba.get_num_threads()
    # Numba and PyTorch share OpenMP's threads, and starting Numba's pool resets their number.
    torch.set_num_threads(threads)
    return _PARALLEL_FOR(binding.address_of_symbol("numba_parallel_for"))


def launch(function: int, first: int, stride: int, count: int) -> None:
    """Call `function` on `count` threads, with addresses `stride` bytes apart from `first` on."""
    parallel_for, caller_threads = _parallel_for(), numba.get_num_threads()
    try:
        parallel_for(_each_row.address, *map(_WORD, (first, count, stride)), function, 0, 1, count)
    finally:
        numba.set_num_threads(caller_threads)
