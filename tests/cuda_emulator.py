"""The `cupy` backend without a GPU: the CPU runs each kernel, and NVRTC, if present, checks it."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch

from neurobench_temporal.layers import backend_choice as dispatch
from neurobench_temporal.plugin.registry import installed
from ntb_backends.cupy_cuda import CupyCuda
from ntb_backends.cupy_cuda.driver import COMPILER_OPTIONS, Driver, Limits

H100 = Limits(multiprocessors=132, shared_bytes=232_448)
FAULTS = ["", "a barrier that not all reach", "deadlock", "shared overrun", "not cooperative"]
HEADER = Path(__file__).with_suffix(".h")


@functools.cache
def find_nvrtc():
    """Return the bindings of the compiler that CuPy uses, or None without PyTorch's CUDA build."""
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # The bindings load the library on first use.
    except (ImportError, RuntimeError):
        return None
    return nvrtc


@functools.cache
def compile_with_nvrtc(source, architecture="sm_90"):
    """Assert that NVRTC compiles `source` to machine code."""
    nvrtc = find_nvrtc()
    options = [o.encode() for o in (*COMPILER_OPTIONS, f"--gpu-architecture={architecture}")]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(program)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log.decode()


@functools.cache
def compile_for_cpu(source, name, count):
    words = ", ".join(f"Word{{arguments[{k}]}}" for k in range(count))
    caller = f"static void call_kernel() {{ {name}({words}); }}"
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/kernel.so"
        flags = ["-std=c++17", "-O0", "-ffp-contract=off", "-shared", "-fPIC", "-x", "c++", "-"]
        command = ["g++", "-include", HEADER, *flags, "-o", library]
        subprocess.run(command, input=source + caller, text=True, check=True)
        return ctypes.CDLL(library)


class EmulatedDriver(Driver):
    def __init__(self, limits, reverse):
        self.device_limits, self.reverse, self.launched = limits, reverse, []
        self.rewrite = lambda source: source

    def limits(self, device):
        return self.device_limits

    def launch(self, kernel, blocks, arguments, device):
        assert 0 < kernel.threads <= 1024
        assert kernel.shared_bytes <= self.device_limits.shared_bytes
        assert not kernel.cooperative or blocks <= self.device_limits.multiprocessors
        if find_nvrtc():
            compile_with_nvrtc(kernel.source)
        library = compile_for_cpu(self.rewrite(kernel.source), kernel.name, len(arguments))
        words = (ctypes.c_int64 * len(arguments))(*arguments)
        geometry = (blocks, kernel.threads, kernel.shared_bytes, kernel.cooperative)
        fault = library.launch(*geometry, self.reverse, words)
        assert not fault, FAULTS[fault]
        self.launched.append((kernel, blocks))


def emulate(monkeypatch, limits=H100, reverse=False):
    """Make `cupy` take CPU tensors, and return its driver."""
    if shutil.which("g++") is None:
        pytest.skip("the CUDA emulator needs g++")

    class Emulated(CupyCuda):
        name = "cupy"
        device_type = "cpu"
        driver = EmulatedDriver(limits, reverse)

        def unavailable(self):
            return None

    monkeypatch.setitem(installed().components, "cupy", Emulated)
    for name in ("_automatic", "candidates", "_say_once"):
        monkeypatch.setattr(dispatch, name, functools.cache(getattr(dispatch, name).__wrapped__))
    # So that an element which a kernel forgets fails the test.
    empty = torch.Tensor.new_empty
    monkeypatch.setattr(torch.Tensor, "new_empty", lambda *a, **k: empty(*a, **k).fill_(torch.nan))
    return Emulated.driver
