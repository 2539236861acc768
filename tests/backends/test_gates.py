"""Gradients that are computed only where a surrogate lets them pass."""

import ctypes
import random

import numpy as np
import pytest
import torch
from twins import assert_layer_twins, assert_network_twins, coarse, tiny_trainer

import neurobench_temporal as ntb
from neurobench_temporal import compiler
from ntb_backends.numba_cpu import products
from ntb_backends.numba_cpu.frames import pad_rows, panels
from ntb_backends.numba_cpu.gated import multiply_gated
from ntb_backends.numba_cpu.narrowed import scratch_floats
from ntb_plugins.neurons.lif import LIF


class Graded(LIF):
    """The gradient of its output also reaches the potential past the surrogate."""

    name = "graded"

    def step(self, current, state):
        spikes, state = super().step(current, state)
        return spikes + 0.5 * state.v, state


class Inhibited(LIF):
    """The gradient of its output passes to other neurons before any surrogate."""

    name = "inhibited"

    def step(self, current, state):
        spikes, state = super().step(current, state)
        return spikes - spikes.mean(-1, keepdim=True), state


@pytest.mark.parametrize(
    ("neuron", "surrogate", "has_gate"),
    [
        ("lif", "rectangle", True),
        ("seadlif", "triangle", True),
        ("lif", "sigmoid", False),
        (Graded, "rectangle", False),
        (Inhibited, "rectangle", False),
    ],
)
def test_a_gate_is_found_only_where_it_stops_the_whole_gradient(neuron, surrogate, has_gate):
    layer = ntb.spiking_layer(neuron, 5, in_features=3, recurrent=True, surrogate=surrogate)
    passes = compiler.compile_layer(layer, torch.device("cpu")).forward.passes
    assert any(getattr(step, "gate", None) for step in passes) == has_gate


def called(function, *arguments):
    words = [value.data_ptr() if torch.is_tensor(value) else value for value in arguments]
    ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * len(words))(function.address)(*words)


def poisoned(values):
    """Rows as they lie in the workspace, with NaN in their padding and after the last."""
    rows = torch.full((len(values) + 20, products.padded(values.shape[1])), torch.nan)
    rows[: len(values), : values.shape[1]] = values
    return rows


def gated_product(left, matrix, needed):
    """`needed` starts two rows before the product does."""
    (rows, inner), columns = left.shape, matrix.shape[1]
    gates = torch.from_numpy(np.append(np.packbits(needed, bitorder="little"), np.zeros(8, "u1")))
    out = poisoned(torch.full((rows, columns), torch.nan))
    scratch = torch.full((scratch_floats(inner, columns) + 99,), torch.nan)
    plain = poisoned(left), panels(matrix), rows, inner, columns, products.multiply.address
    called(multiply_gated, out, *plain, gates, 2, pad_rows(matrix.T), scratch)
    assert out[rows:].isnan().all() and scratch[-99:].isnan().all()
    return out[:rows, :columns]


@pytest.mark.parametrize(
    ("shape", "share"),
    [((137, 201, 63), 0.4), ((201, 300, 129), 0.1), ((130, 193, 515), 0.6), ((64, 256, 256), 0.5)],
)
def test_a_gated_product_leaves_out_the_columns_that_no_row_needs(shape, share):
    rows, inner, columns = shape
    left, matrix = coarse(torch.randn(rows, inner)), coarse(torch.randn(inner, columns))
    wanted = torch.rand(products.padded(columns)) < share
    needed = wanted & (torch.rand(rows + 2, len(wanted)) < 0.9)
    assert torch.equal(gated_product(left, matrix, needed), left @ matrix * wanted[:columns])


@pytest.mark.parametrize("seed", range(12))
def test_a_gated_product_is_exact_where_it_is_needed(seed):
    random.seed(seed)
    rows, inner, columns = random.choices([1, 9, 37, 64, 201], k=3)
    left, matrix = coarse(torch.randn(rows, inner)), coarse(torch.randn(inner, columns))
    needed = torch.rand(rows + 2, products.padded(columns)) < (0.05, 0.2, 0.9)[seed % 3]
    found = gated_product(left, matrix, needed)
    expected, needed = left @ matrix, needed[2:, :columns]
    assert torch.equal(found[needed], expected[needed])
    assert ((found == expected) | (found == 0)).all()
    if seed % 3 == 0 and min(inner, columns) > 9:
        assert not found[~needed].any()


@pytest.mark.parametrize("seed", range(12))
def test_a_weight_gradient_is_exact_whichever_factor_is_sparse(seed):
    random.seed(seed)
    rows, height, columns = random.choices([1, 9, 37, 129, 300], k=3) if seed else (37, 300, 300)
    left, right = (coarse(torch.randn(rows, width)) for width in (height, columns))
    sparse = (left, right)[seed % 2]
    sparse *= torch.rand_like(sparse) < 0.05
    total = torch.zeros(products.outer_floats(height, columns))
    called(products.add_outer, total, poisoned(left), poisoned(right), rows, height, columns)
    assert torch.equal(products.outer_total(total, 0, height, columns), left.T @ right)


def test_wide_layers_with_gates_equal_the_plain_loop():
    settings = {"recurrent": True, "surrogate_width": 0.25}
    network = tiny_trainer(["lif"], hidden=(203, 197, 211), readout="mean", **settings).network
    batch = ntb.Batch(coarse(torch.rand(75, 17, 2)), torch.randint(10, (17,)))
    assert assert_network_twins(network, batch)["body.layers.0.recurrent.weight"].any()
    assert_layer_twins(ntb.spiking_layer("lif", 203, in_features=5, **settings), steps=9, batch=3)


def test_tied_weights_are_gated_only_where_gates_exist():
    layer = ntb.spiking_layer("lif", 203, in_features=203, recurrent=True, surrogate_width=0.25)
    layer.input.weight = layer.recurrent.weight
    assert_layer_twins(layer, steps=9, batch=3)
