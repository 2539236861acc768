"""The library backends really run the libraries' own nodes, and refuse what they cannot run."""

import importlib.metadata
import json
import sys

import numpy as np
import pytest
import torch
from twins import TINY_FLAGS

import neurobench_temporal as ntb
from neurobench_temporal.layers.backend_choice import candidates
from neurobench_temporal.plugin.registry import installed

LIF = installed().components["lif"]


def library(name):
    backend = installed().components[name]()
    if reason := backend.unavailable():
        pytest.skip(reason)
    return backend.library()


def modules_that_run(function):
    """The names of all modules that are called, and the most steps that each took at once."""
    seen = {}

    def record(module, arguments):
        name = type(module).__name__
        seen[name] = max(seen.get(name, 0), len(arguments[0]))

    with torch.nn.modules.module.register_module_forward_pre_hook(record):
        function()
    return seen


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize(
    ("backend", "neuron", "node"),
    [
        ("spikingjelly", "lif", "LIFNode"),
        ("spikingjelly", "plif", "ParametricLIFNode"),
        ("spikingjelly", "clif", "ComplementaryLIFNode"),
        ("spikingjelly", "glif", "GatedLIFNode"),
        ("snntorch", "lif", "Leaky"),
        ("snntorch", "plif", "Leaky"),
    ],
)
def test_a_plugin_runs_on_the_librarys_own_node(backend, neuron, node, recurrent):
    layer_options = {"recurrent": recurrent, "max_steps": 9}
    exists = hasattr(library(backend), node)
    layer = ntb.spiking_layer(neuron, 4, backend=backend, **layer_options)
    if not exists:
        with pytest.raises(ntb.UserError, match=f"no {node}, and FlexSN needs SpikingJelly 2"):
            layer(torch.rand(9, 1, 4))
        return
    before = torch.get_rng_state(), np.random.get_state()[2]
    steps = modules_that_run(lambda: layer(torch.ones(9, 1, 4)))[node]
    assert (steps > 1) == (backend == "spikingjelly" and not recurrent)
    assert torch.equal(torch.get_rng_state(), before[0])
    assert np.random.get_state()[2] == before[1]


def test_other_neurons_run_on_flexsn(monkeypatch):
    nodes = library("spikingjelly")
    if not hasattr(nodes, "FlexSN"):
        pytest.skip("FlexSN needs SpikingJelly 2")
    x = torch.rand(9, 2, 4)
    assert "SlidingPSN" in modules_that_run(
        lambda: ntb.spiking_layer("spsn", 4, backend="spikingjelly")(x)
    )
    calls, scan = [], nodes.FlexSN.multi_step_functional_forward
    monkeypatch.setattr(
        nodes.FlexSN,
        "multi_step_functional_forward",
        lambda *args, **kwargs: calls.append(args) or scan(*args, **kwargs),
    )
    layer = ntb.spiking_layer("tclif", 4, backend="spikingjelly")
    assert layer(x)[0].any()
    layer.neuron.threshold = 50.0
    assert not layer(x)[0].any()
    assert len(calls) == 2
    with pytest.raises(ntb.UserError, match="FlexSN has no matrix product"):
        ntb.spiking_layer("ltc", 4, backend="spikingjelly")(x)


def test_spikingjelly_uses_its_own_class_for_a_surrogate_that_it_fuses(monkeypatch):
    library("spikingjelly")
    layer = ntb.spiking_layer("lif", 4, surrogate="sigmoid", backend="spikingjelly")
    monkeypatch.setattr(ntb.Surrogate, "forward", lambda *_: pytest.fail("it ran the plugin's"))
    assert layer(torch.ones(3, 1, 4))[0].all()


@pytest.mark.parametrize("backend", ["spikingjelly", "snntorch"])
def test_a_run_trains_as_on_the_plain_loop(cli, backend):
    library(backend)
    command = f"run --plugin lif {TINY_FLAGS} --epochs 3 --set lr=0.01 --json --backend"
    results = [json.loads(cli(command, name).stdout) for name in (backend, "torch")]
    assert set(results[0]["backends"].values()) == {backend}
    histories = ntb.load_results("runs").folder.map(lambda folder: f"{folder}/history.csv")
    losses = [np.genfromtxt(path, delimiter=",", names=True)["train_loss"] for path in histories]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    assert losses[0][-1] < losses[0][0]


def test_snntorch_keeps_no_node_alive():
    instances = library("snntorch").SpikingNeuron.instances
    count = len(instances)
    ntb.spiking_layer("lif", 4, backend="snntorch")(torch.rand(3, 2, 4))
    assert len(instances) == count


def test_a_subclass_that_overrides_a_method_has_no_library_node():
    class Warmer(LIF):
        name = "warmer"
        threshold = 0.25

    class NeverResets(LIF):
        name = "never-resets"

        def resetting(self, spikes):
            return 0 * spikes

    assert ntb.spiking_layer(Warmer, 4).neuron.implementation("snntorch")
    assert ntb.spiking_layer(NeverResets, 4).neuron.implementation("snntorch") is None


def test_auto_never_takes_a_library():
    assert not {"spikingjelly", "snntorch"} & {backend.name for backend in candidates("auto")}


@pytest.mark.parametrize("backend", ["spikingjelly", "snntorch"])
def test_a_missing_library_gives_the_install_command(cli, monkeypatch, backend):
    monkeypatch.setitem(sys.modules, installed().components[backend].neurons_module, None)
    candidates.cache_clear()
    result = cli(f"run {TINY_FLAGS} --backend {backend}")
    assert (result.exit_code, result.stderr.count("\n")) == (2, 1)
    assert f'pip install ".[{backend}]"' in result.stderr


def test_an_unknown_release_of_spikingjelly_is_refused(tmp_path, monkeypatch):
    folder = tmp_path / "spikingjelly-0.0.0.0.12.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text("Name: spikingjelly\nVersion: 0.0.0.0.12\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert importlib.metadata.version("spikingjelly") == "0.0.0.0.12"
    assert "0.0.0.0.12 is installed" in installed().components["spikingjelly"]().unavailable()
