"""`ntb predict`, and what a loaded model of a user's file takes and gives."""

import csv
import io
import json

import numpy as np
import pandas as pd
import pytest
import torch
from objectives import STEPS, Sums
from places import TESTS
from scipy.io import wavfile

import neurobench_temporal as ntb
from neurobench_temporal.layers.agreement import coarsen_weights

N, T = 30, 6
CLASSES = ['say "hi", twice', "=1+1", "-1"]


@pytest.fixture
def train(tmp_path):
    def run(task, *plugins, **settings):
        small = {"epochs": 1, "hidden": (12,), "backend": "torch", "progress": False}
        result = ntb.run(task, plugins, out=tmp_path / "runs", **small | settings)
        return result, ntb.load_model(result.folder, [Sums], backend="torch")

    return run


def log(**targets):
    """A row for each of T steps of N samples."""
    values = np.random.default_rng(0).normal(size=(2, N * T)).round(3)
    names = {
        "sample": np.repeat([f"{n:03}" for n in range(N, 0, -1)], T),
        "time": np.tile(range(10, 10 + T), N),
    }
    return pd.DataFrame({**names, "temp": 20 + values[0], "hum": values[1], **targets})


def sequences(table):
    return table[["temp", "hum"]].to_numpy().reshape(N, T, 2).transpose(1, 0, 2)


def saved(table, path):
    table.to_csv(path, index=False)
    return path


