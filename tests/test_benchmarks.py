"""The benchmarks resume, record failures, and give their peers the same work."""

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
