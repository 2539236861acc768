"""Compiles and launches kernels with CuPy. Memory and streams belong to PyTorch."""

import functools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

# Without fused multiply-adds, kernels round as PyTorch does and recompute values exactly.
COMPILER_OPTIONS = ("--std=c++17", "--fmad=false")


class Limits(NamedTuple):
    multiprocessors: int
    shared_bytes: int
    """The most shared memory that one block may use."""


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
        """Launch on PyTorch's current stream. Each argument is a 64-bit address or integer."""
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
    """Compile a kernel. `device` is in the cache key, as the shared memory limit is per device."""
    import cupy

    loaded = cupy.RawKernel(
        kernel.source, kernel.name, COMPILER_OPTIONS, enable_cooperative_groups=kernel.cooperative
    )
    if kernel.shared_bytes:
        loaded.max_dynamic_shared_size_bytes = kernel.shared_bytes
    return loaded
