import json

import pytest

import neurobench_temporal as ntb
from neurobench_temporal.plugin.registry import installed


class Picky(ntb.Backend):
    """Takes no recurrence, and no PLIF."""

    name = "picky"
    asked = 0

    def refusal(self, layer, x):
        Picky.asked += 1
        if layer.neuron.name == "plif":
            return "it [dislikes] that one"
        return "it has no loop" if layer.spec.recurrent else None

    def run_layer(self, call, x):
        raise NotImplementedError


class Absent(Picky):
    name = "absent"

    def unavailable(self):
        return "it needs a wafer"


class Broken(installed().components["lif"]):
    name = "broken"

    def build(self):
        print("chatter")
        raise KeyError("oops")


@pytest.fixture(autouse=True)
def few_components(monkeypatch, tmp_path):
    registry = installed()
    kept = ("lif", "plif", "spsn", "rectangle", "stbp", "torch")
    components = [*(registry.components[name] for name in kept), Picky, Absent, Broken]
    monkeypatch.setattr(registry, "components", {c.name: c for c in components})
    monkeypatch.setattr(registry, "packages", {c.name: "test" for c in components})
    monkeypatch.setenv("NTB_CACHE_DIR", str(tmp_path / "cache"))


def test_the_table_has_the_backends_own_answers(cli):
    listing, table = cli("list").stdout.split("default options:")
    assert "it needs a wafer" in listing
    assert [" ".join(line.split()) for line in table.strip().splitlines()[:5]] == [
        "neuron torch picky",
        "lif yes feed-forward only",
        "plif yes no",
        "spsn yes yes",
        "broken no no",
    ]
    assert "it [dislikes] that one" in cli("list plif").stdout
    assert "it has no loop" in cli("list picky").stdout
    assert "KeyError: 'oops'" in cli("list broken").stdout


def test_json_has_the_reasons(cli):
    entries = {e["name"]: e for e in map(json.loads, cli("list --json").stdout.splitlines())}
    cell = {"feed-forward": None, "recurrent": "it has no loop"}
    assert entries["lif"]["backends"]["picky"] == entries["picky"]["neurons"]["lif"] == cell


def test_backends_are_asked_again_only_after_a_change(cli, monkeypatch):
    first, asked = cli("list").stdout, Picky.asked
    assert (cli("list").stdout, Picky.asked) == (first, asked)
    monkeypatch.setattr(Picky, "source_digest", "edited")
    cli("list")
    assert Picky.asked > asked
