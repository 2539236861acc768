import numpy as np
import pytest
import torch
from places import TESTS
from scipy.io import loadmat

import neurobench_temporal as ntb
from neurobench_temporal.runs.config.grid import expand
from neurobench_temporal.runs.train.evaluation import evaluate
from neurobench_temporal.runs.train.runner import prepare
from ntb_tasks.ecg import Heartbeats


@pytest.fixture
def qtdb(real_data):
    if not (real_data / "qtdb").is_dir():
        pytest.skip("run `ntb data ecg`")
    return real_data


def test_the_whole_files_have_their_published_counts(qtdb):
    data = Heartbeats(steps=1301, valid_size=31).load(qtdb)
    assert [len(split) for split in (data.train, data.valid, data.test)] == [587, 31, 141]
    assert (data.features, data.classes, data.steps, data.caveat) == (4, 6, 1301, "")
    inputs, targets = data.test.inputs, data.test.targets
    assert inputs[:, -1].min() == -1
    assert inputs[:, :-1].unique().tolist() == [0, 1]
    assert targets.flatten().bincount().max() / targets.numel() == pytest.approx(0.305, abs=5e-4)
    one_hot = torch.from_numpy(loadmat(qtdb / "qtdb/QTDB_test.mat")["y"])
    has_label = one_hot.any(-1).bool()
    assert 1 - has_label.float().mean() == pytest.approx(0.104, abs=5e-4)
    assert not targets[~has_label].any()
    assert one_hot.gather(2, targets[..., None])[has_label].all()


def test_a_run_scores_only_the_chosen_steps(qtdb, tmp_path):
    settings = {"steps": 20, "first_scored": 10, "backend": "torch", "hidden": 4}
    result = ntb.run("ecg", out=tmp_path, data_dir=qtdb, epochs=1, **settings)
    assert result["data"]["sizes"] == {"train": 557, "valid": 61, "test": 141}
    assert torch.tensor(result["confusion"]["counts"]).sum() == 141 * 10


def test_some_step_must_be_scored(tmp_path):
    with pytest.raises(ntb.UserError, match="leaves none of the 1,300 steps"):
        Heartbeats(first_scored=1300).load(tmp_path)


@pytest.mark.parametrize("backend", ["numba", pytest.param("torch", marks=pytest.mark.slow)])
def test_the_released_brf_network_scores_its_stored_accuracy(qtdb, backend):
    keys = {"hidden": (36,), "recurrent": True, "backend": backend, "recipe": "common"}
    keys |= {"readout_filter": "learned-tau", "readout_bias": "none"}
    trainer = prepare(expand(["ecg"], ["brf"], keys).cells[0], qtdb)
    stored_as = {
        "body.layers.0.input.weight": "input.weight",
        "body.layers.0.recurrent.weight": "recurrent.weight",
        "body.layers.0.neuron.frequency": "frequency",
        "body.layers.0.neuron.damping": "damping",
        "decoder.weight": "readout.weight",
        "readout_filter.tau": "readout.tau",
    }
    with np.load(TESTS / "vectors" / "trained" / "brf_ecg.npz") as released:
        weights = {ours: torch.tensor(released[f"param.{key}"]) for ours, key in stored_as.items()}
        accuracy = 100 * float(released["accuracy"])
    trainer.network.load_state_dict(weights)
    found = evaluate(trainer.network, trainer.data.test, 141).metric
    assert found == pytest.approx(accuracy, abs=0.2)
