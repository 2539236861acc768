"""Each objective's loss, metrics and chance, against values that are worked out another way."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from objectives import OBJECTIVES, SCALING, STEPS, Sums, unlabelled
from sklearn import metrics
from torch.nn import functional
from twins import coarse

import neurobench_temporal as ntb
from neurobench_temporal.base.digits import score_text
from neurobench_temporal.checking.plans import plan_fault
from neurobench_temporal.runs.config.assembly import load_task
from neurobench_temporal.runs.config.grid import expand
from neurobench_temporal.runs.train.chance import chance_scores
from neurobench_temporal.runs.train.runner import prepare


def trainer_for(*plugins, task=Sums, **settings):
    return prepare(expand([task], plugins, {"threshold": 0.2, **settings}).cells[0], None)


def run(out, task=Sums, **settings):
    return ntb.run(task, out=out, progress=False, threshold=0.2, backend="torch", **settings)


@pytest.mark.parametrize(("each_step", "rule"), [(False, "stbp"), (True, "sltt")])
@pytest.mark.parametrize("objective", OBJECTIVES[:3])
def test_every_plan_gives_the_plain_loss_and_gradients(objective, each_step, rule):
    weights = "none" if objective == "regress" else "balanced"
    trainer = trainer_for(rule, objective=objective, each_step=each_step, class_weights=weights)
    batch = next(trainer.data.train.batches(6))
    batch = ntb.Batch(coarse(batch.inputs), batch.targets, torch.tensor([12, 3, 7, 12, 1, 9]))
    if each_step:
        batch.targets[5:10] = unlabelled(batch.targets)  # A whole chunk.
    else:
        assert (trainer.plan().body, trainer.plan().loss) == ("stack", "task")
    fault, plans = plan_fault(trainer.network, batch, trainer.rule)
    assert (fault, plans >= 2) == (None, True)


def test_declared_classes_keep_the_fused_and_the_chunked_loss():
    assert trainer_for().plan().loss == "fused"
    trainer = trainer_for(each_step=True)
    assert trainer.plan().loss == "fused"
    trainer.network.switched_off = frozenset(["stack"])
    assert trainer.plan().loss == "chunks"


@pytest.mark.parametrize("rule", [{}, {"update_every_step": False}, {"update_every_step": True}])
@pytest.mark.parametrize("objective", OBJECTIVES[:3])
def test_a_batch_without_labels_gives_no_loss_and_no_gradient(objective, rule):
    trainer = trainer_for("sltt" if rule else "stbp", objective=objective, each_step=True, **rule)
    batch = next(trainer.data.train.batches(4))
    batch.targets.fill_(unlabelled(batch.targets))
    loss, _ = trainer.rule.train_step(trainer.network, batch, None, lambda: None)
    assert loss == 0
    assert all((p.grad == 0).all() for p in trainer.network.parameters())


def outputs_and_targets(result):
    """The stored model's test outputs, and the test and training targets, where labelled."""
    model = ntb.load_model(result.folder, Sums, backend="torch")
    data = load_task(model.settings, None)[1]
    batch = next(data.test.batches(100))
    outputs, targets, _ = model.network.predict(batch)
    train = data.train.targets.flatten(0, int(model.network.task.per_step))

    def known(values):
        return (values.isfinite() & (values != ntb.UNLABELLED)).reshape(len(values), -1).all(1)

    kept = outputs[known(targets)], targets[known(targets)], train[known(train)]
    return [values.double().numpy() for values in kept]


def test_class_scores_chance_and_confusion_are_scikit_learns(tmp_path):
    result = run(tmp_path, each_step=True)
    outputs, truth, train = outputs_and_targets(result)
    majority = np.full(len(truth), np.bincount(train.astype(int)).argmax())
    for found, said in ((result.metrics, outputs.argmax(1)), (result.chance_metrics, majority)):
        expected = {
            "accuracy": metrics.accuracy_score(truth, said),
            "balanced_accuracy": metrics.balanced_accuracy_score(truth, said),
            "macro_f1": metrics.f1_score(truth, said, average="macro"),
        }
        assert found == pytest.approx({name: 100 * value for name, value in expected.items()})
    assert (result.test, result.chance) == (
        result.metrics["accuracy"],
        result.chance_metrics["accuracy"],
    )
    counts = metrics.confusion_matrix(truth, outputs.argmax(1), labels=range(3))
    assert result.confusion["counts"] == counts.tolist()


