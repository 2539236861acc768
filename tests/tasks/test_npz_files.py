from pathlib import Path

import numpy as np
import pytest

import neurobench_temporal as ntb
from ntb_tasks.own_data.npz_files import read_npz

COUNT, STEPS = 12, 5
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(COUNT, STEPS, 2))
Y = np.arange(COUNT) % 3
REAL = RANDOM.normal(size=(COUNT, STEPS))
BITS = RANDOM.integers(2, size=(COUNT, STEPS))
LENGTHS = STEPS - Y
PADDED = np.where(np.arange(STEPS)[:, None] < LENGTHS[:, None, None], X, np.nan)
LONG = RANDOM.normal(size=(100, 2))


@pytest.fixture
def read(tmp_path):
    def read(arrays, axes="auto", label_per="auto", **reading):
        np.savez(tmp_path / "a.npz", **arrays)
        return read_npz(tmp_path / "a.npz", ntb.Reading(**reading), axes, label_per)

    return read


def listed(arrays):
    return [array.tolist() for array in arrays]


@pytest.mark.parametrize(
    ("arrays", "options"),
    [
        ({"X": PADDED, "y": Y}, {}),
        ({"x": X, "y": Y.astype("S"), "lengths": LENGTHS}, {}),
        ({"data": PADDED.swapaxes(1, 2), "labels": np.eye(3)[Y]}, {"axes": "channels-first"}),
        (
            {"eeg": PADDED, "x": Y, "stage": Y},
            {"input_columns": ("eeg",), "label_column": ("stage",)},
        ),
    ],
)
def test_ways_to_save_classes_and_unequal_lengths_agree(read, arrays, options):
    found = read(arrays, **options)
    assert listed(found.inputs) == [one[:end].tolist() for one, end in zip(X, LENGTHS, strict=True)]
    assert listed(found.targets) == [[str(label)] for label in Y]


@pytest.mark.parametrize(
    ("y", "options", "objective", "per_step"),
    [
        (REAL[:, :1], {}, "regress", False),
        (REAL[:, :3], {}, "regress", False),
        (Y[:, None], {"objective": "regress"}, "regress", False),
        (BITS[:, :3], {}, "multi-label", False),
        (BITS, {"objective": "multi-label"}, "multi-label", False),
        (REAL, {"label_per": "sample"}, "regress", False),
        (REAL, {"label_per": "step"}, "regress", True),
        (X, {}, "regress", True),
        (X > 0, {}, "multi-label", True),
    ],
)
def test_numbers_as_targets(read, y, options, objective, per_step):
    found = read({"x": X, "y": y}, **options)
    assert (found.objective, found.per_step) == (objective, per_step)
    assert np.array_equal(found.targets, y.reshape(COUNT, STEPS, -1) if per_step else y)


def test_classes_at_each_step_lose_their_padding_and_may_be_missing(read):
    y = np.tile([2, ntb.UNLABELLED, 0, 1, 7], (COUNT, 1))
    found = read({"x": PADDED, "y": y})
    assert (found.objective, found.per_step) == ("classify", True)
    assert found.targets[2].tolist() == [["2"], [""], ["0"]]


def test_groups_and_splits_are_read_and_other_arrays_are_listed(read):
    split = ["Train", "val", "test"] * 4
    found = read({"x": X, "y": Y, "subject": Y + 7, "split": split, "age": Y})
    assert (found.groups[:3], found.parts[:3]) == (["7", "8", "9"], ["train", "valid", "test"])
    assert found.schema.roles["age"] == "ignored"
    assert read({"x": X, "y": Y, "age": Y}, group_column="age").groups[:2] == ["0", "1"]
    parts = read({"x_train": X, "y_train": Y, "X_val": X[:2], "y_val": Y[:2]}).parts
    assert parts == ["train"] * COUNT + ["valid"] * 2


def test_one_recording_is_cut_where_its_group_changes(read):
    arrays = {"x": LONG, "y": np.arange(100) // 50, "groups": ["a"] * 30 + ["b"] * 70}
    found = read(arrays, windowed=True)
    assert (listed(found.inputs), found.groups) == (listed(np.split(LONG, [30])), ["a", "b"])
    assert found.targets[1].ravel().tolist() == ["0"] * 20 + ["1"] * 50


def test_forecast_of_one_recording_or_of_several(read):
    found = read({"x": LONG.T}, "channels-first", objective="forecast", label_column=("2",))
    assert np.array_equal(found.inputs, [LONG]) and np.array_equal(found.targets, [LONG[:, 1:]])
    assert len(read({"x": REAL}, "samples-first", objective="forecast").inputs) == COUNT


def test_a_file_to_predict_is_read_with_the_stored_names_and_axes(read):
    arrays = {"eeg": X.swapaxes(1, 2), "y": Y}
    schema = read(arrays, "channels-first", input_columns=("eeg",)).schema
    found = read({"eeg": X[:2, :2].swapaxes(1, 2)}, schema=schema)
    assert np.array_equal(found.inputs, X[:2, :2]) and found.targets is None
    assert np.array_equal(read({"x": X[0].T}, schema=schema).inputs, X[:1])
    with pytest.raises(ntb.UserError, match="5 channels, and the model has 2"):
        read({"x": X}, schema=schema)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"x": X}, {}, "has the arrays x. Expected x and y"),
        ({"x": X, "y": Y[1:]}, {}, "one for each of the 12 samples"),
        ({"x": PADDED[:, ::-1], "y": Y}, {}, "sample 1: value 1 of channel 1 is missing"),
        ({"x": X.swapaxes(1, 2), "y": Y}, {}, "axes=channels-first"),
        ({"x": REAL}, {"objective": "forecast"}, "axes=samples-first"),
        ({"x": X, "y": REAL}, {}, "label_per=step"),
        ({"x": X, "y": BITS}, {}, "label_per=step"),
        ({"x": X, "y": BITS[:, :3] + 1}, {}, "objective=regress"),
        ({"x": X, "y": Y, "labels": Y}, {}, "both y and labels .*label_column"),
        ({"x": X, "y": Y, "user": Y, "patient": Y}, {}, "group_column"),
        ({"x": X, "y": Y, "split": Y}, {}, "'0'. Expected train, valid or test"),
        ({"x": X, "y": Y, "groups": Y[1:]}, {}, r"Expected \[12\]"),
        ({"x": X, "y": PADDED[:, -1]}, {}, "sample 1: a target is missing"),
        ({"x": X, "y": Y}, {"objective": "multi-label"}, "only 0 and 1"),
        ({"x": X, "y": Y}, {"time_column": "t"}, "time_column does not apply"),
        ({"x": X, "y": Y}, {"group_column": "who"}, "has the arrays x, y"),
    ],
)
def test_a_broken_or_ambiguous_archive_gets_a_message(read, arrays, options, message):
    with pytest.raises(ntb.UserError, match=message):
        read(arrays, **options)


def test_an_archive_that_is_cut_anywhere_gets_a_message(read, tmp_path):
    read({"x": X, "y": Y})
    whole = (tmp_path / "a.npz").read_bytes()
    for end in range(0, len(whole) - 1, 211):
        (tmp_path / "cut.npz").write_bytes(whole[:end])
        with pytest.raises(ntb.UserError, match=r"cut\.npz is cut short"):
            read_npz(tmp_path / "cut.npz", ntb.Reading())


def test_an_archive_is_never_unpickled(read, tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "unpickled",)

    with pytest.raises(ntb.UserError, match="Python objects"):
        read({"x": X, "y": np.array([Marker()] * COUNT)})
    assert not (tmp_path / "unpickled").exists()
