"""The generated CUDA against the plain loop: on an emulator, and on a GPU if there is one."""

import copy
import sys

import pytest
import torch
from compiler.test_operators import OPERATORS
from cuda_emulator import H100, compile_with_nvrtc, emulate, find_nvrtc
from layers.test_combinations import ALL_PAIRS, EACH_METHOD, build
from strangers import STRANGERS, neuron_with
from twins import assert_layer_twins, assert_same, layer_outcome, random_call, tiny_trainer

import neurobench_temporal as ntb
from neurobench_temporal.energy import estimate_energy
from neurobench_temporal.layers import backend_choice as dispatch
from neurobench_temporal.plugin.registry import installed
from ntb_backends.cupy_cuda import CupyCuda
from ntb_backends.cupy_cuda.driver import Limits
from ntb_backends.cupy_cuda.geometry import choose_geometry

SMALL_GPU = Limits(multiprocessors=7, shared_bytes=4_000)
TINY_GPU = Limits(multiprocessors=2, shared_bytes=3_000)


@pytest.fixture(params=["emulated", pytest.param("gpu", marks=pytest.mark.gpu)])
def on_cupy(request, monkeypatch):
    """The arguments that make `assert_layer_twins` compare this backend."""
    if request.param == "emulated":
        emulate(monkeypatch)
    return {"backend": "cupy", "device": "cuda" if request.param == "gpu" else "cpu"}


@pytest.mark.parametrize(
    "methods",
    [
        pytest.param(
            c, id="-".join(map(str, c)), marks=[] if c in EACH_METHOD else pytest.mark.slow
        )
        for c in dict.fromkeys([*EACH_METHOD, *ALL_PAIRS])
    ],
)
def test_each_method_matches_the_plain_loop(methods, on_cupy):
    layer, _ = build(*methods)
    assert assert_layer_twins(layer, 16, 3, **on_cupy)["grad.input.weight"].any()


@pytest.mark.parametrize(("recurrent", "in_features"), [(False, None), (True, 5)])
@pytest.mark.parametrize("neuron", STRANGERS)
def test_a_third_party_neuron_matches_the_plain_loop(neuron, recurrent, in_features, on_cupy):
    layer = ntb.spiking_layer(neuron, 37, recurrent=recurrent, in_features=in_features)
    assert assert_layer_twins(layer, 6, 5, **on_cupy)["spikes"].any()


class Mixing(ntb.Neuron):
    """Its state and, without a reset, the gradient of its spikes are products and no more."""

    name = "mixing"

    def build(self):
        self.mix = torch.nn.Linear(self.size, self.size, bias=False)

    def initial_state(self, batch):
        return {"v": 0.0}

    def step(self, current, state):
        return self.spike(state.v + current - 0.3), ntb.State(v=self.mix(state.v + current))


@pytest.mark.parametrize("size", [9, 200])
def test_a_state_that_is_a_bare_matrix_product_matches_the_plain_loop(size, on_cupy):
    layer = ntb.spiking_layer(Mixing, size, in_features=3, recurrent=True)
    assert assert_layer_twins(layer, 3, 3, **on_cupy)["grad.v"].any()


@pytest.mark.slow
def test_combined_operators_match_the_plain_loop(on_cupy):
    def everything(x, v):
        bounded = x.clamp(-torch.inf, torch.inf)
        return sum(function(bounded, v) for function in OPERATORS.values()) / len(OPERATORS)

    assert_layer_twins(ntb.spiking_layer(neuron_with(everything), 21), 3, **on_cupy)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("neuron", "size", "limits", "cooperative", "on_chip"),
    [
        ("lif", 128, H100, False, True),
        ("lif", 45, SMALL_GPU, True, True),
        ("lif", 67, TINY_GPU, True, False),
        ("ltc", 17, SMALL_GPU, True, True),
    ],
)
def test_each_block_layout_matches_the_plain_loop(
    neuron, size, limits, cooperative, on_chip, reverse, monkeypatch
):
    driver = emulate(monkeypatch, limits, reverse)
    layer = ntb.spiking_layer(neuron, size, in_features=3, recurrent=True)
    assert_layer_twins(layer, 4, 19, "cupy")
    forward = driver.launched[0][0]
    assert (forward.cooperative, "ON_CHIP = true" in forward.source) == (cooperative, on_chip)


@pytest.mark.parametrize("size", [256, 1100])
def test_layers_as_wide_as_the_papers_match_the_plain_loop(size, on_cupy):
    layer = ntb.spiking_layer("lif", size, in_features=3, recurrent=True)
    assert assert_layer_twins(layer, 3, 5, **on_cupy)["grad.recurrent.weight"].any()


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 20, 251, 1300])
@pytest.mark.parametrize(
    ("neuron", "size"), [("lif", 128), ("adlif", 256), ("lif", 1100), ("ltc", 150), ("lif", 3000)]
)
def test_the_layout_for_each_batch_size_matches_the_plain_loop(neuron, size, batch):
    layer = ntb.spiking_layer(neuron, size, in_features=3, recurrent=True, backend="cupy")
    assert ntb.disagreement(layer, "cupy", "cuda", steps=4, batch=batch) is None


