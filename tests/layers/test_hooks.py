"""Hooks and a user's own synapse modules act on every backend."""

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from twins import assert_layer_twins, assert_same, coarse, coarsen_weights, gradients

import neurobench_temporal as ntb


class Halved(nn.Linear):
    def forward(self, x):
        return super().forward(x) / 2


class Doubled(nn.Module):
    def forward(self, weight):
        return 2 * weight


def make(neuron="lif", **options):
    torch.manual_seed(0)
    layer = ntb.spiking_layer(neuron, 8, in_features=4, recurrent=True, threshold=0.2, **options)
    coarsen_weights(layer)
    return layer


def outcome(layer, backend):
    layer.backend = backend
    x = coarse(torch.rand(7, 3, 4, generator=torch.Generator().manual_seed(0))).requires_grad_()
    spikes, _ = layer(x)
    return {"spikes": spikes} | gradients(spikes.sum(), {"x": x, **dict(layer.named_parameters())})


@pytest.mark.parametrize("part", ["input", "recurrent"])
def test_a_synapse_module_with_its_own_forward_is_called_and_the_layer_stays_fused(part):
    layer, expected = make(), make()
    own = Halved(getattr(layer, part).in_features, 8)
    own.load_state_dict({k: 2 * v for k, v in getattr(layer, part).state_dict().items()})
    setattr(layer, part, own)
    assert torch.equal(outcome(layer, "numba")["spikes"], outcome(expected, "torch")["spikes"])
    assert_layer_twins(layer)


@pytest.mark.parametrize(
    ("part", "calls", "backend"),
    [("input", 1, "numba"), *((part, 7, "torch") for part in ("recurrent", "neuron", "surrogate"))],
)
def test_a_hook_that_is_added_later_fires_on_real_calls_only(part, calls, backend):
    layer, seen = make(), []
    before = outcome(layer, "auto")
    with getattr(layer, part).register_forward_hook(lambda *_: seen.append(part)):
        assert_same(outcome(layer, "auto"), before)
    assert (len(seen), layer.backend_used) == (calls, backend)
    outcome(layer, "auto")
    assert layer.backend_used == "numba"


def test_a_named_backend_refuses_a_hook_that_it_cannot_call():
    layer = make()
    layer.recurrent.register_full_backward_hook(lambda *_: None)
    with pytest.raises(ntb.UserError, match="`recurrent` has a hook"):
        outcome(layer, "numba")


@pytest.mark.parametrize(("neuron", "rule"), [("dhlif", "stbp"), ("lif", "eprop")])
@pytest.mark.parametrize("part", ["input", "recurrent"])
def test_masks_and_traces_still_act_on_hooked_synapses(part, neuron, rule):
    layer = make(neuron, rule=rule)
    getattr(layer, part).weight.data += 0.125  # Also where a mask rules it out.
    expected = outcome(layer, "torch")
    getattr(layer, part).register_forward_hook(lambda *_: None)
    assert_same(outcome(layer, "auto"), expected)


def test_synapses_that_a_mask_cannot_reach_are_refused():
    layer = make("dhlif")
    layer.input = nn.Sequential(nn.Linear(4, 3), nn.Linear(3, layer.width))
    with pytest.raises(ntb.UserError, match=r"must call torch\.nn\.functional\.linear once"):
        outcome(layer, "auto")


@pytest.mark.parametrize("part", ["input", "recurrent"])
def test_pruned_synapses_train_as_on_the_plain_loop(part):
    layer = make()
    prune.l1_unstructured(getattr(layer, part), "weight", 0.5)
    for _ in range(2):
        found = outcome(layer, "auto")
        assert_same(found, outcome(layer, "torch"))
        getattr(layer, part).weight_orig.data *= 2
    assert (
        found[f"grad.{part}.weight_orig"].count_nonzero()
        <= found[f"grad.{part}.weight_orig"].numel() / 2
    )


def test_parametrized_weights_stay_in_the_kernel():
    layer = make()
    for synapses in (layer.input, layer.recurrent):
        parametrize.register_parametrization(synapses, "weight", Doubled())
    assert layer.input_place == "loop"
    assert_layer_twins(layer)
