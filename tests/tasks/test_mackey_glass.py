import pytest
import torch

import neurobench_temporal as ntb
from neurobench_temporal.plugin.registry import installed
from neurobench_temporal.runs.config.grid import expand
from neurobench_temporal.runs.train.chance import chance_scores
from neurobench_temporal.runs.train.evaluation import evaluate
from neurobench_temporal.runs.train.runner import prepare
from ntb_tasks.mackey_glass import VALID_START, MackeyGlass, series

SMALL = {"steps": 6, "train_size": 2, "hidden": 8, "backend": "torch"}


def small_trainer(plugins, **settings):
    return prepare(expand(["mackey-glass"], plugins, SMALL | settings).cells[0], None)


def loaded(fold=None):
    task = MackeyGlass(train_size=1)
    task.fold = fold
    data = task.load(None)
    task.adopt(data.target, data.classes)
    return task, data


def in_units(values, data):
    (shift,), (scale,) = data.scaling
    return (values.flatten().double() * scale + shift).numpy()


def test_the_series_meets_neurobenchs_values():
    official = [1.266777730, 1.303400783, 0.437432880, 1.128432816, 1.139472375]
    assert series(17)[[0, 1, 10, 100, 400]] == pytest.approx(official, abs=1e-8)


@pytest.mark.parametrize(("fold", "start"), [(None, 0), ((2, 30), 37), ((30, 30), 1087)])
def test_a_repeat_learns_750_steps_and_is_scored_on_the_next_750(fold, start):
    (task, data), s = loaded(fold), series(17)[start : start + 1501]
    assert in_units(data.train.inputs, data) == pytest.approx(s[:750], abs=1e-6)
    assert in_units(data.train.targets, data) == pytest.approx(s[1:751], abs=1e-6)
    given = data.test.inputs[:, : task.given_steps()]
    assert in_units(given, data) == pytest.approx(s[:751], abs=1e-6)
    scored = data.test.targets[~data.test.targets.isnan()]
    assert in_units(scored, data) == pytest.approx(s[751:], abs=1e-6)
    assert start + 1501 <= VALID_START
    assert in_units(data.valid.inputs, data) == pytest.approx(series(17)[VALID_START:-1], abs=1e-6)


def test_smape_of_the_mean_of_copying_and_of_nan():
    task, data = loaded()
    assert chance_scores(task, data.declaring(True), 1)["smape"] == pytest.approx(21.7, abs=0.5)
    inputs, targets = data.test.inputs[0, 750:], data.test.targets[0, 750:]
    assert task.metric_from(task.score(inputs, targets).mean()) == pytest.approx(8.6, abs=0.3)
    assert task.metric_from(task.score(inputs * torch.nan, targets).mean()) == 200


def assert_predicts_from_its_own_outputs(plugins, **settings):
    trainer = small_trainer(plugins, **settings)
    network, batch = trainer.network.eval(), next(trainer.data.test.batches(1))
    hidden_truth = batch.inputs.clone()
    hidden_truth[7:] = torch.nan
    with torch.no_grad():
        said = network.predict(batch._replace(inputs=hidden_truth))[0][:, None]
        in_one_call = network(torch.cat([batch.inputs[:7], said[6:-1]]))[0]
    torch.testing.assert_close(said, in_one_call)


@pytest.mark.parametrize("plugin", ["lif", "adlif", "celif", "spsn", "lstm", "tcn", "delta"])
def test_a_held_out_sequence_continues_from_the_networks_outputs(plugin):
    assert_predicts_from_its_own_outputs([plugin], readout_decay=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("neuron", installed().of_kind("neuron"))
def test_every_neuron_continues_from_its_own_outputs(neuron):
    assert_predicts_from_its_own_outputs([neuron])


def test_training_is_given_the_true_values_and_scoring_is_not():
    trainer = small_trainer(["lstm"])
    network, test = trainer.network, trainer.data.test
    batch = next(test.batches(1))
    forced = network.task.loss(network(batch.inputs)[0][:, 0], batch.targets[:, 0]).item()
    assert network.backward(batch)[0].item() == pytest.approx(forced, rel=1e-6)
    assert evaluate(network, test, 1).loss != pytest.approx(forced, rel=1e-4)


def test_folds_are_the_repeats(tmp_path):
    result = ntb.run("mackey-glass", "lstm", out=tmp_path, epochs=1, folds=2, **SMALL)
    first, second = result["folds"]
    assert first["data"]["hash"] != second["data"]["hash"]
    assert result["metric"] == "smape"
    assert result.test == pytest.approx((first["test"] + second["test"]) / 2)
    with pytest.raises(ntb.UserError, match="mackey-glass has 30"):
        ntb.run("mackey-glass", "lstm", out=tmp_path, folds=31, **SMALL)


def test_outputs_that_cannot_be_inputs_are_refused(tmp_path):
    class Mismatched(ntb.Task):
        name = "mismatched"
        per_step = True

        def given_steps(self):
            return 2

        def load(self, data_dir):
            split = ntb.TensorSplit(torch.rand(4, 5, 3), torch.zeros(4, 5).long())
            return ntb.Data(split, split, split, features=3, classes=2, steps=5)

    with pytest.raises(ntb.UserError, match="has given_steps"):
        ntb.run(Mismatched, "lstm", out=tmp_path / "runs")
    assert not (tmp_path / "runs").exists()
