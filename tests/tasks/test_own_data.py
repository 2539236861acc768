"""Runs on a user's own files."""

import json
import os
import tomllib
from pathlib import Path

import numpy as np
import pytest
import torch

import neurobench_temporal as ntb
from neurobench_temporal.runs.config.grid import expand
from neurobench_temporal.runs.train.evaluation import evaluate
from neurobench_temporal.runs.train.runner import prepare
from ntb_tasks.own_data import OwnData

QUICK = "--jobs 0 --backend torch --epochs 1 --set hidden=8"


def write(path, count=30, seed=0):
    """Series of 3 to 9 steps that rise or fall."""
    random = np.random.default_rng(seed)
    rows = [
        ",".join(map(str, np.sort(random.normal(size=3 + n % 7))[:: (1, -1)[n % 2]]))
        + (":up", ":down")[n % 2]
        for n in range(count)
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(["@data", *rows]))
    return path


@pytest.fixture
def ucr():
    folder = Path(os.environ.get("NTB_DATA_DIR", "missing")).resolve() / "ucr"
    if not folder.is_dir():
        pytest.skip("put GunPoint and BasicMotions of the UCR archive in NTB_DATA_DIR/ucr")
    return folder


def test_a_runs_config_repeats_it_from_another_folder(cli, tmp_path, monkeypatch):
    write(tmp_path / "lab" / "slopes.ts")
    first = json.loads(cli(f"run --task lab/slopes.ts {QUICK} --json").stdout)
    assert first["data"]["class_names"] == ["down", "up"]
    (config,) = tmp_path.glob("runs/lab-slopes-ts-lif-*/config.toml")
    assert tomllib.loads(config.read_text())["options"]["own-data"]["dataset"] == "lab/slopes.ts"
    monkeypatch.chdir(config.parent)
    again = json.loads(cli("run --config config.toml --json").stdout)
    assert all(again[key] == first[key] for key in ("config", "data", "test", "energy"))


def test_runs_on_different_files_are_told_apart(cli, tmp_path):
    names = ["a/data.ts", "b/data.ts", "b/[red]b&_=1+1.ts"]
    for seed, name in enumerate(names):
        write(tmp_path / name, seed=seed)
    result = cli(f"run {QUICK}", *(f"--task={name}" for name in names))
    assert all(f"{name} lif seed 0" in result.stdout for name in names)
    assert sorted(ntb.load_results(tmp_path).task) == sorted(names)


def test_special_characters_in_a_dataset_name_are_shown_literally(cli, tmp_path):
    name = "<b>&_=1+1"
    result = cli(f"run {QUICK} --task {write(tmp_path / 'a.ts')} --set dataset={name}")
    assert f"{name} lif seed 0" in result.stdout
    assert ntb.load_results(tmp_path).task.tolist() == [name]
    assert len(list(tmp_path.glob("runs/b-1-1-lif-seed-0-*"))) == 1


def test_an_edited_file_is_trained_afresh(tmp_path):
    def run(seed):
        path = write(tmp_path / "a.ts", seed=seed)
        return ntb.run(path, out=tmp_path, epochs=1, hidden=8, backend="torch", progress=False)

    assert run(0).folder == run(0).folder != run(1).folder


