import dataclasses
import json
import shlex
from pathlib import Path

import objectives
import pytest
from commands import SMALL_FLAGS, write_rule

import neurobench_temporal as ntb
from neurobench_temporal.plugin.component import Between
from neurobench_temporal.plugin.registry import installed
from neurobench_temporal.runs.config.grid import expand
from neurobench_temporal.runs.studies.search_space import space_of
from neurobench_temporal.runs.train.training import Trainer

pytest.importorskip("optuna", reason="needs the tune extra")

TUNE = f"tune {SMALL_FLAGS} --epochs 3 --jobs 0 --json --search lif.decay=0.1..1"


def trials(out="runs"):
    (path,) = Path(out).glob("*/trials.json")
    return json.loads(path.read_text())["trials"]


class Sealed(ntb.Split):
    def __len__(self):
        raise AssertionError("the test split was touched")

    batches = digest = None


def test_a_search_never_touches_the_test_split_and_its_config_repeats_the_best(cli, monkeypatch):
    task = installed().find("binary-adding", "task")
    load = task.load
    with monkeypatch.context() as patch:
        patch.setattr(task, "load", lambda *a: dataclasses.replace(load(*a), test=Sealed()))
        best = json.loads(cli(f"{TUNE} --trials 4").stdout)
    assert best["valid"] == max(trial["valid"][-1] for trial in trials())
    assert ntb.load_results("runs").empty
    result = ntb.run(config=best["config"], progress=False)
    assert (result.valid, result.config["lr"]) == (best["valid"], best["values"]["lr"])


def test_resumed_search_matches_an_uninterrupted_one_including_pruning(cli, monkeypatch):
    line = f"{TUNE} --search optimizer=sgd --search optimizer=adamw --trials"
    unbroken = json.loads(cli(f"{line} 13 --out whole").stdout)
    run_epoch, epochs = Trainer.run_epoch, iter(range(20))

    def interrupted(*arguments):
        if next(epochs, None) is None:
            raise KeyboardInterrupt
        return run_epoch(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "run_epoch", interrupted)
        assert cli(f"{line} 13").exit_code == 130
    assert 0 < len(trials()) < 13
    assert json.loads(cli(f"{line} 13").stdout)["values"] == unbroken["values"]
    assert trials() == trials("whole")
    assert trials()[0]["values"]["lr"] == 5e-4  # The recipe comes first.
    assert any(trial["state"] == "pruned" and len(trial["valid"]) < 3 for trial in trials())
    assert json.loads(cli(f"{line} 1").stdout)["trial"] == 1


def test_a_diverged_trial_counts_and_is_never_the_best(cli, tmp_path):
    write_rule(tmp_path, ["if self.fate == 'bad' and epoch: raise ntb.RunError('diverged')"])
    line = f"{TUNE.replace('--json', '')} --plugin rule.py --search fate=bad --search fate=lives"
    advice = cli(f"{line} --trials 5").stdout.strip().rpartition("ntb ")[2]
    assert {trial["state"] for trial in trials()} == {"complete", "diverged"}
    shown = json.loads(cli("", *shlex.split(advice), "--dry-run", "--json").stdout)
    assert shown["config"]["options"]["meddling"] == {"fate": "lives"}


def test_search_space_is_inherited_and_excludes_keys_that_are_set():
    class Parent(ntb.LearningRule):
        size: int = ntb.option(4, "A size", gt=0, search=Between(1, 8))
        style: str = ntb.option("a", "A style", search=["a", "b"])

    class Child(Parent):
        name = "child"
        size = 2

    (cell,) = expand(["binary-adding"], [Child], {}).cells
    space = space_of(cell, ["style"], {})
    assert (space["child.size"], space["lr"]) == (Between(1, 8), Between(5e-5, 5e-3, log=True))
    assert "child.style" not in space
    assert space_of(cell, [], {})["child.style"] == ["a", "b"]


def test_every_declared_space_is_within_its_options_limits():
    for component in installed().components.values():
        for key, space in component.search_space().items():
            for value in (space.low, space.high) if isinstance(space, Between) else space:
                assert getattr(component.options.parse({key: value}), key) == value


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ("lr=0.1", "expected LOW..HIGH"),
        ("lr=1..0.1", "low end under the high end"),
        ("lr=log:0..1", "over 0 on a log scale"),
        ("dropout=0..2", "less than 1"),
        ("treshold=0..1", "Did you mean 'threshold'?"),
        ("seed=1..9", "cannot be searched"),
        ("data_seed=1..9", "cannot be searched"),
        ("hidden=4..8", "both set and searched"),
        ("recurrent_last=0..1", "has no range"),
    ],
)
def test_a_mistake_in_a_search_gives_one_message_and_no_folder(cli, search, message):
    result = cli(f"{TUNE} --search {search}")
    assert (result.exit_code, Path("runs").exists()) == (2, False)
    assert message in result.stderr


@pytest.mark.parametrize(("metric", "choose"), [("rmse", min), ("r2", max)])
def test_a_search_follows_the_metric_of_the_data_and_of_select_by(cli, metric, choose):
    keys = f"--set objective=regress --set select_by={metric} --set threshold=0.2 --backend torch"
    line = f"tune {keys} --epochs 1 --jobs 0 --trials 3 --json --task"
    best = json.loads(cli(line, f"{objectives.__file__}:sums").stdout)
    scores = [trial["valid"][-1] for trial in trials()]
    assert (best["metric"], best["valid"], len(set(scores))) == (metric, choose(scores), 3)
    assert (best["chance"] > 0) == (metric == "rmse")
