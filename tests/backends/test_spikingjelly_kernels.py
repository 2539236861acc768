"""SpikingJelly's GPU kernels, as this backend sets them up, executed on the CPU."""

import contextlib
import ctypes
import functools
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from places import TESTS
from twins import assert_same, layer_outcome

import neurobench_temporal as ntb
from ntb_backends.spikingjelly_nodes import firing

nodes = pytest.importorskip("spikingjelly.activation_based.neuron")

# Blocks of one thread need no barrier.
CUDA_ON_CPU = """
#include <math.h>
#define __global__
#define __shared__
#define __syncthreads()
#define atomicAdd(total, value) (*(total) += (value))
struct Index { int x; } threadIdx{0}, blockDim{1}, blockIdx;
"""


class Array(np.ndarray):
    device = SimpleNamespace(id=-1)


@pytest.fixture
def launches(monkeypatch, tmp_path):
    """Replace CuPy by g++, and return the list of the kernels that were launched."""
    if hasattr(nodes, "FlexSN") or not shutil.which("g++"):
        pytest.skip("needs SpikingJelly 0.0.0.0.14 and g++")
    from spikingjelly import configure
    from spikingjelly.activation_based import base
    from spikingjelly.activation_based.auto_cuda import base as kernel_base
    from spikingjelly.activation_based.auto_cuda import neuron_kernel

    names = []

    @functools.cache
    def raw_kernel(source, name, options, backend):
        path = tmp_path / f"{len(names)}.so"
        command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", path]
        source = CUDA_ON_CPU + source.replace("#include <cuda_fp16.h>", "")
        subprocess.run(command, input=source, text=True, check=True)
        compiled = ctypes.CDLL(path)

        def launch(grid, block, arguments):
            names.append(name)
            pointers = [a.ctypes.data if isinstance(a, Array) else a for a in arguments]
            for index in range(*grid):
                ctypes.c_int.in_dll(compiled, "blockIdx").value = index
                compiled[name](*map(ctypes.c_void_p, pointers))

        return launch

    cupy = SimpleNamespace(
        ndarray=Array,
        asarray=lambda *args, **kwargs: np.asarray(*args, **kwargs).view(Array),
        ascontiguousarray=lambda array: array,
        RawKernel=raw_kernel,
    )
    utilities = SimpleNamespace(DeviceEnvironment=contextlib.nullcontext, cal_blocks=lambda n: n)
    for module in (base, kernel_base, neuron_kernel):
        monkeypatch.setattr(module, "cupy", cupy)
        monkeypatch.setattr(module, "cuda_utils", utilities, raising=False)
    monkeypatch.setattr(configure, "cuda_threads", 1)
    monkeypatch.setattr(firing, "_has_cupy_for", lambda x: True)
    return names


@pytest.mark.parametrize(
    ("neuron", "options"),
    [
        ("lif", {"threshold": 0.25}),
        ("lif", {"surrogate": "triangle", "surrogate_width": 0.7, "detach_reset": True}),
        ("plif", {"surrogate": "sigmoid", "surrogate_width": 0.7}),
    ],
)
def test_cupy_kernels_of_the_old_release_match_the_plain_loop(launches, neuron, options):
    layer = ntb.spiking_layer(neuron, 13, backend="spikingjelly", **options)
    # Quarters fall on the threshold, and on the edges of the rectangle.
    x = (torch.randint(-2, 5, (13, 3, 9)) / 4).permute(2, 1, 0).requires_grad_()
    state = {"v": (torch.randint(4, (3, 13)) / 4).requires_grad_()}
    found = layer_outcome(layer, x, state)
    assert {"FPTT" in name for name in launches} == {True, False}
    assert "int" not in vars(np)
    layer.backend = "torch"
    assert_same(found, layer_outcome(layer, x, state))


@pytest.mark.slow
def test_triton_kernels_of_flexsn_match_the_plain_loop():
    pytest.importorskip("triton")
    if not hasattr(nodes, "FlexSN"):
        pytest.skip("FlexSN needs SpikingJelly 2")
    subprocess.run([sys.executable, TESTS / "interpret_flexsn.py"], check=True)
