import subprocess
import sys

import filelock
import pytest
import torch
from commands import checkpoint, history, numbers
from places import TESTS
from twins import TINY, TINY_FLAGS, tiny_trainer

import neurobench_temporal as ntb
from neurobench_temporal.runs.train.evaluation import evaluate
from neurobench_temporal.runs.train.optimization import learning_rate

STORED_RUNS = TESTS / "stored_runs"


def run(out, plugins=("tclif",), **settings):
    return ntb.run("binary-adding", plugins, out=out, progress=False, **TINY | settings)


def test_lmh_learns_binary_adding(tmp_path):
    result = run(tmp_path, ["lmh"], epochs=6, train_size=4000, test_size=500, lr=0.005)
    assert result.test > 40


def test_the_epoch_is_chosen_on_validation(tmp_path):
    result = run(tmp_path, epochs=8, lr=0.02)
    rows = history(result.folder)
    best = max(rows, key=lambda row: row["valid"])
    assert (result.best_epoch, result.test) == (best["epoch"], best["test"])
    assert result.test_best == max(row["test"] for row in rows)
    trainer = tiny_trainer(["tclif"], backend="torch")
    trainer.network.load_state_dict(checkpoint(result.folder)["model"])
    assert evaluate(trainer.network, trainer.data.valid, 30).loss == pytest.approx(
        best["valid_loss"], 1e-3
    )


def test_the_config_repeats_the_run_and_nothing_is_overwritten(tmp_path):
    first = run(tmp_path / "a", ["lmh", "sigmoid"], epochs=2, recurrent=True, seed=3, hidden=(9, 7))
    written = {path: path.stat().st_mtime_ns for path in first.folder.iterdir()}
    config = first.folder / "config.toml"
    assert ntb.run(config=config, out=tmp_path / "a") == first
    assert {path: path.stat().st_mtime_ns for path in first.folder.iterdir()} == written
    assert history(ntb.run(config=config, out=tmp_path / "b").folder) == history(first.folder)
    assert history(ntb.run(config=config, out=tmp_path / "b", seed=4).folder) != history(
        first.folder
    )
    table = ntb.load_results(tmp_path)
    assert sorted(table["seed"]) == [3, 3, 4]
    assert set(table["neuron"]) == {"lmh"}


def test_a_run_restores_the_callers_random_state(tmp_path):
    before = torch.get_rng_state()
    run(tmp_path, epochs=1)
    assert torch.equal(torch.get_rng_state(), before)


def test_killed_run_resumes_and_matches_an_uninterrupted_one(tmp_path):
    command = [sys.executable, "-m", "neurobench_temporal", "run", "--plugin", "lmh", "--recurrent"]
    command += [*TINY_FLAGS.split(), "--epochs", "60", "--out", str(tmp_path / "broken")]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("epoch 3/") for line in process.stderr)
        process.kill()
    (broken,) = (tmp_path / "broken").iterdir()
    assert not (broken / "result.json").exists()

    resumed = subprocess.run(command, capture_output=True, text=True, check=True)

    assert "resuming after epoch" in resumed.stderr
    unbroken = run(tmp_path / "unbroken", ["lmh"], epochs=60, recurrent=True).folder
    assert history(broken) == history(unbroken)
    for weights in ("model", "last_model"):
        found, expected = checkpoint(broken)[weights], checkpoint(unbroken)[weights]
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_locked_folder_is_refused(tmp_path):
    folder = run(tmp_path, epochs=1).folder
    (folder / "result.json").unlink()
    with filelock.FileLock(folder / ".lock"), pytest.raises(ntb.RunError, match="Another process"):
        run(tmp_path, epochs=1)


@pytest.mark.parametrize("damage", ["cut short", "one bit of a weight"])
def test_a_damaged_checkpoint_is_set_aside_and_the_run_starts_again(tmp_path, damage):
    folder = run(tmp_path, epochs=2).folder
    expected = numbers(tmp_path)
    stored = bytearray((folder / "checkpoint.pt").read_bytes())
    if damage == "cut short":
        del stored[100:]
    else:
        stored[stored.index(checkpoint(folder)["model"]["decoder.weight"].numpy().tobytes())] ^= 1
    (folder / "result.json").unlink()
    (folder / "checkpoint.pt").write_bytes(stored)
    run(tmp_path, epochs=2)
    assert numbers(tmp_path) == expected
    assert (folder / "checkpoint.damaged").read_bytes() == stored


class DivergesInEpochTwo(ntb.LearningRule):
    name = "diverges"

    def start_epoch(self, epoch, epochs):
        self.scale = torch.inf if epoch == 1 else 1.0

    def train_step(self, network, batch, state, update):
        return super().train_step(
            network, batch._replace(inputs=batch.inputs * self.scale), state, update
        )


def test_a_diverged_run_says_where_and_keeps_the_last_good_epoch(tmp_path):
    with pytest.raises(ntb.RunError, match=r"not finite in epoch 2, batch 1\..* Epoch 1 is kept"):
        run(tmp_path, ["tclif", DivergesInEpochTwo], epochs=3)
    (folder,) = tmp_path.iterdir()
    assert all(value.isfinite().all() for value in checkpoint(folder)["last_model"].values())


def test_step_and_cosine_schedules_give_the_expected_rates():
    keys = tiny_trainer([], lr=1, epochs=40).keys
    assert [learning_rate(keys, done) for done in (9, 10, 25)] == pytest.approx([1, 0.8, 0.64])
    assert learning_rate(keys.model_copy(update={"schedule": "cosine"}), 20) == pytest.approx(0.5)


def test_gradients_are_clipped():
    trainer = tiny_trainer([], optimizer="sgd", lr=1, grad_clip=0.01)
    before = torch.nn.utils.parameters_to_vector(trainer.parameters).detach()
    next(trainer.train_steps(torch.Generator()))
    moved = torch.nn.utils.parameters_to_vector(trainer.parameters).detach() - before
    assert float(moved.norm()) == pytest.approx(0.01, rel=1e-2)


def test_a_stored_run_of_format_1_still_opens(tmp_path):
    folder = STORED_RUNS / "format-1"
    (row,) = ntb.load_results(folder).to_dict("records")
    assert (row["neuron"], row["hidden"], row["epochs"]) == ("tclif", (6, 5), 2)
    trainer = tiny_trainer(["tclif"], hidden=(6, 5), recurrent=True)
    trainer.restore(checkpoint(folder))
    loss = evaluate(trainer.network, trainer.data.valid, 30).loss
    assert loss == pytest.approx(history(folder)[-1]["valid_loss"], rel=1e-3)
    assert ntb.run(config=folder / "config.toml", out=tmp_path).parameters == row["parameters"]
