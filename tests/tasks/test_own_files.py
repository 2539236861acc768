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
HEADER = "label," + ",".join(f"t{t}" for t in range(STEPS))


def joined(values):
    return ",".join(map(str, values))


ROWS = [f"{word},{joined(one[:, 0])}" for word, one in zip(WORDS, VALUES, strict=True)]
CLEAN = "\n".join(ROWS)
NAMED = f"{HEADER}\n{CLEAN}"
TS = "# A comment\n@classLabel true run sit walk\n@data\n" + "\n".join(
    f"{joined(one[:end, 0])}:{joined(one[:end, 1])}:{word}"
    for word, one, end in zip(WORDS, VALUES, LENGTHS, strict=True)
)
STEP_ROWS = [
    f"s{n},{t},{joined(VALUES[n, t])},{WORDS[n]}" for n in range(COUNT) for t in range(LENGTHS[n])
]
LONG = "\n".join(["sample,time,x,y,activity", *STEP_ROWS])
PADDED = np.where(np.arange(STEPS)[:, None] < np.reshape(LENGTHS, (-1, 1, 1)), VALUES, np.nan)
FRAME = pd.DataFrame(VALUES[..., 0]).assign(label=WORDS)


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


def with_cell(text, line, column, cell):
    rows = [row.split(",") for row in text.split("\n")]
    rows[line - 1][column : column + 1] = [] if cell is None else [cell]
    return "\n".join(map(",".join, rows))


SAVED = {
    "header": NAMED,
    "header of other words": f"Klasse,a,b,c,d,e,f\n{CLEAN}",
    "header of numbers": f"Klasse,1,2,3,4,5,6\n{CLEAN}",
    "header of times": f"Label,0.0,0.1,0.2,0.3,0.4,0.5\n{CLEAN}",
    "titles": f"Walks of May, 2nd batch\nRate,100\n\n{NAMED}",
    "padded title": f"Walks,,,,,,\n,,,,,,\n{CLEAN}",
    "units": f"{HEADER}\n-,g,g,g,g,g,g\n{CLEAN}",
    "german": "sep=;\n" + NAMED.replace(",", ";").replace(".", ","),
    "tabs and decimal commas": CLEAN.replace(",", "\t").replace(".", ","),
    "quoted decimal commas": "\n".join(
        ",".join(f'"{cell.replace(".", ",")}"' for cell in row.split(",")) for row in ROWS
    ),
    "spaces": CLEAN.replace(",", "   "),
    "windows": "\ufeff" + NAMED.replace("\n", "\r\n\r\n") + "\r\n,,,,,,\r\n",
    "trailing separator": NAMED.replace("\n", ",\n") + ",",
    "letter case": "\n".join([*ROWS[:3], *(f" {row.title()}" for row in ROWS[3:])]),
    "joined files": "\n".join([HEADER, *ROWS[:9], HEADER, *ROWS[9:]]),
    "pandas": FRAME.to_csv(),
    "label last": FRAME.to_csv(header=False, index=False),
    "other columns": FRAME.rename(columns={t: f"t{t}" for t in range(STEPS)})
    .assign(age=31, note="ok")
    .iloc[:, ::-1]
    .to_csv(),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_table_dialect_gives_the_same_data(read, form):
    assert read(SAVED[form]) == read(CLEAN)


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


def test_numbers_as_labels_sort_by_size_whatever_their_spelling(read):
    labels = ["10", "2", "-1", "1.0e+01", "2.0", "-1"] * 4
    rows = [f"{label}\t" + row.partition(",")[2] for label, row in zip(labels, ROWS, strict=True)]
    assert read("\n".join(rows).replace(",", "\t"), "a.tsv")["class_names"] == ["-1", "2", "10"]


def test_a_first_sample_that_resembles_a_header_is_kept(read):
    for text in (CLEAN.replace("run", "target"), "\n".join(["run,1,2,3,4,5,6", *ROWS[1:]])):
        assert sum(read(text)["sizes"].values()) == COUNT


def test_a_column_may_give_the_split(read):
    table = FRAME.assign(split=["Test"] * 9 + ["train"] * 15).to_csv(index=False)
    assert read(table)["sizes"] == {"train": 12, "valid": 3, "test": 9}


def test_two_columns_that_could_be_the_label_need_a_choice(read):
    text = "\n".join(f"{n % 2},{joined(VALUES[n, :, 0])},{n % 3}" for n in range(COUNT))
    with pytest.raises(ntb.UserError, match="label_column"):
        read(text)
    assert read(text, label_column="last")["class_names"] == ["0", "1", "2"]
    assert read(text, label_column="1")["class_names"] == ["0", "1"]


BROKEN = [
    ("a.csv", with_cell(NAMED, 5, 2, ""), "line 5: value 2 is missing"),
    ("a.csv", with_cell(NAMED, 5, 2, "NaN"), "line 5: value 2 is missing"),
    ("a.csv", with_cell(NAMED, 5, 6, ""), "line 5: the last value is missing"),
    ("a.csv", with_cell(NAMED, 5, 2, "1e99"), "line 5: value 2 is infinite or too large"),
    ("a.csv", with_cell(CLEAN, 1, 1, "#DIV/0!"), "line 1: found '#DIV/0!'"),
    ("a.csv", with_cell(NAMED, 5, 0, ""), "line 5: the label is missing"),
    ("a.csv", with_cell(NAMED, 5, 0, "wlak"), "line 5: no other sample has the label 'wlak'"),
    ("a.csv", with_cell(NAMED, 5, 2, None), "line 5 has 6 cells"),
    ("a.csv", with_cell(NAMED, 5, 2, "1,2"), "line 5 has 8 cells"),
    ("a.csv", f"run,,,,,,\n{CLEAN}", "line 1: this sample has no values"),
    ("a.csv", f"run,0.5\n{CLEAN}", "line 1 has 2 cells"),
    ("a.csv", with_cell(NAMED, 5, 2, '"1,234"'), "line 5: the mark in '1,234'"),
    ("a.csv", "a;1.234;987\nb;12;13\n" * 4, "line 1: the mark in '1.234'"),
    ("a.csv", "\n".join(ROWS[::3]), "line 1: .* single class"),
    ("a.csv", with_cell(NAMED, 3, 0, "läuft").encode("latin-1"), "line 3: not UTF-8"),
    ("a.csv", "", "no rows"),
    ("a.csv", with_cell(LONG, 4, 4, "sit"), "line 4: sample 's0' has the label 'sit'"),
    ("a.csv", with_cell(LONG, 4, 1, "0"), "line 4: sample 's0' already has this time"),
    ("a.csv", with_cell(LONG, 4, 2, ""), "line 4: a value is missing"),
    ("a.csv", "time,x,label\n0,1.5,a\n1,2.5,a\n2,1.5,b\n3,0.5,b", "Add a column `sample`"),
]


@pytest.mark.parametrize(("name", "content", "message"), BROKEN, ids=[b[2] for b in BROKEN])
def test_error_for_a_broken_file_gives_its_name_and_line(read, name, content, message):
    with pytest.raises(ntb.UserError, match=f"{name}.*{message}"):
        read(content, name)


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
