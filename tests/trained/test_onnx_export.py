import json
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from objectives import Sums
from test_trained_models import Text
from twins import TINY

import neurobench_temporal as ntb
from neurobench_temporal.compiler.ir import Unsupported
from neurobench_temporal.plugin.registry import installed
from neurobench_temporal.trained.onnx import check, export
from neurobench_temporal.trained.onnx.file_step import FileStep
from neurobench_temporal.trained.streaming.step import PureStep
from ntb_plugins.neurons.lif import LIF

onnx = pytest.importorskip("onnx", reason="needs the extra onnx")
onnxruntime = pytest.importorskip("onnxruntime", reason="needs the extra onnx")
slow = pytest.mark.slow
CONV3 = installed().find("conv3", "architecture")

STRANGER = """
import torch
import neurobench_temporal as ntb

class Ringing(ntb.Neuron):
    name = "ringing"

    def build(self):
        self.angle = torch.nn.Parameter(torch.rand(self.size))
        self.gain = torch.nn.Parameter(torch.rand(self.spec.max_steps, self.size))

    def initial_state(self, batch):
        return {"z": 0.25j, "resting": False}

    def signals(self, t, batch):
        return {"gain": 1 + ntb.rows_at(self.gain, t, self.name)[:, None]}

    def step(self, current, state):
        turn = torch.polar(0.9 * torch.ones_like(self.angle), self.angle)
        z = turn * state.z + torch.where(state.resting, 0, state.gain * current)
        s = self.spike(z.abs() - 0.5 - 0.1 * torch.sin(state.t))
        return s, ntb.State(z=z, resting=(s > 0) & ~state.resting)
"""


class Peeking(LIF):
    name = "peeking"

    def step(self, current, state):
        return super().step(current if current.max() < 1e9 else 0 * current, state)


class Counting(ntb.Encoder):
    name = "counting"
    streams = True

    def forward(self, x, state):
        return x, (state or 0) + len(x)


class Forgetful(ntb.Encoder):
    name = "forgetful"
    streams = True

    def forward(self, x, state):
        return x.cumsum(0), None


class Hoarding(ntb.Encoder):
    name = "hoarding"
    streams = True

    def build(self):
        self.latest = None

    def forward(self, x, state):
        self.latest = x[-1]
        return x, None


class Pictures(ntb.Task):
    name = "pictures"

    def load(self, data_dir):
        split = ntb.TensorSplit(torch.randn(6, 4, 128), torch.arange(6) % 3)
        return ntb.Data(split, split, split, 128, 3, 4, frame=(2, 8, 8))


@pytest.fixture
def train(tmp_path):
    def run(*plugins, task="binary-adding", **settings):
        shared = {"epochs": 1, "hidden": (8, 6), "backend": "torch", "progress": False}
        sizes = TINY | {"readout": "mean"} if task == "binary-adding" else {}
        return ntb.run(task, plugins, out=tmp_path / "runs", **sizes | shared | settings).folder

    return run


def streamed(file, x):
    """The predictions of every call, and the metadata, with nothing but the file."""
    session = onnxruntime.InferenceSession(file)
    about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    first, *names = (entry.name for entry in session.get_inputs())
    state = [
        np.array(about["initial_state"][name] * x.shape[1], about["state_dtypes"][name])
        for name in names
    ]
    predictions = []
    for row in x.numpy():
        prediction, *state = session.run(
            None, dict(zip([first, *names], [row, *state], strict=True))
        )
        predictions.append(prediction)
    return torch.tensor(np.stack(predictions)), about


def assert_streams_as_the_model(folder, file, plugins=(), steps=12):
    ntb.export_onnx(folder, file, plugins)
    model = ntb.load_model(folder, plugins, backend="torch")
    x = torch.randn(steps, 5, model.features) * torch.logspace(0, 2, 5)[:, None]
    x = model.input_units.unscaled(x).float()
    if model.network.task.per_step:
        expected = model(x)
    else:
        expected = torch.stack([model(x[: t + 1]) for t in range(steps)])
    found, about = streamed(file, x)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(streamed(file, x[:, :1])[0], found[:, :1], rtol=1e-4, atol=1e-4)
    return model, x, about


@slow
def test_a_strangers_file_with_complex_and_boolean_state_streams(train, tmp_path):
    (plugin := tmp_path / "ringing.py").write_text(STRANGER)
    folder, file = train(plugin, hidden=(8,), recurrent=True), tmp_path / "a.onnx"
    model, x, about = assert_streams_as_the_model(folder, file, plugin)
    assert 0 < model.record(x)["layers.0"].spikes.mean() < 1
    assert (about["max_steps"], about["initial_state"]["layers.0.z"][0][0]) == (12, [0, 0.25])
    assert str(tmp_path).encode() not in file.read_bytes()
    with pytest.raises(Exception, match="out of data bounds"):
        streamed(file, torch.zeros(13, 1, 2))


