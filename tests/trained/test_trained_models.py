import json
import shutil

import pytest
import torch
from places import TESTS
from torch import nn
from twins import TINY, coarsen_weights

import neurobench_temporal as ntb
from neurobench_temporal.plugin.registry import installed
from neurobench_temporal.runs.train.evaluation import evaluate

STORED = TESTS / "stored_runs" / "format-1"
FILE = "from ntb_plugins.neurons.lif import LIF\nclass Mine(LIF):\n    name = 'mine'\n"

LIVELY = {"brf": {"threshold": 0.001}, "seadlif": {"threshold": 0.1}}
"""Options for neurons that would not fire within a few steps."""


class Text(ntb.Task):
    name = "text"
    per_step = continuous = True

    def load(self, data_dir):
        class Tokens(ntb.TensorSplit):
            def batches(self, size, shuffle=None):
                for window in self.inputs.split(5):
                    yield ntb.Batch(window, window)

        split = Tokens(torch.randint(7, (15, 2)), torch.zeros(6))
        return ntb.Data(split, split, split, features=1, classes=7, steps=5)

    def encoder(self, data, hidden):
        embedding = nn.Embedding(data.classes, 4)
        embedding.out_features = 4
        return embedding


class Volts(ntb.Task):
    name = "volts"

    def load(self, data_dir):
        split = ntb.TensorSplit(torch.randn(20, 12, 2), torch.arange(20) % 3)
        return ntb.Data(split, split, split, 2, 3, 12, scaling=((230.0, -1.0), (8.0, 0.5)))


class Dense(ntb.Architecture):
    name = "dense"
    uses = ()

    def build(self, blueprint):
        self.map, self.out_features = nn.Linear(blueprint.in_features, 3), 3

    def forward(self, x, state, lengths):
        return self.map(x).cumsum(0), None


@pytest.fixture
def train(tmp_path):
    def run(*plugins, task="binary-adding", **settings):
        shared = {"epochs": 1, "hidden": (8, 6), "backend": "torch", "progress": False}
        sizes = TINY if task == "binary-adding" else {}
        return ntb.run(task, plugins, out=tmp_path / "runs", **sizes | shared | settings)

    return run


def load_with_large_weights(folder, plugins=()):
    model = ntb.load_model(folder, plugins, backend="torch")
    coarsen_weights(model, gain=8)
    return model


def step_by_step(model, x):
    state, outputs = None, []
    for row in x:
        logits, state = model.step(row, state)
        outputs.append(logits)
    return torch.stack(outputs)


def inputs(steps=12):
    return torch.randint(3, (steps, 4, 2)).float()


def test_the_stored_run_gives_the_loss_of_its_chosen_epoch():
    before = torch.get_rng_state()
    model = ntb.load_model(STORED)
    assert torch.equal(torch.get_rng_state(), before)
    batch = next(model.load_data().valid.batches(30))
    loss = model.network.task.loss(model(batch.inputs.double().numpy()), batch.targets)
    assert loss.item() == pytest.approx(2.4065519, rel=1e-4)  # Epoch 2 has 2.4005.


def test_a_run_from_a_gpu_loads_without_its_data(train, monkeypatch):
    result = train("dhlif", "tebn", recurrent=True)
    data = ntb.load_model(result.folder).load_data()
    path = result.folder / "checkpoint.pt"
    checkpoint = torch.load(path, weights_only=True)
    checkpoint["config"] |= {"device": "cuda:99", "backend": "not-installed"}
    with monkeypatch.context() as patch:  # The tag that a tensor on a GPU is saved with.
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:99")
        torch.save(checkpoint, path)
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(path, weights_only=True)
    monkeypatch.setattr(installed().find("binary-adding", "task"), "load", None)
    model = ntb.load_model(result.folder, backend="torch")
    assert evaluate(model.network, data.valid, 20).loss == checkpoint["history"][0]["valid_loss"]