@pytest.mark.parametrize(
    ("count", "batch_size", "epochs"), [(30, 10, 300), (300, 16, 50), (5_000, 100, 20)]
)
def test_default_batch_size_and_epochs_follow_the_number_of_samples(
    cli, tmp_path, count, batch_size, epochs
):
    path = write(tmp_path / "a.ts", count)
    shown = json.loads(cli(f"run --plugin lif --dry-run --json --task {path}").stdout)
    assert (shown["config"]["batch_size"], shown["config"]["epochs"]) == (batch_size, epochs)
    assert "for these data" in shown["origins"]["epochs"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task missing.csv", "no file or folder"),
        ("--task a.xlsx", "own-data reads .ts"),
        ("--task empty", "No task reads"),
        ("--task own-data", "--task PATH"),
        ("--task binary-ading", "Did you mean 'binary-adding'"),
        ("--task a.ts --set steps=5", "steps applies to .h5"),
        ("--task binary-adding --set folds=2", "folds does not apply"),
        ("--task a.ts --set fold=2", "needs at least that many folds"),
        ("--task broken.ts", "broken.ts, line 2"),
    ],
)
def test_a_bad_path_or_option_gives_a_message_and_no_run_folder(cli, tmp_path, flags, message):
    write(tmp_path / "a.ts")
    (tmp_path / "a.xlsx").touch()
    (tmp_path / "empty").mkdir()
    (tmp_path / "broken.ts").write_text("@data\n1,?,2:a")
    result = cli(f"run {flags}")
    assert result.exit_code == 2
    assert message in result.stderr
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("plugins", "keys"),
    [
        (["adlif"], {}),
        (["adlif"], {"backend": "torch", "recurrent": True, "readout": "last"}),
        (["lif"], {"rate_penalty": 0.1}),
        (["lif", "tebn"], {"backend": "torch", "readout": "sum"}),
    ],
)
def test_padding_never_changes_a_result(tmp_path, plugins, keys):
    (cell,) = expand(
        [write(tmp_path / "a.ts")], plugins, {"hidden": (16, 16), "threshold": 0.05, **keys}
    ).cells

    def after_one_step(filler):
        trainer = prepare(cell, None)
        network = trainer.network.train()
        batch = next(trainer.data.train.batches(5))
        inputs = batch.inputs.clone()
        if filler:
            inputs = torch.cat([inputs, inputs])[: trainer.data.steps]
            assert len(inputs) > len(batch.inputs)
            inputs[torch.arange(len(inputs))[:, None] >= batch.lengths] = filler
        loss, _ = network.backward(batch._replace(inputs=inputs))
        # Alone, a sample has no padding at all.
        score = evaluate(network, trainer.data.test, 100 if filler else 1)
        rates = [activity.output.rate for activity in score.activities]
        assert all(rates)
        gradients = [parameter.grad for parameter in network.parameters()]
        return loss, gradients, network.state_dict(), score.metric, score.loss, rates

    torch.testing.assert_close(after_one_step(1000.0), after_one_step(None), atol=1e-5, rtol=1e-4)


def test_a_stored_run_refuses_its_edited_file(tmp_path):
    path = write(tmp_path / "a.ts")
    result = ntb.run(path, out=tmp_path, epochs=1, hidden=8, backend="torch", progress=False)
    model = ntb.load_model(result.folder)
    assert len(model.load_data().test) == 6
    header, *rows = path.read_text().split("\n")
    path.write_text("\n".join([header, *rows[::-1]]))
    with pytest.raises(ntb.UserError, match="could now hold training samples"):
        model.load_data()


def test_folds_are_ordinary_runs_with_one_mean(cli, tmp_path):
    path = write(tmp_path / "a.ts")
    shown = cli(f"run {QUICK} --task {path} --set folds=2")
    assert shown.stderr.count("Read ") == shown.stdout.count("the mean of 2 folds") == 1
    result = ntb.run(path, folds=2, epochs=1, hidden=8, backend="torch", progress=False)
    assert sorted(fold.folder for fold in result.folds) == sorted(Path("runs").glob("*-fold-*"))
    assert result.test == pytest.approx(np.mean([fold.test for fold in result.folds]))
    assert len(ntb.load_model(result.folds[1].folder).load_data().test) == 15


def test_what_is_read_is_shown_once_without_training(cli, tmp_path):
    path = write(tmp_path / "a.ts")
    shown = cli(f"data {path}").stdout
    assert "30 recordings of 3 to 9 steps" in shown and "class down" in shown
    assert cli(f"run --dry-run --seeds 2 --task {path}").stdout.count(shown) == 1
    described = json.loads(cli(f"data {path} --json --set test_size=4").stdout)
    assert described["summary"]["parts"]["test"]["classes"] == [2, 2]
    path.write_text("@data\n1,?,2:a")
    assert cli(f"run --dry-run --task {path}").exit_code == cli(f"data {path}").exit_code == 2
    assert not (tmp_path / "runs").exists()


def test_an_archives_variants_are_passed_over(tmp_path):
    for seed, name in enumerate(["A_TRAIN", "A_TEST", "A_eq_TRAIN", "A_eq_TEST"]):
        write(tmp_path / f"{name}.ts", count=30 - seed, seed=seed)
    assert len(OwnData(path=str(tmp_path)).load(tmp_path).test) == 29


def test_gunpoint_is_the_same_in_both_formats(ucr):
    first, second = (
        OwnData(path=str(ucr / "GunPoint" / name)).load(ucr).describe()
        for name in ("GunPoint_TRAIN.ts", "GunPoint_TEST.tsv")
    )
    assert first["hash"] == second["hash"]
    assert first["sizes"] == {"train": 40, "valid": 10, "test": 150}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["GunPoint", "BasicMotions"])
def test_the_defaults_learn_a_small_set(ucr, tmp_path, name):
    assert ntb.run(ucr / name, "adlif", out=tmp_path, progress=False).test >= 85