@slow
@pytest.mark.parametrize(
    "neuron", [n for n, c in installed().of_kind("neuron").items() if c.stepwise]
)
def test_every_stepwise_neuron_streams(train, tmp_path, caplog, neuron):
    assert_streams_as_the_model(train(neuron, recurrent=True), tmp_path / "a.onnx")
    assert "unchecked" not in caplog.text


@slow
def test_a_cyclic_table_streams_past_its_period(train, tmp_path):
    folder = train("chime", period=5, weight_gain=1)
    model, x, _ = assert_streams_as_the_model(folder, tmp_path / "a.onnx", steps=17)
    assert 0 < model.record(x)["layers.0"].spikes.mean() < 1


@slow
@pytest.mark.parametrize(
    ("plugins", "settings"),
    [
        (["delrec", "tebn"], {"recurrent": True, "readout": "max", "readout_skip": 3}),
        (["delrec", "layernorm"], {"recurrent": True, "per_synapse": True, "readout": "sum"}),
        (["axonal", "tdbn", "asgl"], {"readout": "softmax-sum", "readout_filter": "learned-tau"}),
        (
            ["eprop"],
            {"encoder": "delta", "readout": "step-loss", "readout_filter": "learned-decay"},
        ),
        (
            ["notd"],
            {"encoder": "rate", "ticks": 2, "readout_filter": "double", "readout_decay": 0.5},
        ),
        (["bn-mlp"], {"encoder": "latency", "ticks": 2, "plain_layers": 1, "readout": "last"}),
        (["lstm"], {"readout_decay": 0.5}),
        (["gsn"], {}),
        (["lif"], {"weight_bits": 4, "sparsity": 0.5, "recurrent": True}),
    ],
)
def test_other_methods_stream(train, tmp_path, plugins, settings):
    assert_streams_as_the_model(train(*plugins, **settings), tmp_path / "a.onnx")


@slow
@pytest.mark.parametrize("each_step", [False, True])
def test_log_mel_takes_samples_or_whole_hops_and_gives_real_values(train, tmp_path, each_step):
    sound = {"encoder": "log-mel", "sample_rate": 400, "bands": 3, "hidden": (8,)}
    folder = train(task=Sums, objective="regress", each_step=each_step, **sound)
    _, x, about = assert_streams_as_the_model(folder, tmp_path / "a.onnx", Sums)
    ntb.export_onnx(folder, tmp_path / "b.onnx", Sums, whole_hops=True)
    hops, _ = streamed(tmp_path / "b.onnx", x.unflatten(0, (3, about["hop"])).transpose(1, 2))
    torch.testing.assert_close(hops, streamed(tmp_path / "a.onnx", x)[0][3::4])


@slow
@pytest.mark.parametrize(("level", "dtype"), [(230, torch.float32), (1.7e9, torch.float64)])
def test_a_forecast_is_in_the_units_of_its_file(train, tmp_path, level, dtype):
    volts = level + np.sin(np.arange(300) / 3)
    pd.DataFrame({"volts": volts}).to_csv(tmp_path / "a.csv", index=False)
    folder = train(task=tmp_path / "a.csv", objective="forecast", window=10, horizon=2)
    ntb.export_onnx(folder, tmp_path / "a.onnx")
    x = torch.tensor(volts[:40]).view(4, 10, 1).transpose(0, 1).to(dtype)
    found, about = streamed(tmp_path / "a.onnx", x)
    torch.testing.assert_close(found[-1], ntb.load_model(folder, backend="torch")(x))
    assert (about["channels"], about["horizon"], about["objective"]) == (["volts"], 2, "forecast")


@slow
def test_a_convolutional_network_streams(train, tmp_path):
    folder = train("conv3", task=Pictures, hidden=(4,) * len(CONV3.training_keys["hidden"]))
    assert_streams_as_the_model(folder, tmp_path / "a.onnx", Pictures, steps=4)


@slow
def test_tokens_stream_through_the_training_windows(train, tmp_path):
    folder, tokens = train("glif", task=Text), torch.randint(7, (13, 2))
    ntb.export_onnx(folder, tmp_path / "a.onnx", Text)
    found, about = streamed(tmp_path / "a.onnx", tokens)
    torch.testing.assert_close(found, ntb.load_model(folder, Text, backend="torch")(tokens))
    assert about["max_steps"] is None