@pytest.mark.parametrize("steps", [1, 7, 8, 16, 17, 35])
def test_lengths_around_the_unroll_factor_match_the_plain_loop(steps, on_cupy):
    assert_layer_twins(ntb.spiking_layer("lif", 9), steps, 2, **on_cupy)


@pytest.mark.parametrize("width", [1, 128, 400, 1100, 4096, 30_000])
def test_every_width_fits_in_shared_memory(width):
    geometry = choose_geometry(((width, width),), 20, H100)
    assert geometry.shared_bytes <= H100.shared_bytes
    assert geometry.on_chip == (width <= 1100)
    assert geometry.parts == 1 or geometry.blocks(10_000, H100) <= H100.multiprocessors


@pytest.mark.parametrize("recurrent", [False, True])
def test_the_time_loop_is_one_launch_each_way(recurrent, monkeypatch):
    driver = emulate(monkeypatch)
    layer = ntb.spiking_layer("lif", 128, in_features=3, recurrent=recurrent, backend="cupy")
    layer(torch.rand(9, 2, 3))[0].sum().backward()
    assert [kernel.name for kernel, _ in driver.launched] == ["forward_0", "backward_0"]
    assert layer.input.weight.grad.any()
    for kernel, _ in driver.launched if find_nvrtc() else ():
        compile_with_nvrtc(kernel.source, "sm_75")


def test_a_split_sequence_equals_the_whole(on_cupy):
    layer = ntb.spiking_layer(STRANGERS[0], 37, in_features=5, recurrent=True)
    assert_layer_twins(layer, 1, 1, **on_cupy)
    x, state = random_call(layer, 9, 3, on_cupy["device"])
    whole = layer_outcome(layer, x, state)
    layer.backend = "cupy"
    assert_same(layer_outcome(layer, x, state, cuts=(1, 4)), whole)


@pytest.mark.parametrize(
    ("removed", "limits"),
    [
        ("while (atomicAdd(arrivals, 0u) < expected) {}", SMALL_GPU),
        ("__syncthreads();  // The sums are complete.", H100),
    ],
)
def test_the_emulator_notices_a_missing_barrier(removed, limits, monkeypatch):
    driver = emulate(monkeypatch, limits)
    driver.rewrite = lambda source: source.replace(removed, "")
    layer = ntb.spiking_layer("lif", 45, in_features=3, recurrent=True)
    assert "differs by" in ntb.disagreement(layer, "cupy")


def test_auto_tries_a_kernel_once_and_leaves_no_trace(monkeypatch):
    driver = emulate(monkeypatch)
    layer = ntb.spiking_layer("lif", 45, in_features=3, recurrent=True)
    x, weights, random = (
        torch.rand(4, 2, 3),
        copy.deepcopy(layer.state_dict()),
        torch.get_rng_state(),
    )
    with torch.inference_mode():
        layer(x)
        layer(x)
    assert layer.backend_used == "cupy"
    assert [k.name for k, _ in driver.launched] == ["forward_0", "backward_0", *["forward_0"] * 2]
    assert_same(layer.state_dict(), weights, tolerance=0)
    assert torch.equal(torch.get_rng_state(), random)


def test_a_trial_adds_to_neither_the_energy_nor_the_rate_penalty(monkeypatch):
    trainer = tiny_trainer(["lif"], hidden=(9, 7), threshold=0.1, rate_penalty=1.0)
    network, test = trainer.network, trainer.data.test

    def penalized_layers():
        with network.penalties(torch.ones(12, 3)) as penalties:
            network(torch.ones(12, 3, 2))
        return len(penalties)

    for measure in (lambda: estimate_energy(network, test)["nj_per_step"], penalized_layers):
        driver = emulate(monkeypatch)
        assert measure() == measure()
        assert any(kernel.name == "backward_0" for kernel, _ in driver.launched)


@pytest.mark.parametrize("fault", [(" * x", " + x"), ("extern", "?")])
def test_auto_does_not_trust_a_faulty_kernel(fault, monkeypatch):
    driver = emulate(monkeypatch)
    driver.rewrite = lambda source: source.replace(*fault)
    layer = ntb.spiking_layer("lif", 9)
    x = torch.rand(4, 2, 9)
    layer(x)
    assert layer.backend_used == "numba"
    assert "failed a trial" in dispatch.candidates("cupy")[0].refusal(layer, x)


def test_a_gpu_without_cupy_says_once_how_to_get_it(monkeypatch, caplog):
    emulate(monkeypatch)
    emulated = installed().components["cupy"]
    monkeypatch.setattr(emulated, "unavailable", CupyCuda.unavailable)
    monkeypatch.setattr(installed().components["numba"], "device_type", "other")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setitem(sys.modules, "cupy", None)
    for neuron in ("lif", "plif"):
        ntb.spiking_layer(neuron, 9)(torch.rand(4, 2, 9))
    assert len(caplog.messages) == 1
    assert 'pip install "cupy-cuda12x>=14.2"' in caplog.messages[0]
