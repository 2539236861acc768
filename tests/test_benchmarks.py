"""The benchmarks resume, record failures, and give their peers the same work."""

import functools
import importlib
from pathlib import Path

import pytest
import torch

FOLDER = Path(__file__).parent.parent / "benchmarks"
MACHINE = {"cpu": "Some CPU", "threads": 2, "torch": "2.6", "smoke": False, "only_peers": []}


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module


def test_a_journal_resumes_only_what_succeeded_in_the_same_setting(script, tmp_path):
    journal, file = script("journal").Journal, tmp_path / "lines.jsonl"
    first = journal(file, cpu="a")
    first.add("done")
    first.add("broken", error="ValueError")
    assert [journal(file, cpu="a").has(name) for name in ("done", "broken", "new")] == [1, 0, 0]
    assert not journal(file, cpu="b").has("done")
    assert not journal(file, ("plugins",), cpu="a").has("done")


def test_the_summary_judges_each_row_by_its_best_peer(script):
    def line(name, ours, trained=False):
        values = {"ntb": ours, "JAX": 80, "plain loop": 200}
        row = {"values": values, "unit": "ms", "note": "", "trained": trained, "target": 6}
        return {"name": f"headline: {name}{', trained' * trained}", **row}

    lines = [line("a", 80), line("a", 10), line("a", 5, True), line("b", 40), line("b", 20, True)]
    lines.append({"name": "tasks: har", "error": "UserError: no | data"})
    lines = [own | MACHINE | {"revision": "abc"} for own in lines]
    summary = script("summary")
    groups = summary.by_group(lines)
    page = summary.page(groups)
    assert "| a | 10.0 ms | 80.0 ms | JAX | 8.0× | 6× | yes |" in page
    assert "| b | 40.0 ms | 80.0 ms | JAX | 2.0× | 6× | **no** |" in page
    assert "failed | `UserError: no / data` |" in page
    assert "2 of 4 rows meet their target. 1 could not be measured." in page
    table = summary.headline(groups["headline"])
    assert "fastest peer | **8.0×** | **2.0×** | **4.0×** |" in table
    assert "trained | **16.0×** | **4.0×** | **8.0×** |" in table


@pytest.mark.slow
def test_jax_takes_our_updates_with_clipping_and_bounds(script):
    pytest.importorskip("optax")
    training, peers = script("training"), script("peers")
    sizes = {"steps": 30, "train_size": 8, "valid_size": 4, "test_size": 4, "batch_size": 4}
    keys = {"hidden": (8, 8), "recurrent": True, "readout": "mean", "backend": "torch"}
    keys |= {"optimizer": "sgd", "momentum": 0.5, "lr": 20.0, "grad_clip": 0.01, "threshold": 0.1}
    ours = script("timing").trainer_for(
        "binary-adding", ["seadlif"], weight_decay=0.1, **sizes, **keys
    )
    peer = peers.PEERS["JAX"](training.plain_copy(ours))
    training.require_agreement(ours, peer, "JAX")
    next(training.training_steps(ours))
    found = next(peer.training_steps())
    assert (ours.network.body.layers[0].neuron.coupling == 0).any()
    for name, expected in ours.network.named_parameters():
        torch.testing.assert_close(torch.tensor(found[name].tolist()), expected, msg=name)

    ours.network.body.layers[0].neuron.threshold = 0.01
    with pytest.raises(ValueError, match="JAX differs from ntb in output"):
        training.require_agreement(ours, peer, "JAX")


def test_a_gpu_slice_tries_each_piece_once_and_the_next_goes_on(script, tmp_path):
    gpu, tried = script("gpu"), []

    def piece(name, error=None):
        def work():
            tried.append(name)
            if error:
                raise error
            return {}

        return name, work

    work = dict([piece("a", ValueError()), piece("b"), piece("c", KeyboardInterrupt()), piece("d")])
    first = gpu.Slice(tmp_path, "some GPU")
    for error in (ValueError, KeyboardInterrupt):
        with pytest.raises(error):
            first.attempt(work)
    gpu.Slice(tmp_path, "some GPU").attempt(dict(map(piece, "abcd")))
    assert "".join(tried) == "abc" + "cda"
    assert all(map(first.open().has, "abcd"))


@pytest.mark.slow
def test_gpu_tests_go_on_after_a_crash_and_end_with_the_slice(script, tmp_path):
    gpu, folder = script("gpu"), tmp_path / "suite"
    folder.mkdir()
    bodies = {"passes": "pass", "fails": "assert 0", "crashes": "os._exit(9)", "later": "pass"}
    source = "import os, pytest\npytestmark = pytest.mark.gpu\n"
    source += "".join(f"def test_{name}(): {body}\n" for name, body in bodies.items())
    (folder / "test_pretended.py").write_text(source)
    stages = [functools.partial(gpu.tests, folder=folder)]
    own = gpu.Slice(tmp_path, "some GPU")
    assert not gpu.run_slice(own, stages, 0.01)
    assert gpu.run_slice(own, stages, 600)
    journal = own.open()
    outcomes = {name.rpartition("test_")[2]: journal.has(name) for name in journal.lines}
    assert outcomes == {"passes": True, "fails": False, "crashes": False, "later": True}
    assert gpu.report(journal) == 2


@pytest.mark.slow
def test_the_missing_runs_leave_out_what_is_shipped(script):
    runs = script("gpu").missing_runs()
    cells = {(run.task_name, *run.config()["plugins"], run.keys.recurrent) for run in runs}
    assert ("ptb", "mlp", "tclif", "rectangle", "stbp", True) in cells
    assert ("binary-adding", "mlp", "tclif", "rectangle", "stbp", False) not in cells