@slow
def test_the_file_forgets_as_the_model_does(cli, train):
    folder, x = train(), 3 * torch.randn(40, 3, 2)
    assert cli("export --onnx a.onnx --forget 5", str(folder)).exit_code == 0
    model, state = ntb.load_model(folder, backend="torch"), None
    for row, found in zip(x, streamed("a.onnx", x)[0], strict=True):
        expected, state = model.step(row, state, forget=5)
        torch.testing.assert_close(found, expected)


@pytest.mark.parametrize(
    ("plugins", "settings", "reason"),
    [
        (["spsn"], {}, "layers.0, of spsn, needs the whole sequence"),
        (["tcn"], {}, "tcn needs the whole sequence"),
        (["adlif"], {"state_init": "uniform"}, "adlif in layers.0 draws random numbers"),
        (
            [],
            {"readout_filter": "learned-decay", "readout_random_state": True},
            "the filter learned-decay draws random numbers",
        ),
        ([Peeking], {}, r"reads a tensor's value in Python.*test_onnx_export.py"),
        ([Counting], {}, "in counting, the state `encoder` is of type int"),
        ([Hoarding], {}, "changes `latest`"),
    ],
)
def test_what_has_no_pure_step_is_refused_by_name(train, tmp_path, plugins, settings, reason):
    with pytest.raises(ntb.UserError, match=reason):
        ntb.export_onnx(
            train(*plugins, **settings), tmp_path / "a.onnx", [Peeking, Counting, Hoarding]
        )
    assert not (tmp_path / "a.onnx").exists()


@slow
def test_a_graph_with_another_threshold_is_refused(train, tmp_path, monkeypatch):
    convert = export.onnx_model

    def with_a_fault(step):
        graph = convert(step)
        [node for node in graph.graph.node if node.op_type == "Greater"][-1].op_type = "Less"
        return graph

    monkeypatch.setattr(export, "onnx_model", with_a_fault)
    with pytest.raises(ntb.UserError, match=r"in ONNX Runtime, .* differs from the model's"):
        ntb.export_onnx(train("brf"), tmp_path / "a.onnx")
    assert not (tmp_path / "a.onnx").exists()


@torch.no_grad()
def checked(monkeypatch, model, change):
    """Run the check, with the step itself and this change to its outputs in the runtime's place."""
    step = FileStep(PureStep(model.trained), False)

    def run(*tensors):
        outputs = dict(zip(step.output_names, map(torch.clone, step(*tensors)), strict=True))
        change(outputs)
        return list(outputs.values())

    monkeypatch.setattr(check, "_in_runtime", lambda *_: run)
    check.check(b"", step, model, None)


def test_the_check_allows_rare_flips_and_finds_a_layer_that_never_fires(train, monkeypatch):
    def flip(outputs):
        spikes = outputs["next.layers.0.s"][:, 0]
        spikes.copy_((spikes - (torch.rand(len(spikes)) < 0.005).float()).abs())

    model = ntb.load_model(train("brf", hidden=(8, 6)), backend="torch")
    assert not model.record(torch.randn(12, 4, 2))["layers.1"].spikes.any()
    checked(monkeypatch, model, flip)
    with pytest.raises(Unsupported, match=r"`next\.layers\.1\.s` differs"):
        checked(monkeypatch, model, lambda outputs: outputs["next.layers.1.s"].zero_())


def test_the_check_finds_a_method_that_does_not_stream_as_it_declares(train, monkeypatch):
    model = ntb.load_model(train(Forgetful, hidden=(8,)), Forgetful, backend="torch")
    with pytest.raises(Unsupported, match="otherwise than on a whole sequence"):
        checked(monkeypatch, model, lambda outputs: None)


def test_export_mistakes_give_one_message(cli, train, monkeypatch):
    folder = str(train(readout="last"))
    for line, message in {
        "": "either --onnx FILE or --nir FILE",
        "--onnx a --dt 1": "--dt goes with --nir",
        "--nir a --forget 3": "--forget goes with --onnx",
        "--onnx a --forget 3": "nothing to forget",
    }.items():
        done = cli(f"export {line}", folder)
        assert (done.exit_code, message in done.stderr) == (2, True)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert 'pip install ".[onnx]"' in cli("export --onnx a", folder).stderr


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"window": 8, "horizon": 2}], ids=["bank", "fir"])
def test_the_solved_defaults_stream(tmp_path, keys):
    x = np.random.default_rng(0).normal(size=(30, 20, 2)).cumsum(1)
    np.savez(tmp_path / "walks.npz", x=x, y=np.arange(30) % 2)
    sizes = {"hidden": 16, "split_by": "recording", **keys}
    result = ntb.run(tmp_path / "walks.npz", out=tmp_path, progress=False, **sizes)
    assert result["methods"]["architecture"] == ("fir" if keys else "bank")
    assert_streams_as_the_model(result.folder, tmp_path / "model.onnx")
