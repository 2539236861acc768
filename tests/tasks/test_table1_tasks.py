"""The ten tasks of Table I, on files written in the official formats and on real ones."""

import json
import os
import pickle
import struct
import sys
from pathlib import Path

import numpy as np
import official_formats as write
import pytest
import torch
from twins import assert_same, tiny_trainer

import neurobench_temporal as ntb
from neurobench_temporal.plugin.registry import installed
from neurobench_temporal.runs.config.grid import expand
from ntb_plugins.paper import Paper
from ntb_tasks import timit
from ntb_tasks.dvs128 import read_aedat

NEEDS = {
    "cifar10": ["torchvision"],
    "cifar100": ["torchvision"],
    "n-mnist": ["tonic"],
    "cifar10-dvs": ["tonic"],
    "dvs-gesture": ["tonic"],
    "gsc": ["soundfile", "torchaudio"],
    "timit": ["soundfile", "torchaudio"],
}
WRITERS = {
    "cifar10": lambda d: write.cifar(
        d / "cifar10/cifar-10-batches-py", ["data_batch_1", "test_batch"], "labels"
    ),
    "cifar100": lambda d: write.cifar(
        d / "cifar100/cifar-100-python", ["train", "test"], "fine_labels"
    ),
    "n-mnist": write.n_mnist,
    "cifar10-dvs": write.cifar10_dvs,
    "dvs-gesture": write.dvs_gesture,
    "gsc": write.gsc,
    "shd": lambda d: write.heidelberg(d, "shd", ["train", "test"]),
    "ssc": lambda d: write.heidelberg(d, "ssc", ["train", "valid", "test"]),
    "timit": write.timit,
}
REAL = ["mnist", "cifar10", "n-mnist", "gsc", "timit"]


@pytest.fixture(autouse=True)
def own_frame_cache(tmp_path, monkeypatch):
    monkeypatch.setattr("neurobench_temporal.datasets.cache.cache_directory", lambda: tmp_path)


def task_class(name):
    for module in NEEDS.get(name, []):
        pytest.importorskip(module)
    return installed().find(name, "task")


def written(name, folder):
    task_class(name)
    return WRITERS[name](folder)


def load(name, folder, **options):
    return task_class(name)(**options).load(folder)


def whole_batch(split):
    return next(split.batches(len(split)))


def real_folder(name):
    folder = Path(os.environ.get("NTB_DATA_DIR", "missing")).resolve()
    if not all((folder / (f.unpacks_to or f.path)).exists() for f in task_class(name).files):
        pytest.skip(f"set NTB_DATA_DIR to a folder that has {name}")
    return folder


def train_briefly(cli, name, folder, options):
    narrow = ",".join("4" * len(task_class(name).training["hidden"]))
    run = cli(
        f"run --task {name} --epochs 1 --json --set hidden={narrow} {options}",
        "--data-dir",
        str(folder),
    )
    assert run.exit_code == 0, run.stderr
    result = json.loads(run.stdout)
    assert result["methods"]["architecture"] == task_class(name).methods["architecture"]
    assert result["data"]["caveat"]
    return result


@pytest.mark.parametrize("name", WRITERS)
def test_task_trains_on_files_in_the_official_format(cli, tmp_path, name):
    written(name, tmp_path)
    options = "--backend torch --set steps=6" + (" --set side=32" if "dvs" in name else "")
    assert train_briefly(cli, name, tmp_path, options)["data"]["steps"] == 6


@pytest.mark.parametrize("name", REAL)
def test_task_trains_on_real_files(cli, name):
    sizes = "--set train_size=6 --set valid_size=2 --set test_size=3"
    result = train_briefly(cli, name, real_folder(name), sizes)
    assert result["data"]["steps"] == task_class(name)().steps
    assert set(result["backends"].values()) == {"numba"}


def test_mnist_learns_and_shows_one_picture_at_every_step(tmp_path):
    batch = whole_batch(load("mnist", real_folder("mnist"), train_size=9, valid_size=9).test)
    assert batch.targets[:5].tolist() == [7, 2, 1, 0, 4]
    assert torch.equal(batch.inputs[0], batch.inputs[9]) and batch.inputs.max() == 1
    sizes = {"train_size": 600, "valid_size": 50, "test_size": 200, "batch_size": 20, "steps": 3}
    assert ntb.run("mnist", out=tmp_path, epochs=2, lr=5e-3, hidden=(4, 8, 64), **sizes).test > 60


