"""The CPU kernels' own functions, against float64."""

import ctypes
import math

import pytest
import torch
from twins import assert_layer_twins

import neurobench_temporal as ntb
from ntb_backends.numba_cpu import NumbaCpu
from ntb_backends.numba_cpu.vector_math import VECTORISED, in_place

EDGES = [0.0, 1.0, math.inf, math.nan, 3.4e38, 1e-37, 88.7, 88.8, 86.9, 1 - 2**-24, 25_000, 25_001]


@pytest.mark.parametrize("op", VECTORISED)
def test_a_function_is_within_four_units_in_the_last_place(op):
    zeros_of_waves = torch.arange(16_000) * math.pi / 2
    x = torch.cat([torch.logspace(-37, 38, 20_000), 90 * torch.rand(20_012), zeros_of_waves])
    x = torch.cat([x, torch.tensor(EDGES), torch.rand(20_000)])
    x = torch.cat([x, -x])
    found, expected = x.clone(), getattr(torch, op)(x.double()).float()
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64)
    signature(in_place(op).address)(found.data_ptr(), len(found))
    # Near a far zero of a wave, the error is that of reducing the angle.
    least = 1e-11 * x.abs().clamp(max=1).nan_to_num() if op in ("sin", "cos") else 2e-38
    is_close = (found - expected).abs() <= 4 * 2**-23 * expected.abs() + least
    is_same = (found == expected) | (found.isnan() & expected.isnan())
    assert x[~(is_same | is_close & expected.isfinite())].tolist() == []


def neuron_with(substeps):
    class Substeps(ntb.Neuron):
        name = "substeps"

        def initial_state(self, batch):
            return {"v": 0.0, "w": 0.0}

        def step(self, current, state):
            v, w = state.v, state.w
            for _ in range(substeps):
                w = w + 0.25 * (torch.sigmoid(v) - w)
                v = v + 0.25 * (current - v * w)
            return self.spike(v - 0.5), ntb.State(v=v, w=w)

    return ntb.spiking_layer(Substeps, 19, in_features=3)


def test_a_chain_of_functions_equals_the_plain_loop_in_code_that_grows_linearly():
    short, long = (len(NumbaCpu().source(neuron_with(n)).splitlines()) for n in (4, 16))
    assert long < 5 * short
    assert_layer_twins(neuron_with(3), steps=9, batch=3)
