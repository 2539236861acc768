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


class OwnDecays(LIF):
    name = "own-decays"

    def step(self, current, state):
        v = torch.linspace(0.25, 0.75, self.size) * state.v * (1 - state.s) + current
        return self.spike(v - self.threshold), ntb.State(v=v)

    def nir_node(self, dt):
        r = 1 / (1 - torch.linspace(0.25, 0.75, self.size).numpy())
        return nir.LIF(tau=r * dt, r=r, v_leak=0 * r, v_threshold=0 * r + self.threshold)


IMPORTERS = {
    "snntorch": ("snntorch.import_nir", "import_from_nir", {}),
    "spikingjelly": ("spikingjelly.activation_based.nir_exchange", "import_from_nir", {}),
    "norse": ("norse.torch", "from_nir", {"dt": 1e-4}),
}
RECURRENT = {"recurrent": True, "recurrent_last": True}
ALL = "snntorch spikingjelly norse"


def logits_in(library, file, x):
    pytest.importorskip("nirtorch", reason="the importers need it")
    module, function, options = IMPORTERS[library]
    theirs = getattr(pytest.importorskip(module), function)(nir.read(file), **options)
    state, outputs = None, []
    for row in x:
        logits, state = theirs(row, state)
        outputs.append(logits)
    return torch.stack(outputs)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    ("plugins", "settings", "form", "right", "wrong"),
    [
        (["lif"], {}, "folded", ALL, ""),
        (
            ["lif"],
            {"recurrent": True, "threshold": 0.1},
            "trained",
            "snntorch spikingjelly",
            "norse",
        ),
        (["plif", "tdbn"], RECURRENT | {"threshold": 0.1, "hidden": (16, 12)}, "folded", ALL, ""),
        (["cuba"], RECURRENT, "folded", ALL, ""),
        ([CurrentBased], {}, "trained", ALL, ""),
        (["lif"], {"decay": 1}, "folded", "spikingjelly norse", ""),
        ([OwnDecays], {}, "folded", "norse", "snntorch"),
        ([OwnDecays], {}, "trained", "snntorch", "norse"),
    ],
)
def test_other_libraries_give_the_same_logits_or_export_warns_of_them(
    train, tmp_path, caplog, plugins, settings, form, right, wrong
):
    folder, own = train(*plugins, **settings), [p for p in plugins if isinstance(p, type)]
    ntb.export_nir(folder, file := tmp_path / "net.nir", own, form=form)
    assert [name for name in IMPORTERS if name in caplog.text.lower()] == wrong.split()
    model, x = ntb.load_model(folder, own, backend="torch"), 2 * torch.randn(40, 5, 2)
    layers = list(model.record(x).values())
    assert all(0 < layer.spikes.mean() < 1 for layer in layers)
    ours = model.network.decoder(layers[-1].spikes)
    for library in right.split():
        torch.testing.assert_close(logits_in(library, file, x), ours)
    for library in wrong.split():
        assert not torch.allclose(logits_in(library, file, x), ours, atol=0.01)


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