def test_fused_kernels_match_the_plain_loop_on_a_repeated_picture():
    def outcome(backend):
        trainer = tiny_trainer(["mlp"], "mnist", hidden=(9,), backend=backend, threshold=0.1)
        loss, _ = trainer.network.backward(next(trainer.data.train.batches(20)))
        return {"loss": loss, "grad": trainer.network.body.layers[0].input.weight.grad}

    real_folder("mnist")
    assert_same(outcome("numba"), outcome("torch"))


def test_a_partial_set_shows_no_published_score(cli, tmp_path, monkeypatch):
    written("shd", tmp_path)
    cell = ntb.Cell("I", "shd", "stbp", False, {"epochs": 1, "hidden": [4]}, value=68.51)
    monkeypatch.setattr(Paper, "cells", lambda _: [cell])
    line = "run --task shd --data-dir ."
    partial = cli(line).stdout
    assert "holds 24 samples, and the published set 10,420" in partial and "68.51" not in partial
    monkeypatch.setattr(task_class("shd"), "published_size", 24)
    assert "68.51" in cli(f"{line} --out whole").stdout


@pytest.mark.parametrize(
    ("plugins", "options"),
    [([], {}), (["sdbp"], {}), (["notd"], {"recipe": "common"}), (["sigmoid"], {})],
)
def test_table_viii_settings_apply_under_any_rule_or_surrogate(plugins, options):
    (settings,) = expand(["cifar10"], plugins, options).cells
    assert settings.methods["architecture"].component.name == "resnet18"
    expected = {"lif.decay": 0.3, "lif.threshold": 1.0, "lr": 0.1, "momentum": 0.9}
    assert expected.items() <= settings.flat().items()


def test_shd_keeps_unit_0_and_the_whole_second(tmp_path):
    sample = ([0, 0.001, 0.0045, 0.998, 1.1], [0, 0, 699, 5, 6])
    for part in ("train", "test"):
        write.spike_file(tmp_path / f"shd/shd_{part}.h5", [sample] * 2, [3, 19])
    for binary, first in [(True, 1), (False, 2)]:
        frames = whole_batch(load("shd", tmp_path, binary=binary).test).inputs[:, 0]
        assert frames.shape == (250, 700)
        assert frames.nonzero().tolist() == [[0, 0], [1, 699], [249, 5]]
        assert frames[0, 0] == first


def test_shd_sums_adjacent_units_over_a_longer_duration(tmp_path):
    sample = ([0, 0.001, 0.002, 0.005, 1.101, 1.3], [0, 4, 5, 699, 6, 7])
    for part in ("train", "test"):
        write.spike_file(tmp_path / f"shd/shd_{part}.h5", [sample] * 2, [3, 19])
    data = load("shd", tmp_path, binary=False, channels=140, duration=1.2, steps=300)
    frames = whole_batch(data.test).inputs[:, 0]
    assert frames.shape == (300, 140)
    assert frames.nonzero().tolist() == [[0, 0], [0, 1], [1, 139], [275, 1]]
    assert frames[0, :2].tolist() == [2, 1]
    with pytest.raises(ntb.UserError, match="does not divide the 700 units"):
        load("shd", tmp_path, channels=128)


def test_n_mnist_events_land_in_the_right_frame_and_pixel(tmp_path):
    written("n-mnist", tmp_path)
    data = load("n-mnist", tmp_path)
    batch = whole_batch(data.test)
    assert batch.targets.tolist() == [0, 1, 2, 3]
    frames = batch.inputs[:, 3].unflatten(1, data.frame)
    assert frames.nonzero().tolist() == [[0, 1, 33, 3], [299, 0, 1, 0]]


def test_n_mnist_loses_no_real_event_in_the_window():
    folder = real_folder("n-mnist")
    path = min((folder / "nmnist/Test/0").glob("*.bin"))
    rows = np.fromfile(path, "u1").reshape(-1, 5).astype(int)
    times = (rows[:, 2] & 127) << 16 | rows[:, 3] << 8 | rows[:, 4]
    test = task_class("n-mnist")().datasets(folder).test
    assert test[0][0].sum() == (times < 300_000).sum()