@pytest.mark.parametrize(
    ("plugins", "settings"),
    [([name], LIVELY.get(name, {})) for name in installed().of_kind("neuron", "normalization")]
    + [
        (["lif"], {"readout": readout, "readout_decay": decay, "recurrent": True})
        for readout in ("last", "mean", "sum")
        for decay in (0, 0.75)
    ],
)
def test_step_matches_forward_on_each_prefix(train, plugins, settings):
    model, x = (
        load_with_large_weights(train(*plugins, **{"readout": "mean"} | settings).folder),
        inputs(),
    )
    torch.manual_seed(0)
    stepped = step_by_step(model, x)
    torch.testing.assert_close(stepped, torch.stack([model(x[: t + 1]) for t in range(len(x))]))
    assert stepped.std(0).max() > 0.01


def test_model_with_batch_norm_streams_in_evaluation(train):
    streams = {n: ntb.load_model(train(n).folder).streams for n in ("adlif", "tebn", "pmsn")}
    assert streams == {"adlif": True, "tebn": True, "pmsn": False}
    assert ntb.load_model(train("adlif", "axonal").folder).streams


@pytest.mark.parametrize("neuron", ["glif", "pmsn"])
def test_token_stream_is_split_into_the_training_windows(train, neuron):
    folder = train(neuron, task=Text, readout_decay=0.5).folder
    model = ntb.load_model(folder, Text, backend="torch")
    split = model.load_data().valid
    logits = model(split.inputs)
    loss = model.network.task.loss(logits.flatten(0, 1), split.inputs.flatten())
    assert loss.item() == pytest.approx(evaluate(model.network, split, 2).loss)
    torch.testing.assert_close(step_by_step(model, split.inputs), logits)
    recorded = model.record(split.inputs, split.inputs, lengths=[15, 9])["layers.0"]
    assert (recorded.spikes.shape, recorded.gradient_norm.shape) == ((15, 2, 8), (15,))


def test_inputs_are_scaled_as_the_users_files_were(train, tmp_path):
    result = train(task=Volts)
    model, x = ntb.load_model(result.folder, Volts, backend="torch"), 3 * inputs()
    raw = x * torch.tensor([8, 0.5]) + torch.tensor([230, -1])
    assert model(raw).std(0).max() > 0
    assert torch.equal(model(raw), model.network(x)[0])
    batch = next(model.load_data().test.batches(20))
    assert batch.inputs[..., 0].mean().item() == pytest.approx(230, abs=2)

    nir = pytest.importorskip("nir", reason="needs the extra nir")
    ntb.export_nir(result.folder, tmp_path / "net.nir", Volts, form="trained")
    first = nir.read(tmp_path / "net.nir").nodes["layer00_affine"]
    current = raw @ torch.tensor(first.weight).T + torch.tensor(first.bias)
    torch.testing.assert_close(current, model.layers["layers.0"].input(x))


def test_padding_is_ignored(train):
    model, x = load_with_large_weights(train(readout="mean").folder), inputs()
    torch.testing.assert_close(model(x, lengths=[12, 5, 12, 12])[1], model(x[:5])[1])


def test_a_recording_follows_the_neurons_equations(train):
    model = load_with_large_weights(train("lif", "sigmoid", decay=0.5, threshold=0.5).folder)
    x, targets = inputs(), torch.arange(4)
    found = model.record(x, targets)["layers.1"]

    layer = model.layers["layers.1"]
    current = layer.input(model.layers["layers.0"](x)[0]).requires_grad_()
    v = s = torch.zeros(4, 6)
    potentials, spikes = [], []
    for row in current:
        v = 0.5 * v * (1 - s) + row
        s = layer.surrogate(v - 0.5)
        potentials.append(v)
        spikes.append(s)
    model.network.task.loss(model.network.decoder(s), targets).backward()
    assert 0 < found.spikes.mean() < 1
    assert torch.equal(found.spikes, torch.stack(spikes))
    assert torch.equal(found.state.v, torch.stack(potentials))
    expected = current.grad.flatten(1).norm(dim=1).double()
    assert expected.min() > 0
    torch.testing.assert_close(found.gradient_norm, expected, rtol=1e-5, atol=0)
    torch.testing.assert_close(found.state_gradient_norm.v, expected, rtol=1e-5, atol=0)


