"""The probe on files whose answers are known, and the runs that it plans for them."""

import numpy as np
import pandas
import pytest
import torch

import neurobench_temporal as ntb
from neurobench_temporal.data.shuffled import ShuffledSteps
from neurobench_temporal.probing.plan import plan
from neurobench_temporal.probing.reference import plan_reference

SAMPLES, STEPS = 400, 40
EACH = np.arange(SAMPLES)


def order(x, labels, random):
    """The class is which of two events comes first. A constant cue is right 70 % of the time."""
    x[EACH, random.integers(0, 5, SAMPLES), labels] += 2
    x[EACH, random.integers(STEPS - 5, STEPS, SAMPLES), 1 - labels] += 2
    x[:, :, 2] += np.where(random.random(SAMPLES) < 0.7, 1, -1)[:, None] * (2 * labels[:, None] - 1)


def static(x, labels, random):
    """Every step shows the class."""
    x[:, :, 0] += 0.5 * labels[:, None]


def agreement(x, labels, random):
    """The class is whether two events, at any two steps, have the same sign."""
    signs = random.choice([-1, 1], SAMPLES)
    first, second = np.array([random.choice(STEPS, 2, replace=False) for _ in EACH]).T
    x[EACH, first, 0] += 2 * signs
    x[EACH, second, 1] += 2 * signs * (2 * labels - 1)


def write(folder, add_signal):
    random, labels = np.random.default_rng(0), EACH % 2
    x = random.normal(0, 0.1, (SAMPLES, STEPS, 3))
    add_signal(x, labels, random)
    table = pandas.DataFrame(x.reshape(-1, 3).round(3), columns=["a", "b", "c"])
    table.assign(
        sample=EACH.repeat(STEPS), step=np.tile(range(STEPS), SAMPLES), label=labels.repeat(STEPS)
    ).to_csv(path := folder / f"{add_signal.__name__}.csv", index=False)
    return path


@pytest.mark.slow
@pytest.mark.parametrize(
    ("signal", "expected"),
    [(order, (True, True)), (static, (False, False)), (agreement, (True, False))],
)
def test_the_reference_finds_the_known_answers(tmp_path, signal, expected):
    report = ntb.probe(write(tmp_path, signal), out=tmp_path, jobs=0, progress=False)
    assert (report.needs_memory, report.needs_order) == expected, report.reference


def test_the_rules_keep_the_papers_network_and_the_reference_its_own_recipe(tmp_path):
    path = write(tmp_path, static)
    cells = plan([path], [], {})
    assert cells[0].config()["plugins"] == ["mlp", "lif", "rectangle", "stbp"]
    assert (cells[0].keys.hidden, cells[0].keys.encoder) == ((128, 128), "none")

    default = plan_reference(cells, None)
    keys = {"lr": 1, "hidden": 4, "readout_decay": 0.9, "encoder": "delta"}
    other = plan_reference(plan([path], ["alif"], keys), None)
    assert [cell.config() for cell in other.cells] == [cell.config() for cell in default.cells]
    assert [(c.keys.shuffle_steps, c.keys.recurrent, c.keys.seed) for c in default.cells] == [
        (*form, seed) for form in ((False, True), (True, True), (False, False)) for seed in range(3)
    ]
    short = plan_reference(plan([path], [], {"epochs": 2}), None)
    assert (default.is_cut_short, short.is_cut_short, short.cells[0].keys.epochs) == (
        False,
        True,
        2,
    )


def test_shuffling_keeps_each_samples_steps_with_their_targets_and_its_padding_last():
    steps, lengths = torch.arange(20).expand(6, 20), torch.tensor([20, 20, 12, 9, 1, 20])
    split = ntb.TensorSplit(steps[..., None], steps, lengths, per_step=True)
    shuffled = ShuffledSteps(split, per_step=True)
    (batch,), (again,) = shuffled.batches(6), shuffled.batches(6)
    assert batch.inputs[..., 0].tolist() == batch.targets.tolist() == again.targets.tolist()
    for taken, length in zip(batch.targets.T.tolist(), lengths.tolist(), strict=True):
        assert sorted(taken[:length]) + taken[length:] == list(range(20))
    assert len({tuple(taken) for taken in batch.targets.T.tolist()}) == 6
    epochs = [next(shuffled.batches(6, torch.Generator().manual_seed(n))) for n in (2, 4)]
    assert not {*map(tuple, epochs[0].targets.T.tolist())} >= {
        *map(tuple, epochs[1].targets.T.tolist())
    }
    assert shuffled.digest() != split.digest()


@pytest.mark.slow
def test_the_reference_takes_real_values_at_each_step_and_folds(tmp_path):
    x = np.random.default_rng(0).normal(size=(30, 6))
    steps = {"sample": np.arange(30).repeat(6), "step": np.tile(range(6), 30)}
    table = pandas.DataFrame(steps | {"x": x.ravel(), "total": x.cumsum(1).ravel()})
    table.to_csv(path := tmp_path / "sums.csv", index=False)
    keys = {"objective": "regress", "label_column": "total", "folds": 2, "epochs": 1, "hidden": 4}
    report = ntb.probe(path, seeds=2, out=tmp_path, jobs=0, progress=False, backend="torch", **keys)
    reference = report.reference
    assert (report.per_step, reference["config"]["input_noise"]) == (True, 0)
    assert [len(runs) for runs in reference["runs"].values()] == [4, 4, 4]
    assert all(found["uncertainty"] > 0 for found in reference["comparisons"])