def test_cifar10_dvs_tests_on_the_last_files_and_keeps_the_remainder(tmp_path):
    task_class("cifar10-dvs")
    write.cifar10_dvs(tmp_path, count=11)
    data = load("cifar10-dvs", tmp_path, train_size=1, valid_size=1)
    batch = whole_batch(data.test)
    assert batch.targets.tolist() == sorted([*range(10)] * 2)
    frames = batch.inputs.unflatten(2, data.frame)
    assert frames[:, 0].sum((1, 2, 3)).tolist() == [2] * 9 + [5]
    # File n has its events in one pixel, which identifies the file.
    assert frames[:, :2].sum((0, 2)).nonzero().tolist() == [[0, 127 - 9, 124], [1, 127 - 10, 124]]


@pytest.mark.parametrize(
    ("writer", "labels", "x", "caveat"),
    [
        (write.dvs_gesture, [0, 1, 4, 3, 10], 5, "holds 10 samples"),
        (write.pre_cut_gestures, [0, 1, 2], 2, "pre-cut"),
    ],
)
def test_dvs_gesture_reads_original_and_pre_cut_files(tmp_path, writer, labels, x, caveat):
    writer(tmp_path)
    data = load("dvs-gesture", tmp_path)
    batch = whole_batch(data.test)
    assert batch.targets.tolist() == labels and caveat in data.caveat
    frames = batch.inputs[:, 2].unflatten(1, data.frame)
    assert frames[:, 1, 100, x].tolist() == [2] * 19 + [7] and frames.sum() == 45


def test_cifar_augments_training_pictures_only(tmp_path):
    written("cifar10", tmp_path)
    data = load("cifar10", tmp_path)
    raw = pickle.loads((tmp_path / "cifar10/cifar-10-batches-py/test_batch").read_bytes())["data"]
    blue = whole_batch(data.test).inputs[0, :, 2048:]
    assert blue.numpy() == pytest.approx((raw[:, 2048:] / 255 - 0.4465) / 0.2010, abs=1e-5)
    plain = load("cifar10", tmp_path, augment=False)
    assert torch.equal(whole_batch(data.valid).inputs, whole_batch(plain.valid).inputs)
    augmented = whole_batch(data.train).inputs[0]
    assert not torch.equal(augmented, whole_batch(plain.train).inputs[0])
    black = torch.isclose(augmented[:, :1024], torch.tensor(-0.4914 / 0.2023))
    assert black.sum(1).min() >= 8 * 8


def test_a_cifar_file_runs_no_code(tmp_path):
    class Intruder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    written("cifar10", tmp_path)
    (tmp_path / "cifar10/cifar-10-batches-py/test_batch").write_bytes(pickle.dumps(Intruder()))
    with pytest.raises(ntb.UserError, match=r"test_batch: it would call \w+.mkdir"):
        load("cifar10", tmp_path)
    assert not (tmp_path / "ran").exists()


def test_gsc_maps_words_to_classes_and_tones_to_mel_bands(tmp_path):
    written("gsc", tmp_path)
    data = load("gsc", tmp_path)
    assert whole_batch(data.train).targets.tolist() == [0, 11, 2, 1]
    inputs, targets, lengths = whole_batch(data.test)
    assert (inputs.shape, targets.tolist(), lengths) == ((101, 3, 40), [0, 11, 2], None)
    # On Slaney's scale 300, 1,000 and 3,000 Hz are 4.5, 15 and 31 mel; bands step by 0.843.
    assert inputs[30].argmax(1).tolist() == [4, 16, 35]
    assert inputs.std((0, 2)).tolist() == pytest.approx([1] * 3, abs=1e-3)