def test_recording_shows_truncated_gradients_and_leaves_the_model_unchanged(train):
    model = ntb.load_model(train("sdbp").folder)
    norms = model.record(inputs(), [0, 1, 2, 3], layers="layers.1")["layers.1"].gradient_norm
    assert (norms[:-1].max(), norms[-1] > 0) == (0, True)
    assert model.record(inputs())["layers.0"].gradient_norm is None
    assert not any(p.requires_grad or p.grad is not None for p in model.parameters())
    assert [(a.backend, "step" in vars(a)) for a in model.layers.values()] == [("auto", False)] * 2


def test_a_body_without_spikes_runs_and_is_recorded(train):
    model, x = ntb.load_model(train(Dense).folder, [Dense]), inputs()
    torch.testing.assert_close(step_by_step(model, x)[-1], model(x))
    with pytest.raises(ntb.UserError, match="some of: '', 'map'"):
        model.record(x)
    found = model.record(x, [0, 1, 2, 3], layers=["map"])["map"]
    assert torch.equal(found.spikes, model.network.body.map(x))
    assert found.gradient_norm.shape == (12,)


def test_plugin_file_must_be_passed_and_warns_when_edited(train, tmp_path, caplog):
    file = tmp_path / "mine.py"
    file.write_text(FILE)
    folder = train(file).folder
    with pytest.raises(ntb.UserError, match=r"'mine', which is not installed.*pass its file"):
        ntb.load_model(folder)
    assert ntb.load_model(folder, file).layers["layers.0"].neuron.name == "mine"
    assert "has changed" not in caplog.text
    file.write_text(f"{FILE}    def trace_decay(self): return 1\n")
    ntb.load_model(folder, file)
    assert "The code of mine has changed" in caplog.text
    file.write_text(
        f"{FILE}    def build(self): self.register_buffer('b', torch.ones(1))\nimport torch"
    )
    with pytest.raises(ntb.UserError, match="do not fit"):
        ntb.load_model(folder, file)


def test_incomplete_or_damaged_run_folder_gives_a_message(tmp_path, caplog):
    folder = shutil.copytree(STORED, tmp_path / "run")
    with pytest.raises(ntb.UserError, match=f"one run, such as {folder}"):
        ntb.load_model(tmp_path)
    (folder / "result.json").unlink()
    assert ntb.load_model(folder).steps == 12
    assert "has not finished" in caplog.text
    path = folder / "checkpoint.pt"
    weight = torch.load(path, weights_only=True)["model"]["decoder.weight"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(weight, bytes(len(weight))))
    with pytest.raises(ntb.UserError, match="is damaged"):
        ntb.load_model(folder)
    torch.save({"format": 1, "config": json.loads}, path)
    with pytest.raises(ntb.UserError, match="is damaged"):
        ntb.load_model(folder)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda m: m(torch.zeros(12, 2)), r"\[steps, batch, 2\], found .* \[12, 2\]"),
        (lambda m: m(torch.zeros(0, 1, 2)), r"\[steps, batch, 2\]"),
        (lambda m: m.step(torch.zeros(1, 1, 2)), r"\[batch, 2\]"),
        (lambda m: m(inputs() / 0), "NaN"),
        (lambda m: m(inputs(), lengths=[1, 2, 3, 13]), "4 lengths from 1 to 12"),
        (lambda m: m.record(inputs(), targets=[1]), r"targets of shape \[4\]"),
        (lambda m: m.record(inputs(), layers="layer.0"), "'layers.0'"),
    ],
)
def test_wrong_inputs_are_refused(use, message):
    with pytest.raises(ntb.UserError, match=message):
        use(ntb.load_model(STORED, backend="torch"))
