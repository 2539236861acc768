"""All that touches CuPy. It compiles and launches; memory and streams are PyTorch's."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

# Unfused, the kernels round as PyTorch does, and a value recomputed going back is the same.
COMPILER_OPTIONS = ("--std=c++17", "--fmad=false")


class Limits(NamedTuple):
    multiprocessors: int
    shared_bytes: int
    """The most that one block may ask for."""


class Kernel(NamedTuple):
    name: str
    source: str
    threads: int
    shared_bytes: int = 0
    cooperative: bool = False
    """True if blocks wait for one another, so that all must run at once."""


class Driver:
    def limits(self, device: torch.device) -> Limits:
        import cupy

        attributes = cupy.cuda.Device(device.index).attributes
        return Limits(attributes["MultiProcessorCount"], attributes["MaxSharedMemoryPerBlockOptin"])

    def launch(
        self, kernel: Kernel, blocks: int, arguments: Sequence[int], device: torch.device
    ) -> None:
        """Each argument is an address or a count, and 64 bits wide."""
        import cupy

        with cupy.cuda.Device(device.index), _stream(torch.cuda.current_stream(device).cuda_stream):
            _load(kernel, device)(
                (blocks,),
                (kernel.threads,),
                tuple(map(np.int64, arguments)),
                shared_mem=kernel.shared_bytes,
            )


def _stream(handle: int) -> Any:
    import cupy

    return cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))


@functools.cache
def _load(kernel: Kernel, device: torch.device) -> Any:
    """Cached by device too, since the allowance of shared memory is set for the current one."""
    import cupy

    loaded = cupy.RawKernel(
        kernel.source, kernel.name, COMPILER_OPTIONS, enable_cooperative_groups=kernel.cooperative
    )
    if kernel.shared_bytes:
        loaded.max_dynamic_shared_size_bytes = kernel.shared_bytes
    return loaded