@pytest.mark.parametrize("case", [str.upper, str.lower])
def test_timit_is_cut_into_pieces_and_scaled_by_the_training_range(tmp_path, case):
    task_class("timit")
    write.timit(tmp_path, case)
    data = load("timit", tmp_path, steps=10)
    train, test = whole_batch(data.train), whole_batch(data.test)
    assert train.inputs.shape == (10, 6, 39) and train.lengths is None
    assert test.lengths.tolist() == [10, 10, 3] * 2
    silence, aa = timit.PHONES.index("h#"), timit.PHONES.index("aa")
    assert test.targets.T.flatten()[:23].tolist() == [silence] * 5 + [aa] * 13 + [silence] * 5
    assert train.inputs.amin((0, 1)).tolist() == [0] * 39
    assert train.inputs.amax((0, 1)).tolist() == [1] * 39
    assert test.inputs.max() > 1


def test_timit_is_found_behind_a_link_and_read_once(tmp_path):
    task_class("timit")
    write.timit(tmp_path / "disc")
    (tmp_path / "timit").mkdir()
    for name in ("TIMIT", "timit-again"):
        (tmp_path / "timit" / name).symlink_to(tmp_path / "disc/timit/TIMIT")
    (tmp_path / "timit/loop").symlink_to(tmp_path / "timit")
    assert load("timit", tmp_path).describe() == load("timit", tmp_path / "disc").describe()


def test_aedat_3_gives_only_the_valid_events_of_polarity_packets(tmp_path):
    io, path = pytest.importorskip("tonic.io"), tmp_path / "a.aedat"
    write.aedat3(path, [(1, 2, 1, 10), (3, 4, 0, 20), (5, 6, 1, 30)])
    pixel = 7 << 17 | 8 << 2
    with path.open("ab") as file:
        file.write(struct.pack("<HH8I", 0, 1, 8, 4, 0, 1, 1, 1, 5, 40))  # A trigger.
        file.write(struct.pack("<HH15I", 3, 1, 36, 4, 0, 1, 1, 1, *[1] * 9))  # Motion.
        # After the clock's overflow: an invalid event, a valid one, and unused room.
        file.write(struct.pack("<HH12I", 1, 1, 8, 4, 1, 3, 2, 1, pixel, 50, pixel | 1, 60, 1, 1))
    expected = [(1, 2, 10, 1), (3, 4, 20, 0), (5, 6, 30, 1), (7, 8, 2**31 + 60, 0)]
    assert read_aedat(io, path).tolist() == expected
    path.write_bytes(path.read_bytes()[:-8])
    with pytest.raises(ValueError, match="cut short"):
        read_aedat(io, path)


def test_timit_skips_no_phone():
    labels = timit.frame_labels("0 300 aa\n300 310 ae\n310 320 ah\n320 9000 ao\n", 5)
    assert (labels.tolist(), len(timit.PHONES)) == ([0, 1, 2, 3, 3], 61)


def test_timit_splits_share_no_speaker():
    sets = task_class("timit")().datasets(real_folder("timit"))
    parts = [{r.path.parent for r in s.recordings} for s in (sets.train, sets.valid, sets.test)]
    assert all(parts) and sum(map(len, parts)) == len(set.union(*parts))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-3])


@pytest.mark.parametrize(
    ("name", "pattern", "damage", "cause"),
    [
        ("cifar100", "test", cut_short, "Ran out of input|truncated"),
        ("n-mnist", "*.bin", cut_short, "cut short"),
        ("cifar10-dvs", "*.aedat", cut_short, "cut short"),
        ("cifar10-dvs", "*.aedat", lambda p: p.write_text("<html>"), "#!AER-DAT"),
        ("dvs-gesture", "*.csv", lambda p: p.write_text("1,1000,1045\n"), "startTime_usec"),
        ("gsc", "a_*.wav", lambda p: write.tone(p, 300, rate=8000), "at 8,000 Hz"),
        ("ssc", "*.h5", cut_short, "cut short"),
        ("timit", "SI*.PHN", lambda p: p.write_text("0 9 aa\n9 4000 zz\n"), "line 2"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, pattern, damage, cause):
    written(name, tmp_path)
    damage(path := min(tmp_path.rglob(pattern)))
    with pytest.raises(ntb.UserError, match=f"{path.name}.*({cause})"):
        load(name, tmp_path)


def test_a_missing_extra_gives_the_install_command(cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "tonic.io", None)
    run = cli("run --task n-mnist --data-dir .")
    assert (run.exit_code, 'pip install ".[events]"' in run.stderr) == (2, True)
    assert not (tmp_path / "runs").exists()
