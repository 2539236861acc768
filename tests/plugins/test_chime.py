"""The neuron `chime`, and its recipes."""

import cmath
import math

import pytest
import torch
from twins import assert_network_twins, tiny_trainer

import neurobench_temporal as ntb
from neurobench_temporal.runs.config.assembly import build_network
from neurobench_temporal.runs.config.grid import expand


def plain_layer(size, **options):
    return ntb.spiking_layer("chime", size, backend="torch", **options)


def spikes_by_the_equations(neuron, n, currents):
    own = {name: value[..., n].tolist() for name, value in neuron.state_dict().items()}
    horizon = own["first_horizon"] * math.exp(own["log_horizon"])
    frequency = (own["first_turn"] + own["turn"]) / own["first_horizon"]
    projection = cmath.rect(
        own["first_gain"] * math.exp(own["log_gain"]), -own["first_phase"] - own["phase"]
    )
    factors = own.get("table", [1])
    z = recent = s = 0
    for t, current in enumerate(currents):
        gate = neuron.gate_limit / (1 + horizon * math.exp(-own["slope"] * current))
        z = (1 - gate) * cmath.rect(1, frequency) * z + gate * factors[t % len(factors)] * current
        recent = 0.8 * recent + 0.2 * s
        level = neuron.threshold + own["level"] + neuron.fatigue * recent
        s = float((projection * z).real + own["direct"] * current > level)
        yield s


@pytest.mark.parametrize("options", [{}, {"period": 7, "gate_limit": 0.5, "fatigue": 1}], ids=str)
def test_spikes_follow_the_documented_equations(options):
    layer = plain_layer(12, max_steps=30, **options).double()
    for parameter in layer.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    x = 2 * torch.randn(30, 1, 12, dtype=torch.float64)
    spikes = layer(x)[0][:, 0].T
    assert 0.05 < spikes.mean() < 0.95
    for n, found in enumerate(spikes.tolist()):
        assert found == list(spikes_by_the_equations(layer.neuron, n, x[:, 0, n].tolist()))


def test_fatigue_grades_the_rate_of_a_steady_input():
    def rates(fatigue):
        layer = plain_layer(1, longest_horizon=2, resonance=1e-9, fatigue=fatigue)
        layer.neuron.slope.data.zero_()
        currents = torch.tensor([0.2, 1.0, 1.7, 2.4, 4.0])
        return layer(currents.expand(200, 5)[..., None])[0][100:].mean((0, 2)).tolist()

    assert rates(0) == [0, 1, 1, 1, 1]
    graded = rates(2)
    assert 0 == graded[0] < graded[1] < graded[2] < graded[3] < graded[4] == 1


def test_only_the_first_layer_has_a_table():
    layers = tiny_trainer(["chime"], hidden=(5, 9), period=4).network.body.layers
    assert layers[0].neuron.table.shape == (4, 5)
    assert not hasattr(layers[1].neuron, "table")


def test_a_table_too_large_for_memory_is_refused():
    with pytest.raises(ntb.UserError, match="Lower period"):
        plain_layer(100, period=10**12)


@pytest.mark.slow
def test_the_kernels_agree_with_the_plain_loop_over_several_cycles():
    trainer = tiny_trainer(["chime"], hidden=(5, 9), period=5, weight_gain=1, readout="mean")
    outcome = assert_network_twins(trainer.network, next(trainer.data.train.batches(20)))
    assert outcome["body.layers.0.neuron.table"].all()


@pytest.mark.parametrize(
    ("task", "shape", "most"), [("ecg", (4, 6, 1301), 10_000), ("ps-mnist", (1, 10, 784), 150_000)]
)
def test_a_recipe_applies_unasked_and_keeps_to_its_budget(task, shape, most):
    (run,) = expand([task], ["chime"], {}).cells
    assert run.keys.recipe == "records"
    network = build_network(run, run.task.create(), ntb.Data(None, None, None, *shape))
    assert 0.8 * most < sum(parameter.numel() for parameter in network.parameters()) <= most