def test_label_scores_are_scikit_learns(tmp_path):
    result = run(tmp_path, objective="multi-label", each_step=True)
    outputs, truth, _ = outputs_and_targets(result)
    assert result.metrics == pytest.approx(
        {
            "accuracy": 100 * metrics.accuracy_score(truth, outputs > 0),
            "label_accuracy": 100 - 100 * metrics.hamming_loss(truth, outputs > 0),
            "macro_f1": 100 * metrics.f1_score(truth, outputs > 0, average="macro"),
        }
    )
    always = metrics.f1_score(truth, np.ones_like(truth), average="macro")
    assert result.chance_metrics["macro_f1"] == pytest.approx(100 * always)
    assert result.chance == pytest.approx(100 * (truth == 0).all(1).mean())


def value_scores(truth, said):
    scaled = [np.broadcast_to(v, truth.shape).reshape(-1, 2) for v in (truth, said)]
    units = [values * SCALING[1] + SCALING[0] for values in scaled]
    return {
        "rmse": math.sqrt(metrics.mean_squared_error(*units)),
        "mae": metrics.mean_absolute_error(*units),
        "r2": metrics.r2_score(*units),
        "scaled_mse": metrics.mean_squared_error(*scaled),
        "scaled_mae": metrics.mean_absolute_error(*scaled),
    }


def test_real_values_are_scored_in_their_units_beside_the_training_mean_and_median(tmp_path):
    result = run(tmp_path, objective="regress", each_step=True)
    outputs, truth, train = outputs_and_targets(result)
    assert (result.metric, result.higher_is_better) == ("rmse", False)
    assert result.metrics == pytest.approx(value_scores(truth, outputs), rel=1e-5)
    by_median = value_scores(truth, np.quantile(train, 0.5, 0, method="lower"))
    expected = value_scores(truth, train.mean(0)) | {k: by_median[k] for k in ("mae", "scaled_mae")}
    assert result.chance_metrics == pytest.approx(expected, rel=1e-4)
    for grid, column in zip(result.against_truth, (truth * SCALING[1] + SCALING[0]).T, strict=True):
        expected = np.histogram(column, len(grid["counts"]), grid["range"])[0]
        assert np.sum(grid["counts"], 1).tolist() == expected.tolist()


def test_a_forecast_stands_beside_repeating_the_last_value(tmp_path):
    result = run(tmp_path, objective="forecast")
    test = trainer_for(objective="forecast").data.test
    last = test.inputs[:, -1].double().numpy() * (10, 0.002) + (1, 100)
    said = np.tile((last[:, ::-1] - SCALING[0]) / SCALING[1], 6)
    expected = value_scores(test.targets.double().numpy(), said)
    assert result.last_value_metrics == pytest.approx(expected)


def test_select_by_chooses_the_epoch_and_the_score(tmp_path):
    result = run(tmp_path, objective="regress", select_by="r2", epochs=4)
    history = np.genfromtxt(result.folder / "history.csv", delimiter=",", names=True)
    assert (result.metric, result.higher_is_better) == ("r2", True)
    assert result.best_epoch == history["valid"].argmax() + 1
    outputs, truth, _ = outputs_and_targets(result)
    assert result.test == pytest.approx(value_scores(truth, outputs)["r2"], abs=1e-5)
    assert result.chance == result.chance_metrics["r2"] <= 0


def test_balanced_weights_are_those_of_the_training_split():
    trainer = trainer_for(class_weights="balanced")
    train = trainer.data.train.targets
    logits, weights = torch.randn(48, 3), 48 / (3 * train.bincount())
    expected = functional.cross_entropy(logits, train, weights)
    assert trainer.network.task.loss(logits, train) == pytest.approx(float(expected))


def test_a_loaded_model_has_its_objective_without_the_data(tmp_path, monkeypatch):
    result = run(tmp_path, objective="regress", each_step=True, epochs=1)
    monkeypatch.delattr(Sums, "split")
    model = ntb.load_model(result.folder, Sums)
    assert (model.network.task.per_step, model.network.task.metric) == (True, "rmse")
    assert model.network(torch.zeros(5, 3, 2))[0].shape == (5, 3, 2)