def test_a_new_table_is_read_by_name_without_labels_or_the_training_file(train, tmp_path, cli):
    table = log(label=np.repeat(CLASSES * (N // 3), T))
    table["hum"] += 9 * np.repeat([-1, 0, 1] * (N // 3), T)
    table["temp"] += 9 * np.repeat([0, 1, 0] * (N // 3), T)
    result, model = train(saved(table, tmp_path / "old.csv"), epochs=5)
    (tmp_path / "old.csv").unlink()
    new = saved(table[["hum", "time", "temp", "sample"]], tmp_path / "new.csv")
    names = [model.class_names[n] for n in model(sequences(table)).argmax(1)]
    assert (model.channels, set(names)) == (("temp", "hum"), set(CLASSES))
    rows = list(csv.reader(io.StringIO(cli(f"predict {result.folder} {new}").stdout)))
    shown = ["'=1+1" if name == "=1+1" else name for name in names]
    assert rows == [
        ["sample", "prediction"],
        *map(list, zip(table["sample"][::T], shown, strict=True)),
    ]
    refused = cli(f"predict {result.folder} {saved(table.drop(columns='hum'), new)}")
    assert (refused.exit_code, refused.stdout, "'hum'" in refused.stderr) == (2, "", True)


def test_values_at_each_step_come_in_the_order_of_the_rows(train, tmp_path):
    table = log(power=1e6 + np.random.default_rng(1).normal(size=N * T).round(3))
    _, model = train(saved(table, tmp_path / "a.csv"), label_column="power", objective="regress")
    table["expected"] = model(sequences(table))[..., 0].T.flatten().numpy()
    shuffled = table.sample(frac=1, random_state=0)
    found = model.predict(saved(shuffled.iloc[:, :4], tmp_path / "b.csv"))
    assert list(found) == ["sample", "time", "prediction"]
    assert (
        found[["sample", "time"]].values.tolist()
        == shuffled[["sample", "time"]].astype(str).values.tolist()
    )
    np.testing.assert_allclose(found.prediction, shuffled.expected, rtol=1e-7)
    assert abs(found.prediction.mean() - 1e6) < 2 and found.prediction.nunique() > 10


def test_a_forecast_continues_the_recording(train, tmp_path):
    table = log()[["temp", "hum"]].assign(time=np.arange(N * T) + 100)
    _, model = train(
        path := saved(table, tmp_path / "a.csv"), window=8, horizon=2, label_column="temp,hum"
    )
    found = model.predict(path)
    assert found[["time", "ahead", "target"]].values.tolist() == [
        ["279", ahead, name] for ahead in (1, 2) for name in ("temp", "hum")
    ]
    last_window = table[["temp", "hum"]].to_numpy()[-8:, None]
    np.testing.assert_allclose(found.prediction, model(last_window)[0], rtol=1e-6)


def test_each_window_gets_its_labels(train, tmp_path):
    random = np.random.default_rng(0)
    x, y = random.normal(size=(N, 10, 2)), random.integers(2, size=(N, 3))
    np.savez(path := tmp_path / "a.npz", x=x, y=y)
    _, model = train(path, window=5, objective="multi-label")
    found = model.predict(path)
    assert found[["sample", "step"]].astype(int).values.tolist() == [
        [n, s] for n in range(N) for s in (0, 5)
    ]
    present = (model(x.reshape(2 * N, 5, 2).transpose(1, 0, 2)) > 0).numpy()
    assert list(found.prediction) == [";".join(np.array(model.class_names)[row]) for row in present]


def test_sound_is_encoded_by_default_and_predicted_by_file(train, tmp_path):
    for n in range(20):
        (folder := tmp_path / "tones" / ("low", "high")[n % 2]).mkdir(parents=True, exist_ok=True)
        tone = np.sin(np.arange(400 + 20 * n) * ((0.3, 2)[n % 2] + n / 1000))
        wavfile.write(folder / f"{n}.wav", 8000, tone.astype(np.float32))
    result, model = train(tmp_path / "tones", epochs=8)
    assert (result.config["encoder"], result.test) == ("log-mel", 100)
    assert model.predict(tmp_path / "tones/high/1.wav").values.tolist() == [["1.wav", "high"]]
    assert ntb.estimate_energy(model, model.load_data().test) == json.loads(
        json.dumps(result.energy)
    )
    assert model.record(np.zeros((1, 801)))["layers.0"].spikes.shape == (11, 1, 12)


def test_a_model_takes_the_padded_rows_of_its_training_file(train, tmp_path):
    x, lengths = np.random.default_rng(0).normal(size=(N, 9)), np.arange(N) % 4 + 3
    x[np.arange(9) >= lengths[:, None]] = np.nan
    np.savez(tmp_path / "a.npz", x=x, y=np.arange(N) % 2)
    result, model = train(tmp_path / "a.npz", "glif")  # It has parameters for 6 steps only.
    alone = torch.cat([model(row[:n, None, None]) for row, n in zip(x, lengths, strict=True)])
    for found in (model(x), model(x, lengths), model(x.T[..., None]), model(x[::-1]).flip(0)):
        torch.testing.assert_close(found, alone)
    state = None
    for column in x.T:
        stepped, state = model.step(column, state)
    torch.testing.assert_close(stepped, alone)
    assert ntb.estimate_energy(model.network, model.load_data().test) == result.energy
    x[3, 1] = np.nan
    with pytest.raises(ntb.UserError, match="sample 3 at step 1"):
        model(x)
    with pytest.raises(ntb.UserError, match=r"\[steps, batch, 1\]"):
        model(np.zeros((6, 1)))


@pytest.mark.parametrize("each_step", [False, True])
@pytest.mark.parametrize(
    "settings",
    [
        {"encoder": "delta"},
        {"encoder": "rate", "readout_decay": 0.5},
        {"encoder": "latency", "plugins": "spsn"},
        {"encoder": "log-mel", "sample_rate": 400, "bands": 3},
    ],
    ids=lambda settings: settings["encoder"],
)
def test_steps_through_a_stored_encoder_equal_the_whole_sequence(train, settings, each_step):
    options = {key: value for key, value in settings.items() if key != "plugins"}
    result, model = train(
        Sums, settings.get("plugins", "lif"), objective="regress", each_step=each_step, **options
    )
    test = model.load_data().test
    assert ntb.estimate_energy(model, test) == result.energy
    coarsen_weights(model, gain=16)
    x, state, outputs = next(test.batches(4)).inputs, None, []
    for row in x:
        output, state = model.step(row, state)
        outputs.append(output)
    whole = model(x) if each_step else torch.stack([model(x[: t + 1]) for t in range(STEPS)])
    torch.testing.assert_close(torch.stack(outputs), whole)
    assert whole.std(0).max() > 0


def test_real_values_keep_their_units_in_data_recordings_and_nir(train, tmp_path):
    result, model = train(Sums, objective="regress")
    inputs, targets, _ = next(model.load_data().test.batches(24))
    assert (model(inputs) - targets).square().mean().sqrt().item() == pytest.approx(result.test)
    own = ntb.TensorSplit(inputs.transpose(0, 1), targets)
    assert ntb.estimate_energy(model, own)["nj_per_step"] == pytest.approx(
        result.energy["nj_per_step"], rel=1e-3
    )
    # The gradient vanishes if the targets are the predictions.
    norms = [
        model.record(inputs, y)["layers.0"].gradient_norm.sum() for y in (model(inputs), targets)
    ]
    assert norms[0] < norms[1] / 100

    nir = pytest.importorskip("nir", reason="needs the extra nir")
    ntb.export_nir(result.folder, tmp_path / "a.nir", Sums)
    decoder = nir.read(tmp_path / "a.nir").nodes["decoder"]
    rates = model.record(inputs)["layers.0"].spikes.mean(0).numpy()
    np.testing.assert_allclose(rates @ decoder.weight.T + decoder.bias, model(inputs), atol=1e-4)
    for settings, reason in (
        ({"readout": "sum"}, "added once"),
        ({"encoder": "rate"}, "encoder rate"),
    ):
        with pytest.raises(ntb.UserError, match=reason):
            ntb.export_nir(
                train(Sums, objective="regress", **settings)[0].folder, tmp_path / "b.nir", Sums
            )


def test_a_run_without_a_schema_refuses_a_file(train, tmp_path):
    path = saved(log(label=np.repeat(np.arange(N) % 2, T)), tmp_path / "a.csv")
    with pytest.raises(ntb.UserError, match="binary-adding, not on a file"):
        ntb.load_model(TESTS / "stored_runs" / "format-1").predict(path)
    result, _ = train(path)
    stored = json.loads((file := result.folder / "result.json").read_text())
    del stored["data"]["schema"]
    file.write_text(json.dumps(stored))
    with pytest.raises(ntb.UserError, match="does not record how"):
        ntb.load_model(result.folder).predict(path)
