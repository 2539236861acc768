import pytest
import torch
from strangers import Ternary
from twins import TINY, tiny_trainer

import neurobench_temporal as ntb
from neurobench_temporal.energy import estimate_energy
from neurobench_temporal.runs.evaluation import evaluate


def energy_of(network, split, batch_size=7):
    return estimate_energy(network, evaluate(network, split, batch_size).activities, len(split))


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize(("level", "input_macs", "input_acs"), [(1.0, 0, 3), (0.5, 6, 0)])
def test_a_network_counted_by_hand(backend, level, input_macs, input_acs):
    network = tiny_trainer(["lif"], hidden=(3, 4), recurrent=True, backend=backend).network
    first, second = network.body.layers
    with torch.no_grad():
        first.input.bias.copy_(torch.tensor([9.0, 9.0, -9.0]))
        second.input.bias.copy_(torch.tensor([9.0, -9.0, -9.0, -9.0]))
    inputs = torch.tensor([level, 0.0]).expand(10, 20, 2)

    energy = energy_of(network, ntb.TensorSplit(inputs, torch.zeros(10, dtype=torch.int64)))

    # Two spikes a step leave the first layer and one the second; the readout reads 1 step of 20.
    expected = [(input_macs + 3, input_acs + 2 * 3), (4, 2 * 4), (0, 10 / 20)]
    for row, counts in zip(energy["layers"], expected, strict=True):
        assert (row["macs"], row["acs"]) == pytest.approx(counts)
    per_step = sum(4.6 * macs + 0.9 * acs for macs, acs in expected) / 1000
    assert energy["nj_per_step"] == pytest.approx(per_step)
    assert energy["nj_per_sample"] == pytest.approx(20 * per_step)
    assert energy["uncounted"] == []


def test_the_batch_size_does_not_matter():
    trainer = tiny_trainer(["tclif"], hidden=(20, 20))
    split = trainer.data.test
    assert energy_of(trainer.network, split, 1) == energy_of(trainer.network, split, 30)


def test_real_valued_spikes_cost_macs_and_unknown_work_is_reported(tmp_path):
    result = ntb.run("binary-adding", Ternary, out=tmp_path, epochs=1, hidden=(18, 9), **TINY)
    assert result.energy["layers"][1]["parts"]["input"] == {"macs": 18 * 9, "acs": 0}
    assert "ternary does not define `operations`" in result.energy["uncounted"][0]
