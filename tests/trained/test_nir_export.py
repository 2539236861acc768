import sys

import pytest
import torch
from twins import TINY

import neurobench_temporal as ntb
from ntb_plugins.neurons.lif import LIF

nir = pytest.importorskip("nir", reason="needs the extra nir")


class Doubled(LIF):
    name = "doubled"

    def step(self, current, state):
        return super().step(2 * current, state)


class CurrentBased(ntb.Neuron):
    name = "current-based"

    def initial_state(self, batch):
        return {"i": 0.0, "v": 0.0}

    def step(self, current, state):
        i = 0.5 * state.i + current
        v = 0.75 * state.v * (1 - state.s) + i
        return self.spike(v - 0.5), ntb.State(i=i, v=v)

    def nir_node(self, dt):
        ones = torch.ones(self.size).numpy()
        return nir.CubaLIF(
            2 * dt * ones, 4 * dt * ones, 4 * ones, 0 * ones, ones / 2, w_in=2 * ones
        )


@pytest.fixture
def train(tmp_path):
    def run(*plugins, **settings):
        shared = {"epochs": 2, "hidden": (16, 12, 8), "backend": "torch", "lr": 0.02}
        settings = TINY | shared | settings
        return ntb.run("binary-adding", plugins, out=tmp_path, progress=False, **settings).folder

    return run


@pytest.mark.parametrize(
    ("plugins", "settings"),
    [
        (["lif"], {}),
        (["lif"], {"recurrent": True, "recurrent_last": True}),
        (["plif", "tdbn"], {"recurrent": True, "threshold": 0.1}),
        ([CurrentBased], {}),
        (["cuba"], {}),
    ],
)
def test_snntorch_reads_the_file_and_gives_the_same_spikes(train, tmp_path, plugins, settings):
    pytest.importorskip("nirtorch", reason="snnTorch's importer needs it")
    snntorch = pytest.importorskip("snntorch", reason="needs the extra snntorch")
    from snntorch.import_nir import import_from_nir

    folder, own = train(*plugins, **settings), [p for p in plugins if isinstance(p, type)]
    ntb.export_nir(folder, tmp_path / "net.nir", own)
    theirs = import_from_nir(nir.read(tmp_path / "net.nir"))
    spikes = {}
    for name, module in theirs.named_modules():
        if isinstance(module, snntorch.SpikingNeuron):
            module.register_forward_hook(
                lambda _, __, s, n=name: spikes.setdefault(n, []).append(s)
            )
    x, state = 2 * torch.randn(40, 5, 2), None
    for row in x:
        logits, state = theirs(row, state)

    model = ntb.load_model(folder, own, backend="torch")
    for ours, name in zip(model.record(x).values(), sorted(spikes), strict=True):
        assert 0 < ours.spikes.mean() < 1
        assert torch.equal(torch.stack(spikes[name]), ours.spikes)
    torch.testing.assert_close(logits, model(x))


@pytest.mark.parametrize(
    ("plugins", "settings", "node"),
    [
        (["lif"], {"decay": 1}, "IF"),
        (["lif"], {"readout_decay": 0.75}, "LIF"),
        (["lif"], {"readout_filter": "learned-tau", "readout_bias": "none"}, "LIF"),
        (["spsn"], {"kernel_size": 5}, "NIRGraph"),
    ],
)
def test_forward_euler_gives_the_same_logits_for_nodes_that_snntorch_lacks(
    cli, train, plugins, settings, node
):
    from neurobench_temporal.trained.nir_euler import simulate

    folder, x = train(*plugins, **settings), 2 * torch.randn(30, 5, 2)
    assert cli("export --nir net.nir --dt 0.002", str(folder)).exit_code == 0
    graph = nir.read("net.nir")
    assert type(graph.nodes["layer00_neurons"]).__name__ == node
    assert graph.metadata == {"dt": 0.002, "readout": "last"}
    logits = torch.from_numpy(simulate(graph, x.numpy(), 0.002))
    assert logits.std(0).min() > 0
    torch.testing.assert_close(logits[-1], ntb.load_model(folder, backend="torch")(x))


@pytest.mark.parametrize(
    ("plugins", "settings", "reason"),
    [
        (["tclif"], {}, "tclif declares no NIR form"),
        (["lif"], {"reset": "soft"}, "NIR resets to a value"),
        (["lif"], {"readout_filter": "double"}, "readout_filter=double has no NIR form"),
        (["tebn"], {}, "tebn is not one affine map"),
        (["layernorm"], {}, "layernorm is not one affine map"),
        (["notd"], {}, "the rule notd .* does not spike as"),
        ([Doubled], {}, "doubled does not spike as"),
    ],
)
def test_export_refuses_networks_that_nir_cannot_express(
    train, tmp_path, plugins, settings, reason
):
    with pytest.raises(ntb.UserError, match=reason):
        ntb.export_nir(train(*plugins, **settings), tmp_path / "net.nir", Doubled)
    assert not (tmp_path / "net.nir").exists()


def test_export_mistakes_give_one_message(cli, train, monkeypatch):
    folder = train()
    assert "must be positive" in cli("export --nir a.nir --dt 0", str(folder)).stderr
    done = cli("export --nir", str(folder / "checkpoint.pt"), str(folder))
    assert (done.exit_code, "belongs to a run" in done.stderr) == (2, True)
    with pytest.raises(ntb.UserError, match="no ordinary file"):
        ntb.export_nir(folder, folder)
    monkeypatch.setitem(sys.modules, "nir", None)
    assert 'pip install ".[nir]"' in cli("export --nir a.nir", str(folder)).stderr
