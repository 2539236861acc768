"""Fine-tuning with `init_from`."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from commands import SMALL, checkpoint, history, interrupted
from places import TESTS

import neurobench_temporal as ntb
from neurobench_temporal.datasets.fingerprints import SpanHashes
from neurobench_temporal.datasets.windows import Spans
from neurobench_temporal.runs.config.grid import expand
from neurobench_temporal.runs.train.runner import prepare

STEPS = 6
FROZEN = {"lr": 1e-30, "epochs": 1, "backend": "torch"}


def table(seed, samples=40, classes=("run", "sit", "walk"), shift=0.0):
    values = np.random.default_rng(seed).normal(size=(3, samples * STEPS)).round(3) + shift
    return pd.DataFrame(
        {
            "sample": np.repeat([f"s{seed}-{n}" for n in range(samples)], STEPS),
            "temp": 20 + 3 * values[0],
            "hum": values[1],
            "wind": 5 * values[2],
            "label": np.repeat(np.resize(classes, samples), STEPS),
        }
    )


@pytest.fixture
def train(tmp_path):
    def run(frame, *plugins, name="data.csv", out="runs", **settings):
        frame.to_csv(tmp_path / name, index=False)
        settings = {"epochs": 1, "backend": "torch"} | settings
        if "init_from" not in settings:
            settings.setdefault("hidden", (8,))
        return ntb.run(tmp_path / name, plugins, out=tmp_path / out, progress=False, **settings)

    return run


def logits(result, raw):
    """By class name, for raw values by channel name."""
    inputs = torch.stack([raw[name] for name in result.data["channels"]], -1)
    found = ntb.load_model(result.folder, backend="torch")(inputs)
    return dict(zip(result.data["class_names"], found.T, strict=True))


def raw_values():
    temp, hum, wind, rain = torch.randn(4, STEPS, 5)
    return {"temp": 20 + 3 * temp, "hum": hum, "wind": 5 * wind, "rain": 0 * rain}


def inputs_of(split):
    return {
        tuple((1000 * x).flatten().round().tolist()) for x in next(split.batches(999))[0].unbind(1)
    }


@pytest.mark.parametrize(
    ("plugin", "settings"),
    [
        ("lif", {"threshold": 0.1, "recurrent": True, "readout_filter": "learned-tau"}),
        ("lif", {"threshold": 0.1, "encoder": "rate"}),
        ("lstm", {}),
        ("tcn", {}),
        ("dcls-delays", {"max_delay": 3, "threshold": 0.1}),
    ],
)
def test_other_columns_classes_and_scaling_leave_the_known_logits(train, plugin, settings):
    source = train(table(0), plugin, **settings)
    frame = table(1, classes=("walk", "jump", "run", "ask"), shift=0.7)
    frame = frame[["sample", "wind", "temp", "hum", "label"]]
    cell = {"init_from": source.folder, **FROZEN}
    tuned = train(frame, name="new.csv", **cell)
    assert (tuned.methods, tuned.data["channels"]) == (source.methods, ["wind", "temp", "hum"])
    assert tuned.init_from["new_outputs"] == ["ask", "jump"]
    assert not [warning for warning in tuned.warnings if "init_from" in warning]
    # An epoch would move the statistics of a batch norm, so take the weights from before it.
    (settings,) = expand([source.folder.parent.parent / "new.csv"], [], cell).cells
    stored = checkpoint(tuned.folder) | {"model": prepare(settings, None).network.state_dict()}
    torch.save(stored, tuned.folder / "checkpoint.pt")
    before, after = (logits(result, raw) for raw in [raw_values()] for result in (source, tuned))
    for name in ("run", "walk"):
        assert before[name].std() > 0
        torch.testing.assert_close(after[name], before[name], rtol=1e-4, atol=1e-5)


def test_a_new_channel_gets_fresh_weights_and_its_own_scaling(train):
    source = train(table(0))
    frame = table(1).rename(columns={"temp": "rain"}).assign(wind=lambda own: 1000 * own.wind)
    tuned = train(frame, name="new.csv", init_from=source.folder, **FROZEN)
    old, new = (
        checkpoint(r.folder)["model"]["body.layers.0.input.weight"] for r in (source, tuned)
    )
    assert torch.equal(new[:, 1:], old[:, 1:])
    assert not torch.equal(new[:, 0], old[:, 0])
    assert tuned.init_from["new_channels"] == ["rain"]
    scratch = train(frame, name="new.csv")
    own, known = scratch.data["scaling"][1], source.data["scaling"][1]
    assert tuned.data["scaling"][1] == [own[0], known[1], own[2]]
    assert any("values of wind lie far" in warning for warning in tuned.warnings)
    assert tuned.data["hash"] == scratch.data["hash"]


def test_samples_that_any_source_has_seen_are_not_tested_on(train):
    first = train(table(0))
    data = ntb.load_model(first.folder).load_data()
    seen = inputs_of(data.train) | inputs_of(data.valid)
    between = train(table(2), name="other.csv", init_from=first.folder)
    grown = pd.concat([table(1, samples=20), table(0)])
    assert inputs_of(ntb.load_model(train(grown).folder).load_data().test) & seen
    for source in (first, between):
        tuned = train(grown, init_from=source.folder)
        test = inputs_of(ntb.load_model(tuned.folder).load_data().test)
        assert len(test) == tuned.data["sizes"]["test"] > 0
        assert not test & seen
        assert any("test samples. They are left out" in warning for warning in tuned.warnings)


def test_the_same_split_is_left_whole(train):
    source = train(table(0))
    tuned = train(table(0), init_from=source.folder, **FROZEN)
    assert (tuned.data["hash"], tuned.test) == (source.data["hash"], source.test)


def test_windows_that_overlap_the_sources_are_recognised(train, tmp_path):
    series = table(0, samples=100).drop(columns=["sample", "label"])
    windows = {"objective": "forecast", "horizon": 2}
    source = train(series, window=10, stride=5, **windows)
    earlier = series[3:302][["hum", "wind", "temp"]]
    with pytest.raises(ntb.UserError, match=r"has seen all \d+ test samples"):
        train(earlier, name="part.csv", out="none", init_from=source.folder, window=7, **windows)
    assert not (tmp_path / "none").exists()


def test_a_hash_depends_on_values_and_their_channel_but_not_on_the_place():
    steps = np.eye(2)[[0, 1, 1, 0, 1, 0]]
    pairs = Spans(np.arange(5), np.arange(5) + 2)
    found = SpanHashes(steps, "ab").of(pairs)
    assert (len(set(found)), found[0], found[2]) == (3, found[3], found[4])
    assert (SpanHashes(steps[:, ::-1], "ba").of(pairs) == found).all()
    assert SpanHashes(steps[3:], "ab").of(pairs.at([0]))[0] == found[0]


class Noise(ntb.DatasetTask):
    name = "noise"

    def datasets(self, data_dir):
        return ntb.Datasets([(x, n % 2) for n, x in enumerate(torch.rand(30, 4, 2))])


def test_a_test_part_that_is_drawn_anew_without_fingerprints_is_refused(tmp_path):
    settings = {"out": tmp_path, "epochs": 1, "backend": "torch", "hidden": 4}
    source = ntb.run(Noise, folds=3, fold=1, **settings)
    assert ntb.run(Noise, folds=3, fold=1, init_from=source.folder, **settings).init_from
    with pytest.raises(ntb.UserError, match="drawn otherwise than for init_from"):
        ntb.run(Noise, folds=3, fold=2, init_from=source.folder, **settings)


def test_a_run_resumes_and_loads_without_its_source(train, cli, tmp_path):
    source = train(table(0))
    frame, settings = pd.concat([table(1, shift=0.5), table(0)]), {"init_from": source.folder}
    whole = train(frame, epochs=3, **settings)
    with interrupted(3):
        train(frame, out="broken", epochs=3, **settings)
    shutil.rmtree(source.folder)
    with pytest.raises(ntb.UserError, match="ntb resume"):
        train(frame, out="broken", epochs=3, **settings)
    (folder,) = (tmp_path / "broken").iterdir()
    resumed = json.loads(cli(f"resume {folder} --json").stdout)
    assert history(folder) == history(whole.folder)
    for key in ("init_from", "data", "warnings"):
        assert resumed[key] == whole[key]
    weights = (checkpoint(own)["last_model"] for own in (folder, whole.folder))
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert len(ntb.load_model(folder).load_data().test) == whole.data["sizes"]["test"]


def test_other_weights_at_the_same_path_make_another_run(tmp_path):
    settings, results = {"out": tmp_path / "runs", "epochs": 1, **SMALL}, []
    for seed in (0, 1):
        source = ntb.run("binary-adding", seed=seed, **settings)
        shutil.copytree(source.folder, tmp_path / "best", dirs_exist_ok=True)
        results.append(ntb.run("binary-adding", init_from=tmp_path / "best", **settings))
    assert results[0].folder != results[1].folder
    assert len(ntb.report(results).comparison.rows) == 2


def test_a_stored_run_is_a_source_only_if_its_channels_are_known(train, tmp_path):
    stored = TESTS / "stored_runs"
    settings = {key: value for key, value in SMALL.items() if key != "hidden"} | FROZEN
    tuned = ntb.run("binary-adding", init_from=stored / "format-1", out=tmp_path, **settings)
    assert (tuned.methods["neuron"], tuned.config["hidden"]) == ("tclif", [6, 5])
    with pytest.raises(ntb.UserError, match="too old to record its channels"):
        train(table(0), init_from=stored / "sorted-channels")


@pytest.mark.parametrize(
    ("first", "then", "message"),
    [
        ({}, {"hidden": 9}, r"input.weight is \[8, 3\] there, and \[9, 3\] here"),
        ({}, {"recurrent": True}, "recurrent.weight is absent there"),
        ({"encoder": "delta"}, {}, "in the same order"),
        ({}, {"init_from": "."}, "Pass the folder of one run"),
    ],
)
def test_weights_that_cannot_follow_are_refused(train, tmp_path, first, then, message):
    settings = {"init_from": train(table(0), **first).folder} | then
    with pytest.raises(ntb.UserError, match=message):
        train(table(1)[["sample", "hum", "temp", "wind", "label"]], out="none", **settings)
    assert not (tmp_path / "none").exists()
