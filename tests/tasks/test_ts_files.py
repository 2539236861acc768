import pytest

import neurobench_temporal as ntb
from ntb_tasks.own_data.ts_files import read_ts

CLASSES = "# Walks\n@classLabel true run sit\n@data\n1,2,3:4,5,6:run\n7,8:9,10:sit\n"
VALUES = [[[1, 4], [2, 5], [3, 6]], [[7, 9], [8, 10]]]
REAL = CLASSES.replace("classLabel true run sit", "targetLabel true").replace("run", "0.5")
STAMPED = "@timeStamps true\n@classLabel true run sit\n@data\n"


@pytest.fixture
def read(tmp_path):
    def read(text, time_step=None, **reading):
        (tmp_path / "a.ts").write_bytes(text.encode())
        return read_ts(tmp_path / "a.ts", ntb.Reading(**reading), time_step)

    return read


def listed(arrays):
    return [array.tolist() for array in arrays]


@pytest.mark.parametrize(
    "text", [CLASSES, "\ufeff" + CLASSES.replace("\n", "\r\n\r\n"), CLASSES.replace(":", " : ")]
)
def test_classes_channels_and_unequal_lengths(read, text):
    found = read(text)
    assert (listed(found.inputs), listed(found.targets)) == (VALUES, [["run"], ["sit"]])


def test_labels_match_the_header_whatever_their_spelling(read):
    found = read("@classLabel true 1 Cafe\u0301\n@data\n1,2:1.0\n3,4:CAFÉ")
    assert listed(found.targets) == [["1.0"], ["CAFÉ"]]


def test_target_label_means_regression(read):
    found = read(REAL.replace("sit", "-2e3"))
    assert (found.objective, listed(found.targets)) == ("regress", [[0.5], [-2000]])


def test_forecast_predicts_the_chosen_channels(read):
    found = read(CLASSES, objective="forecast", label_column=("2",))
    assert listed(found.targets) == [[[4], [5], [6]], [[9], [10]]]


@pytest.mark.parametrize(
    "stamp",
    [
        str,
        lambda n: f"{n / 10}",
        lambda n: f"{1_700_000_000_000_000_000 + n}",
        lambda n: f"2024-01-31 23:59:0{n}",
        lambda n: f"2024-0{n + 1}-01",
    ],
)
def test_time_stamps_order_the_values(read, stamp):
    rows = (
        "({2},3),({0},1),({1},2):({0},4),({1},5),({2},6):run\n({3},8),({2},7):({2},9),({3},10):sit"
    )
    assert listed(read(STAMPED + rows.format(*map(stamp, range(4)))).inputs) == VALUES


def test_time_step_takes_the_latest_values_and_is_stored(read):
    text = STAMPED + "(0,1),(1,2),(2.5,3):(1,4),(2,?),(3,5):run"
    found = read(text, time_step=1)
    assert listed(found.inputs) == [[[1, 4], [2, 4], [2, 4], [3, 5]]]
    assert listed(read(text, schema=found.schema).inputs) == listed(found.inputs)


@pytest.mark.parametrize(
    "text",
    ["@classLabel false\n@data\n1,2:3,4", "@data\n1,2:3,4", "@classLabel true a\n@data\n1,2:3,4:?"],
)
def test_a_file_to_predict_needs_no_labels(read, text):
    found = read(text, schema=read(CLASSES).schema)
    assert (listed(found.inputs), found.targets) == ([[[1, 3], [2, 4]]], None)


def test_a_file_to_predict_must_have_the_stored_channels_and_gaps(read):
    schema = read(STAMPED + "(0,1),(1,2):run").schema
    with pytest.raises(ntb.UserError, match="2 channels, and the model has 1"):
        read(CLASSES, schema=schema)
    with pytest.raises(ntb.UserError, match="gap of 5 after value 1 where 1 is usual"):
        read(STAMPED + "(0,1),(5,2):run", schema=schema)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLASSES.replace("2", "?"), {}, "line 4: value 2 of channel 1 is missing"),
        (CLASSES.replace("2,", ""), {}, "line 4 has channels of 2 and of 3 values"),
        (CLASSES[:-3], {}, "line 5 .* cut short"),
        (REAL[:-5], {}, "line 5 .* cut short"),
        (CLASSES + "1,2:run", {}, "line 6 has 1 channels"),
        ("@equalLength true\n" + CLASSES, {}, "line 5 has 3 values"),
        (REAL, {}, "line 5: the target is 'sit'"),
        ("@classLabel false\n@data\n1,2", {}, "no labels"),
        (CLASSES, {"objective": "multi-label"}, "has one label"),
        (CLASSES, {"group_column": "who"}, "group_column does not apply"),
        (CLASSES, {"time_step": 1}, "no time stamps"),
        (STAMPED + "(0,1),(1,2),(2,3),(9,4):run", {}, "line 4: .* uneven.*time_step=1"),
        (STAMPED + "(0,1),(1,2):(1,3),(2,4):run", {}, "different time stamps.*time_step=1"),
        (STAMPED + "(0,1),(0,2):run", {}, "two values at one time"),
        (STAMPED + "(01/02/2024,1):run", {}, "time stamp '01/02/2024'"),
        (STAMPED + "(0,1),2:run", {}, "expected pairs"),
        (STAMPED + "(0,1),(1e9,2):run", {"time_step": 1e-9}, "Raise time_step"),
    ],
)
def test_a_broken_file_gets_a_message(read, text, options, message):
    with pytest.raises(ntb.UserError, match=message):
        read(text, **options)
