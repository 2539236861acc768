"""What the vectors do not show of `seadlif`, `brf`, `cuba` and the relatives of `adlif`."""

import math

import pytest
import torch
from twins import assert_layer_twins, assert_same, tiny_trainer

import neurobench_temporal as ntb

RADLIF = {"threshold": 1, "coupling_range": (-1, 1), "input_bias": False, "state_init": "uniform"}


@pytest.mark.parametrize(
    ("neuron", "surrogate"),
    [("seadlif", "exponential"), ("brf", "double-gaussian"), ("cuba", "superspike")],
)
def test_a_neuron_brings_its_surrogate_unless_another_is_chosen(neuron, surrogate):
    def names(*plugins):
        layers = tiny_trainer(plugins, hidden=(4,)).network.spiking_layers().values()
        return [layer.surrogate.name for layer in layers]

    assert names(neuron) == [ntb.spiking_layer(neuron, 4).surrogate.name] == [surrogate]
    assert names(neuron, "rectangle") == ["rectangle"]
    assert ntb.spiking_layer(neuron, 4, surrogate="rectangle").surrogate.name == "rectangle"


@pytest.mark.parametrize("name", ["exponential", "double-gaussian", "superspike", "arctan"])
def test_the_width_stretches_a_surrogate_and_keeps_its_peak(name):
    narrow, wide = (
        ntb.spiking_layer("lif", 1, surrogate=name, surrogate_width=width).surrogate
        for width in (1, 2)
    )
    z = torch.linspace(-2, 2, 41)
    torch.testing.assert_close(wide.derivative(2 * z), narrow.derivative(z))


@pytest.mark.parametrize(
    ("neuron", "options", "limit", "biases"),
    [
        ("seadlif", {}, 1 / 8, ["input"]),
        ("brf", {}, math.sqrt(6 / (64 + 2 * 100)), []),
        ("silif", {}, math.sqrt(6 / (64 + 100)), []),
        ("csilif", {}, 1 / 8, []),
        ("adlif", {}, 1 / 8, ["input"]),
        ("adlif", {"weight_init": "xavier", "input_bias": False}, math.sqrt(6 / 164), []),
        ("cuba", {"form": "soft"}, 1 / 8, ["input", "recurrent"]),
    ],
)
def test_synapses_start_as_published(neuron, options, limit, biases):
    layer = ntb.spiking_layer(neuron, 100, in_features=64, recurrent=True, **options)
    assert layer.input.weight.abs().max().item() == pytest.approx(limit, rel=0.01)
    assert [n for n in ("input", "recurrent") if getattr(layer, n).bias is not None] == biases


def test_delayed_cuba_starts_with_small_normal_weights_and_no_biases():
    layer = ntb.spiking_layer("cuba", 100, in_features=64, recurrent=True, form="delayed")
    deviations = {name: p.std().item() for name, p in layer.named_parameters()}
    assert deviations == pytest.approx({"input.weight": 0.025, "recurrent.weight": 0.02}, rel=0.05)


def test_seadlif_clips_its_stored_parameters_and_they_can_return():
    layer = ntb.spiking_layer("seadlif", 16, backend="torch")
    neuron = layer.neuron
    optimizer = torch.optim.SGD(layer.parameters(), lr=1e9)
    ntb.call_after_update(optimizer, layer)
    x = 8 * torch.rand(30, 2, 16)
    for _ in range(2):
        optimizer.zero_grad()
        layer(x)[1].adapt.sum().backward()
        assert all(parameter.grad.any() for parameter in layer.parameters())
        optimizer.step()
        positions = [neuron.mem_position, neuron.adapt_position, neuron.coupling, neuron.jump / 2]
        assert torch.cat(positions).unique().tolist() == [0, 1]


@pytest.mark.parametrize(("frequency", "damping"), [(101, 1), (-1e30, 1e30), (5, 250), (98, 60)])
def test_brf_is_stable_where_its_published_form_is_not(frequency, damping):
    def largest(**options):
        layer = ntb.spiking_layer("brf", 1, backend="torch", **options)
        layer.neuron.frequency.data.fill_(frequency)
        layer.neuron.damping.data.fill_(damping)
        with torch.no_grad():
            return layer(300 * torch.randn(300, 1, 1))[1].v.abs().max()

    assert largest() < 300
    assert not largest(bounded=False) < 1e6


@pytest.mark.parametrize("neuron", ["adlif", "silif", "csilif"])
def test_the_first_state_is_random_only_on_request(neuron):
    assert not any(v.any() for v in ntb.spiking_layer(neuron, 50).initial_state(40).values())
    layer = ntb.spiking_layer(neuron, 50, state_init="uniform").eval()
    first, second = layer.initial_state(40), layer.initial_state(40)
    for name, value in first.items():
        assert 0 <= value.min() < 0.01 and 0.99 < value.max() < 1
        assert not torch.equal(value, second[name])


@pytest.mark.slow
def test_radlif_runs_fused_from_its_random_state():
    layer = ntb.spiking_layer("adlif", 13, in_features=5, recurrent=True, **RADLIF)
    assert_layer_twins(layer)
    x, states = torch.randn(9, 3, 5), []
    for layer.backend in ("numba", "torch"):
        torch.manual_seed(1)
        states.append(layer(x)[1])
    assert_same(*states)


@pytest.mark.parametrize(
    ("neuron", "options", "message"),
    [
        ("seadlif", {"tau_mem_range": (0, 5)}, "must be positive"),
        ("brf", {"frequency_range": (15, 101)}, "above 100"),
        ("csilif", {"dt_max": 0.001}, "greater than or equal to 0.01"),
    ],
)
def test_a_range_without_meaning_is_refused(neuron, options, message):
    with pytest.raises(ntb.UserError, match=message):
        ntb.spiking_layer(neuron, 4, **options)


def test_adlif_learns_a_coupling_and_a_jump_that_start_on_their_bounds():
    layer = ntb.spiking_layer("adlif", 8, in_features=3, zero_init=True, backend="torch")
    layer(4 * torch.randn(30, 5, 3))[0].sum().backward()
    assert layer.neuron.coupling.grad.any()
    assert layer.neuron.jump.grad.any()
