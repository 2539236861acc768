"""A layer's kernels against the plain loop."""

import copy
import random

import pytest
import torch
from strangers import STRANGERS, Branched
from twins import assert_layer_twins, assert_same, coarsen_weights, layer_outcome, random_call

import neurobench_temporal as ntb

NEURONS = ["lif", "alif", "tclif", "lmh"]


@pytest.mark.parametrize(
    ("recurrent", "in_features"),
    [(True, 5), *(pytest.param(False, n, marks=pytest.mark.slow) for n in (None, 74))],
)
@pytest.mark.parametrize("neuron", STRANGERS)
def test_a_third_party_neuron_matches_the_plain_loop(neuron, recurrent, in_features):
    layer = ntb.spiking_layer(neuron, 37, recurrent=recurrent, in_features=in_features)
    outcome = assert_layer_twins(layer, steps=11)
    assert outcome["spikes"].any()
    assert outcome["grad.x"].any()


def test_a_current_with_branches_gets_its_whole_gradient():
    assert assert_layer_twins(ntb.spiking_layer(Branched, 37), steps=11)["grad.x"].any()


@pytest.mark.parametrize("seed", range(24))
def test_layers_of_random_shapes_match_the_plain_loop(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    layer = ntb.spiking_layer(
        NEURONS[seed % len(NEURONS)],
        draw.choice([1, 3, 16, 37, 65, 113, 300]),
        in_features=draw.choice([1, 2, 63, 64, 130, 270]),
        recurrent=draw.random() < 0.5,
        threshold=draw.uniform(0.1, 1.0),
        surrogate_width=draw.uniform(0.2, 1.0),
    )
    assert_layer_twins(layer, steps=draw.choice([1, 2, 17, 63, 66]), batch=draw.choice([1, 3, 11]))


@pytest.mark.parametrize("backend", ["torch", "numba"])
def test_a_split_sequence_equals_the_whole(backend):
    layer = ntb.spiking_layer("tclif", 21, in_features=4, recurrent=True, backend=backend)
    coarsen_weights(layer)
    x, state = random_call(layer, 30, 3)
    assert_same(layer_outcome(layer, x, state, cuts=(1, 18)), layer_outcome(layer, x, state))


@pytest.mark.parametrize("threads", [1, 2, 3])
def test_gradients_repeat_bit_for_bit(threads, request):
    before = torch.get_num_threads()
    request.addfinalizer(lambda: torch.set_num_threads(before))
    torch.set_num_threads(threads)
    layer = ntb.spiking_layer("lmh", 40, in_features=9, recurrent=True, backend="numba")
    x, state = random_call(layer, 30, 13)
    assert_same(layer_outcome(layer, x, state), layer_outcome(layer, x, state), tolerance=0)
    assert torch.get_num_threads() == threads


def test_a_changed_option_takes_effect_without_new_code():
    from ntb_backends.numba_cpu import NumbaCpu

    layer = ntb.spiking_layer("lif", 8, backend="numba")
    x, source = torch.rand(9, 2, 8), NumbaCpu().source(layer)
    assert layer(x)[0].any()
    layer.neuron.threshold = 50.0
    assert not layer(x)[0].any()
    assert NumbaCpu().source(ntb.spiking_layer("lif", 99, decay=1, threshold=2)) == source


def test_a_layer_is_an_ordinary_module(tmp_path):
    layer = ntb.spiking_layer("tclif", 8, in_features=3, recurrent=True)
    x = 3 * torch.rand(9, 2, 3)
    with torch.inference_mode():
        spikes, state = layer(x)
    assert state.t == 9
    torch.save(layer, tmp_path / "layer.pt")
    for twin in (copy.deepcopy(layer), torch.load(tmp_path / "layer.pt", weights_only=False)):
        assert torch.equal(twin(x)[0], spikes)
    layer.input.requires_grad_(False)
    layer(x)[0].sum().backward()
    assert layer.input.weight.grad is None
    assert layer.neuron.coupling_logit.grad.any()


def test_changing_a_weight_before_the_backward_pass_is_an_error():
    layer = ntb.spiking_layer("lif", 8, in_features=3, backend="numba")
    spikes, _ = layer(torch.rand(4, 2, 3))
    with torch.no_grad():
        layer.input.weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        spikes.sum().backward()


def test_kernels_leave_denormals_alone_for_the_caller():
    ntb.spiking_layer("lif", 8, backend="numba")(torch.rand(4, 2, 8))
    assert torch.tensor(1e-30) * 1e-10 > 0


@pytest.mark.parametrize(
    ("x", "state", "message"),
    [
        (torch.rand(8), None, r"\[steps, batch, 8\]"),
        (torch.rand(4, 2, 7), None, r"found torch.float32 of shape \[4, 2, 7\]"),
        (torch.rand(0, 2, 8), None, "Expected"),
        (torch.ones(4, 2, 8, dtype=torch.int64), None, "Expected floats"),
        (torch.rand(4, 2, 8), {"v": torch.zeros(3, 8)}, r"needs \[2, 8\]"),
        (torch.rand(4, 2, 8), {"u": torch.zeros(2, 8)}, "Unknown state variable 'u'"),
    ],
)
def test_bad_input_is_refused(x, state, message):
    with pytest.raises(ntb.UserError, match=message):
        ntb.spiking_layer("lif", 8)(x, state)