class OwnErrors(Sums):
    """Declares no target, and reads its real values with a loss and a score of its own."""

    name = "own-errors"
    metric, higher_is_better = "squares", False
    objective = "forecast"

    def load(self, data_dir):
        return dataclasses.replace(super().load(data_dir), target=None)

    def loss(self, logits, targets):
        return self.score(logits, targets).mean()

    def score(self, logits, targets):
        return (logits - targets).square().mean(1)

    def metric_from(self, mean_score):
        return mean_score


def test_a_tasks_own_score_stands_beside_the_constant_that_its_loss_prefers(tmp_path):
    result = run(tmp_path, OwnErrors, epochs=1)
    data = trainer_for(task=OwnErrors).data
    expected = (data.test.targets - data.train.targets.mean(0)).square().mean()
    assert (result.metrics, result.unit) == ({"squares": result.test}, "")
    assert result.chance == pytest.approx(float(expected), rel=1e-3)


def test_chance_of_a_perplexity_is_the_unigram_model_of_the_training_split():
    class Words(Sums):
        metric, higher_is_better = "perplexity", False

        def score(self, logits, targets):
            return functional.cross_entropy(logits, targets, reduction="none")

        def metric_from(self, mean_score):
            return math.exp(mean_score)

    train, test = (
        ntb.TensorSplit(torch.zeros(1, 4, 1), torch.tensor([words]), torch.tensor([length]))
        for words, length in (([0, 0, 0, 1], 4), ([1, 1, 0, 0], 3))
    )
    task = Words()
    task.adopt(ntb.Target("classify", ("a", "b"), per_step=True), 2)
    found = chance_scores(task, ntb.Data(train, test, test, 1, 2, 4), 8)
    assert found["perplexity"] == pytest.approx((4 * 4 * 4 / 3) ** (1 / 3))
    assert found["accuracy"] == pytest.approx(100 / 3)


def test_targets_get_an_axis_of_time_only_where_it_is_declared():
    inputs, targets = torch.zeros(5, STEPS, 1), torch.rand(5, STEPS)
    assert next(ntb.TensorSplit(inputs, targets[:, :3]).batches(5)).targets.shape == (5, 3)
    assert next(ntb.TensorSplit(inputs, targets).batches(5)).targets.shape == (STEPS, 5)
    forecast = trainer_for(objective="forecast").data.train
    assert next(forecast.batches(5)).targets.shape == (5, STEPS)


class NoLabels(Sums):
    name = "no-labels"

    def load(self, data_dir):
        data = super().load(data_dir)
        data.valid.targets.fill_(ntb.UNLABELLED)
        return data


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"select_by": "rmse"}, "Choose from: accuracy, balanced_accuracy, macro_f1"),
        ({"objective": "regress", "class_weights": "balanced"}, "needs classes"),
        ({"objective": "regress", "label_smoothing": 0.1}, "needs classes"),
        ({"task": OwnErrors, "class_weights": "balanced"}, "a loss of its own"),
        ({"each_step": True, "readout": "last"}, "readout does not apply"),
        ({"task": NoLabels}, "Nothing in the validation split has a label"),
    ],
)
def test_what_does_not_suit_the_objective_is_refused_without_a_folder(settings, message, tmp_path):
    with pytest.raises(ntb.UserError, match=message):
        run(tmp_path, **settings)
    assert not list(tmp_path.iterdir())


def test_scores_of_any_size_keep_their_digits():
    values = (97.254, 0.004123, -0.3861, 0, 12345.678, 3.1e-9)
    assert [*map(score_text, values)] == [
        "97.25",
        "0.00412",
        "-0.386",
        "0.00",
        "12,345.68",
        "3.1e-09",
    ]
    assert score_text(0.004, like=97.25, sign="+") == "+0.00"


@pytest.mark.parametrize("objective", OBJECTIVES[:3])
def test_a_task_with_unlabelled_steps_passes_its_checks(objective):
    found = ntb.checks(Sums, objective=objective, each_step=True)
    assert len([check() for check in found]) == 4
