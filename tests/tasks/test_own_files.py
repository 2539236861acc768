"""Every way of saving the same samples gives the same data, and a broken file a message."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import neurobench_temporal as ntb
from ntb_tasks.own_data import OwnData
from ntb_tasks.own_data.layout import find_parts, split_name

COUNT, STEPS = 24, 6
VALUES = np.random.default_rng(0).normal(3, 2, (COUNT, STEPS, 2)).round(4)
WORDS = [("run", "sit", "walk")[n % 3] for n in range(COUNT)]
LENGTHS = [STEPS - n % 4 for n in range(COUNT)]


def joined(values):
    return ",".join(map(str, values))


ROWS = [f"{word},{joined(one[:, 0])}" for word, one in zip(WORDS, VALUES, strict=True)]
CLEAN = "\n".join(ROWS)
TS = "# A comment\n@classLabel true run sit walk\n@data\n" + "\n".join(
    f"{joined(one[:end, 0])}:{joined(one[:end, 1])}:{word}"
    for word, one, end in zip(WORDS, VALUES, LENGTHS, strict=True)
)
STEP_ROWS = [
    f"s{n},{t},{joined(VALUES[n, t])},{WORDS[n]}" for n in range(COUNT) for t in range(LENGTHS[n])
]
LONG = "\n".join(["sample,time,x,y,activity", *STEP_ROWS])
PADDED = np.where(np.arange(STEPS)[:, None] < np.reshape(LENGTHS, (-1, 1, 1)), VALUES, np.nan)


def load(path, **options):
    return OwnData(path=str(path), **options).load(Path())


@pytest.fixture
def read(tmp_path):
    def read(content, name="a.csv", **options):
        path = tmp_path / name
        if isinstance(content, dict):
            np.savez(path, **content)
        else:
            path.write_bytes(content if isinstance(content, bytes) else content.encode())
        described = load(path, **options).describe()
        return described | {"schema": None, "channels": None}

    return read


def test_inputs_are_standardised_with_training_statistics(tmp_path):
    np.savez(
        tmp_path / "a.npz",
        **{"x_train": PADDED, "y_train": WORDS, "x_test": PADDED + 50, "y_test": WORDS},
        **{"X_val": PADDED - 9, "y_val": WORDS},
    )
    data = load(tmp_path / "a.npz")
    (batch,) = data.test.batches(COUNT)
    expected = (PADDED + 50 - np.nanmean(PADDED, (0, 1))) / np.nanstd(PADDED, (0, 1))
    np.testing.assert_allclose(batch.inputs.transpose(0, 1), np.nan_to_num(expected), rtol=1e-6)
    assert batch.lengths.tolist() == LENGTHS
    assert [data.class_names[target] for target in batch.targets] == WORDS


def test_held_out_samples_do_not_affect_the_scaling(tmp_path):
    np.savez(tmp_path / "a.npz", x=VALUES, y=WORDS)
    (batch,) = load(tmp_path / "a.npz").train.batches(COUNT)
    torch.testing.assert_close(batch.inputs.mean((0, 1)), torch.zeros(2))


def test_binary_channels_are_not_scaled_and_a_constant_channel_becomes_zero(tmp_path):
    np.savez(
        tmp_path / "a.npz", x=np.dstack([VALUES[..., 0] > 3, VALUES[..., 1] * 0 + 0.1]), y=WORDS
    )
    (batch,) = load(tmp_path / "a.npz").train.batches(COUNT)
    assert batch.inputs[..., 0].unique().tolist() == [0, 1]
    assert batch.inputs[..., 1].abs().max() < 1e-9


def test_all_formats_hold_channels_and_unequal_lengths_alike(read):
    expected = read(TS, "a.ts")
    assert (expected["steps"], expected["class_names"]) == (STEPS, ["run", "sit", "walk"])
    mixed = sorted(STEP_ROWS, key=lambda row: row.split(",")[1] != "2")
    names = [f"{channel}_{t}" for t in range(STEPS) for channel in "xy"]
    wide = pd.DataFrame(PADDED.reshape(COUNT, -1), columns=names).assign(label=WORDS)
    assert read(TS.upper().replace("\n", "\r\n"), "A.TS")["hash"] == expected["hash"]
    assert read(LONG) == expected
    assert read("\n".join(["id,t,x,y,class", *mixed])) == expected
    assert read(wide.to_csv()) == read(wide.to_csv(na_rep="NaN")) == expected
    assert read({"X": PADDED, "y": WORDS}, "a.npz") == expected
    assert read({"x": VALUES, "y": np.bytes_(WORDS), "lengths": LENGTHS}, "a.npz") == expected
    swapped = {"data": PADDED.swapaxes(1, 2), "labels": np.eye(3)[np.arange(COUNT) % 3]}
    assert read(swapped, "a.npz", axes="channels-first")["hash"] == expected["hash"]


def test_splits_are_seeded_stratified_and_disjoint(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.arange(102.0)[:, None], y=[0] * 80 + [1] * 20 + [2] * 2)

    def members(**options):
        data = load(tmp_path / "a.npz", **options)
        return [split.starts.tolist() for split in (data.train, data.valid, data.test)]

    for seed in range(10):
        train, valid, test = members(data_seed=seed)
        assert sorted(train + valid + test) == list(range(102))
        assert (sum(n < 80 for n in test), len(test), len(valid)) == (16, 20, 16)
        assert max(train) >= 100
    assert members() == members() != members(data_seed=1)
    assert members(train_size=10)[1:] == members()[1:]
    with pytest.raises(ntb.UserError, match="test_size = 100, but 99"):
        members(test_size=100)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("GunPoint_TRAIN", ("GunPoint", "train")),
        ("UnitTest_TRAIN", ("UnitTest", "train")),
        ("trainData", ("", "train")),
        ("walks-val-2", ("walks_2", "valid")),
        ("contest_values", ("contest_values", None)),
        ("TESTAMENT", ("TESTAMENT", None)),
    ],
)
def test_split_name_recognises_train_valid_and_test_as_whole_words(name, expected):
    assert split_name(name) == expected


def test_a_folder_or_any_of_its_files_finds_the_parts(tmp_path):
    for name in ("a_TRAIN.csv", "a_test.csv", "README.txt", "notes.csv", "._a_TRAIN.csv"):
        (tmp_path / name).write_text(CLEAN)
    parts = {"train": tmp_path / "a_TRAIN.csv", "test": tmp_path / "a_test.csv"}
    assert [find_parts(path) for path in (tmp_path, *parts.values())] == [parts] * 3
    parts["test"].write_text(CLEAN.replace("sit", "lie"))
    with pytest.raises(ntb.UserError, match=r"a_test\.csv, line 2: no training sample .* 'lie'"):
        load(tmp_path)
    (tmp_path / "b_train.csv").touch()
    with pytest.raises(ntb.UserError, match=r"a_TRAIN\.csv, b_train\.csv"):
        find_parts(tmp_path)
