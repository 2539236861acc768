"""A column gets its role from its values, and an ambiguous table names the flag that settles it."""

import json
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.io import wavfile

import neurobench_temporal as ntb
from ntb_tasks.own_data.tables import read_table

N, T = 40, 12
SAMPLE, STEP, ROW = np.repeat(np.arange(N), T), np.tile(np.arange(T), N), np.arange(N * T)
CLASS = np.arange(N) // (N // 2)
WORD = np.array(["run", "walk"])


def noise(size=N * T, seed=0):
    return np.random.default_rng(seed).normal(size=size).round(3)


def steps(**columns):
    """A row for each step, with the file sorted by class."""
    signals = {"x": noise(), "a": noise(seed=1)}
    return pd.DataFrame({"sample": SAMPLE, **signals, **columns, "label": WORD[CLASS][SAMPLE]})


def rows(**columns):
    """A row for each sample."""
    return pd.DataFrame(noise((N, T))).add_prefix("t").assign(**columns, label=WORD[CLASS])


def dates(form, start="2024-02-01", every="h", count=N * T):
    return pd.date_range(start, periods=count, freq=every).strftime(form)


@pytest.fixture
def read(tmp_path):
    def read(table, name="a.csv", header=True, **options):
        text = table if isinstance(table, str) else table.to_csv(index=False, header=header)
        (tmp_path / name).write_text(text, encoding="utf-8")
        lists = ("label_column", "input_columns", "sample_columns")
        options = {k: tuple(v.split(",")) if k in lists else v for k, v in options.items()}
        return read_table(tmp_path / name, ntb.Reading(**options))

    return read


@pytest.fixture
def flags(read):
    def flags(table, naming, **options):
        """Return the options that the refusal of a table offers."""
        with pytest.raises(ntb.UserError, match=naming) as refusal:
            read(table, **options)
        found = re.findall(r"--set (\w+)=(\S+?)[.,]?(?:\s|$)", str(refusal.value))
        return [{key: value} for key, value in found]

    return flags


def shapes(recordings):
    return len(recordings.inputs), {one.shape for one in recordings.inputs}


NO_SIGNALS = {
    "running clock": ROW / 50,
    "restarting clock": STEP / 50,
    "rounded clock": (ROW / 30).round(2),
    "jittered clock": 1.7e9 + ROW / 50 + noise(seed=2) / 1000,
    "jittered restarting clock": STEP / 50 + noise(seed=2) / 1000,
    "nanoseconds": 1_700_000_000_000_000_000 + ROW * 20_000_000,
    "coarse clock": ROW // 5,
    "counter that wraps": ROW % 16,
    "row numbers": ROW + 1,
    "dates": dates("%Y-%m-%dT%H:%M:%S+01:00"),
    "day first": dates("%d/%m/%Y %H:%M"),
    "month first": dates("%m/%d/%y %I:%M %p"),
    "time of day": dates("%H:%M:%S", "2024-02-01 23:55:55", "s"),
    "class code": CLASS[SAMPLE] * 3 + 1,
    "class as truth": CLASS[SAMPLE] == 1,
    "another id": 7000 + SAMPLE * 3,
    "weight": noise(N)[SAMPLE],
    "blocks": SAMPLE // 5,
    "one value": np.full(N * T, 1600),
}


@pytest.mark.parametrize("kind", NO_SIGNALS)
def test_a_column_that_is_no_signal_is_an_input_only_if_named(read, kind):
    table = steps(Größe=NO_SIGNALS[kind])
    found = read(table)
    assert found.schema.channels == ("x", "a")
    assert found.schema.reasons["Größe"]
    np.testing.assert_array_equal(np.concatenate(found.inputs), table[["x", "a"]])
    assert shapes(found) == (N, {(T, 2)})
    if pd.api.types.is_numeric_dtype(table["Größe"]):
        assert read(table, input_columns="GRÖSSE,x").schema.channels == ("x", "Größe")


SIGNALS = {
    "rises in one class and falls in the other": STEP * (2 * CLASS[SAMPLE] - 1),
    "rises in one sample": np.where(SAMPLE == 0, STEP, noise(seed=2)),
    "random walk": noise(seed=2).cumsum().round(3),
    "slow and coarse": (2 * np.sin(ROW / 9)).round(),
    "switch": (STEP > SAMPLE % 9).astype(int),
    "yes or no": np.where(noise(seed=2) > 0, "Yes", "no"),
    "true or false": noise(seed=2) > 1,
    "silent": 0 * ROW,
}


@pytest.mark.parametrize("kind", SIGNALS)
def test_a_signal_is_an_input_in_the_order_of_the_file(read, kind):
    found = read(steps(b=SIGNALS[kind]))
    expected = SIGNALS[kind] == "Yes" if kind == "yes or no" else SIGNALS[kind]
    assert (found.schema.channels, len(found.inputs)) == (("x", "a", "b"), N)
    np.testing.assert_array_equal(np.concatenate(found.inputs)[:, 2], expected)


DOUBTFUL = {
    "irregular clock": np.abs(noise(seed=2)).cumsum() ** 1.1,
    "very jittered clock": ROW + noise(seed=2),
    "growth": np.sqrt(STEP + 1.0) * (1 + SAMPLE / 9),
    "slope tells the class": STEP * (1 + 0.3 * CLASS[SAMPLE]) + noise(seed=2) / 50,
}


@pytest.mark.parametrize("kind", DOUBTFUL)
def test_a_column_that_may_be_a_clock_or_a_signal_needs_a_choice(read, flags, kind):
    table = steps(b=DOUBTFUL[kind])
    offered = [read(table, **flag).schema.channels for flag in flags(table, "'b'")]
    assert offered == [("x", "a", "b"), ("x", "a")]


def test_a_rising_column_of_a_tiny_table_needs_a_choice(flags):
    table = "id,x,z,label\na,1.5,3,u\na,2.1,1,u\nb,0.2,2,v\nb,0.4,4,v"
    assert flags(table, "'x'")[0] == {"input_columns": "x,z"}


def test_a_temperature_called_t_does_not_order_the_rows(read, flags):
    table = steps(T=noise(seed=2))
    assert read(table.assign(sek=STEP / 10)).schema.channels == ("x", "a", "T")
    assert read(table, **flags(table, "'T'")[1]).schema.channels == ("x", "a", "T")


HEADERS = [
    ("Teiln", "Durchgang", "Sekunden", "Bewegung"),
    ("voluntario", "repetición", "segundos", "actividad"),
    ("人员", "次数", "秒", "动作"),
]


@pytest.mark.parametrize("names", HEADERS, ids=["German", "Spanish", "Chinese"])
@pytest.mark.parametrize("clock", [STEP / 50, ROW / 50, None], ids=["restarts", "runs", "none"])
def test_people_trials_and_times_are_found_under_any_name(read, names, clock):
    person, trial, time, label = names
    table = pd.DataFrame({person: [f"P{n:02}" for n in SAMPLE // 4], trial: SAMPLE % 4 + 1})
    table = table.assign(**{} if clock is None else {time: clock}, x=noise(), a=noise(seed=1))
    found = read(table.assign(**{label: WORD[SAMPLE % 2]}))
    roles = {person: "group", trial: "sample", "x": "input", "a": "input", label: "label"}
    assert found.schema.roles == roles | ({} if clock is None else {time: "time"})
    assert shapes(found) == (N, {(T, 2)})
    assert (found.ids[5], found.groups[5], found.targets[5].tolist()) == ("P01/2", "P01", ["walk"])


@pytest.mark.parametrize("order", ["shuffled", "by time", "reversed"])
@pytest.mark.parametrize("names", [("sample", "time"), ("Nr", "Takt")])
def test_rows_may_come_in_any_order(read, flags, order, names):
    table = steps(time=STEP).rename(columns=dict(zip(("sample", "time"), names, strict=True)))
    mixed = {"shuffled": np.argsort(noise(seed=3)), "by time": np.argsort(STEP, kind="stable")}
    table_in_order = table.iloc[mixed.get(order, ROW[::-1])]
    is_clear = "time" in names or order == "shuffled"
    found = read(table_in_order, **{} if is_clear else flags(table_in_order, "Takt")[0])
    by_id = np.concatenate([found.inputs[n] for n in np.argsort(np.array(found.ids, int))])
    np.testing.assert_array_equal(by_id, table[["x", "a"]])


def test_a_falling_count_may_be_the_time_of_a_reversed_file(read, flags):
    table = steps(Takt=STEP)[::-1]
    backwards, forwards = (read(table, **flag).inputs[0] for flag in flags(table, "'Takt'"))
    np.testing.assert_array_equal(backwards, forwards[::-1])


@pytest.mark.parametrize("time", [{}, {"time": STEP}], ids=["no time", "time"])
def test_samples_that_each_class_numbers_afresh_stay_apart(read, time):
    table = steps(**time).assign(sample=SAMPLE % (N // 2))
    found = read(table)
    assert (shapes(found), found.per_step) == ((N, {(T, 2)}), False)
    assert len(read(table.drop(columns="label"), schema=found.schema).inputs) == N


def test_a_restarting_clock_divides_a_table_without_names(read):
    assert shapes(read(steps(k=STEP).drop(columns="sample"))) == (N, {(T, 2)})


def test_a_name_that_returns_is_not_joined_in_silence(read, flags):
    table = steps().assign(sample=SAMPLE % 10 + 10 * CLASS[SAMPLE])
    assert shapes(read(table, **flags(table, "returns")[0])) == (N // 2, {(2 * T, 2)})


@pytest.mark.parametrize("shape", [steps, rows])
def test_a_column_that_nests_samples_is_the_group_or_needs_a_choice(read, flags, shape):
    each = SAMPLE if shape is steps else np.arange(N)
    found = read(shape(Tier=each // 4, Alter=each // 4 % 5 + 20))
    assert found.groups == [str(n // 4) for n in range(N)]
    mixed = shape(Tier=each % 8)
    named, free = (read(mixed, **flag) for flag in flags(mixed, "'Tier'"))
    assert (named.groups[:9], free.groups) == (list("012345670"), None)
    assert named.inputs[0].shape == free.inputs[0].shape == found.inputs[0].shape


def test_a_column_called_group_is_the_label_if_nothing_else_is(read):
    found = read(steps().rename(columns={"label": "group"}))
    assert (found.schema.roles["group"], found.groups) == ("label", None)


def test_a_split_is_known_by_its_values(read):
    found = read(steps(Teil=np.where(SAMPLE % 4, "Training", "test")).assign(sample=SAMPLE // 2))
    assert (found.schema.roles["Teil"], found.parts[:3]) == ("split", ["test", "train", "train"])


def test_labels_names_and_groups_stay_as_written(read):
    table = steps(subject=np.array(["007", "7", "07", "70"])[SAMPLE % 4])
    table["sample"] = [f"1.{n + 1}" for n in SAMPLE]
    found = read(table.assign(label=np.array(["NA", "None", "EU"])[SAMPLE % 3]))
    assert (found.ids[0], found.ids[9], found.groups[:2]) == ("1.1/007", "1.10/7", ["007", "7"])
    assert [target[0] for target in found.targets[:3]] == ["NA", "None", "EU"]


ROW_EXTRAS = {
    "row numbers": np.arange(N),
    "shuffled numbers": np.argsort(noise(N)),
    "clock": 1.7e9 + np.arange(N) * 60.5,
    "class code": CLASS + 1,
    "scaled class code": CLASS / 2 + 0.25,
    "blocks": np.arange(N) // 5,
}


@pytest.mark.parametrize("kind", ROW_EXTRAS)
@pytest.mark.parametrize("header", ["numbered", "none"])
def test_a_row_for_each_sample_holds_only_its_steps(read, kind, header):
    table = rows(v=ROW_EXTRAS[kind])[["v", *rows()]]
    found = read(table) if header == "numbered" else read(table, header=False, sample_columns="row")
    np.testing.assert_array_equal(np.stack(found.inputs)[..., 0], noise((N, T)))


def test_a_recoding_amid_the_steps_is_refused(read, flags):
    table = rows().assign(t5=CLASS / 2 + 0.25)
    kept, dropped = (read(table, **flag) for flag in flags(table, "'t5'"))
    assert (len(kept.inputs[0]), len(dropped.inputs[0])) == (T, T - 1)


def test_numbered_columns_beside_blocks_may_be_steps_or_channels(read, flags):
    table = steps().rename(columns={"sample": "Probe", "x": "K1", "a": "K2"})
    as_steps, as_rows = (read(table, **flag) for flag in flags(table, "one step"))
    assert (shapes(as_steps), shapes(as_rows)) == ((N, {(T, 2)}), (N * T, {(2, 1)}))


def test_options_take_numbers_where_there_is_no_header(read):
    options = {"sample_columns": "1", "time_column": "4", "group_column": "5", "label_column": "6"}
    found = read(steps(k=-STEP, g=SAMPLE % 5), header=False, input_columns="2..3", **options)
    assert " ".join(found.schema.roles.values()) == "sample input input time group label"
    np.testing.assert_array_equal(found.inputs[0][:, 0], noise()[:T][::-1])


def test_a_label_that_varies_belongs_to_steps_and_its_recodings_are_left_out(read):
    phase = (STEP + SAMPLE) // 3 % 3
    words = np.where(STEP == 0, "", np.array(["a", "b", "c"])[phase])
    codes = {"code": phase * 2, **{f"is_{k}": phase == n for n, k in enumerate("abc")}}
    found = read(steps(**codes).assign(label=words))
    assert (found.per_step, found.schema.channels) == (True, ("x", "a"))
    assert np.concatenate(found.targets)[:, 0].tolist() == words.tolist()


def test_a_label_may_be_written_once_for_each_sample(read):
    found = read(steps().assign(label=np.where(STEP == 0, WORD[SAMPLE % 2], "")))
    assert (found.per_step, found.targets[1].tolist()) == (False, ["walk"])


def test_functions_of_a_real_target_are_no_inputs(read, flags):
    target = noise(seed=4)
    table = steps(kelvin=target + 273.15, high=target > 0, near=target + noise(seed=5) / 3)
    found = read(table.assign(label=target))
    assert (found.objective, found.schema.channels) == ("regress", ("x", "a", "near"))
    np.testing.assert_array_equal(np.concatenate(found.targets)[:, 0], target)
    assert flags(table.assign(label=target, square=target**2), "'square'")


def test_numbers_that_may_be_classes_or_amounts_need_an_objective(read, flags):
    for labels in (np.arange(N) * 3 + 20, np.array(["1.1", "1.10"])[CLASS]):
        table = rows().assign(label=labels)
        classes, amounts = (read(table, **flag) for flag in flags(table, "classes or amounts"))
        assert [target[0] for target in classes.targets] == list(map(str, labels))
        assert [target[0] for target in amounts.targets] == list(map(float, labels))


def test_several_labels_come_from_columns_or_from_a_list(read, flags):
    marks = np.stack([np.arange(N) % 2, np.arange(N) % 3 == 0], 1)
    columns = rows(cat=marks[:, 0], dog=marks[:, 1] == 1).drop(columns="label")
    listed = rows().assign(label=[";".join(np.array(["cat", "dog"])[own == 1]) for own in marks])
    for found in read(columns, label_column="cat,dog"), read(listed, **flags(listed, "list")[1]):
        assert (found.objective, found.target_names) == ("multi-label", ("cat", "dog"))
        np.testing.assert_array_equal(found.targets, marks)


def test_one_hot_columns_may_be_the_classes(read):
    table = rows(run=1 - CLASS, walk=CLASS).drop(columns="label")
    found = read(table, label_column="run,walk", objective="classify")
    assert [target[0] for target in found.targets] == WORD[CLASS].tolist()


def test_a_forecast_predicts_all_inputs_or_those_named(read):
    table = pd.DataFrame({"when": dates("%d.%m.%Y %H:%M"), "x": noise(), "a": noise(seed=1)})
    found = read(table, objective="forecast", windowed=True)
    assert (shapes(found), found.target_names) == ((1, {(N * T, 2)}), ("x", "a"))
    found = read(table, objective="forecast", windowed=True, label_column="A")
    assert (found.schema.channels, found.target_names) == (("x", "a"), ("a",))
    np.testing.assert_array_equal(found.targets[0], table[["a"]])
    assert shapes(read(table[["x"]], objective="forecast")) == (1, {(N * T, 1)})


def test_the_data_settle_whether_the_day_or_the_month_is_first(read, flags):
    for form in ("%d/%m/%Y", "%m/%d/%Y"):
        months = pd.DataFrame({"d": dates(form, "2001-01-01", "MS", 60), "x": noise(60)})
        np.testing.assert_array_equal(read(months, objective="forecast").inputs, [months[["x"]]])
    days = np.array(["01/02/2024", "02/01/2024"])[ROW % 2]
    table = steps(date=days).assign(sample=ROW // 2)
    assert len(read(table, **flags(table, "day or the month")[0]).inputs) == N * T // 2


def test_a_log_is_cut_where_its_time_jumps(read, flags):
    start = np.random.default_rng(0).permutation(N)[SAMPLE] * 10**12
    log = pd.DataFrame({"s": 1600 + SAMPLE // 4, "l": np.array(list("ABCD"))[SAMPLE % 4]})
    log = log.assign(t=start + STEP * 49_500_000, x=noise(), y=noise(seed=1))
    text = log.to_csv(index=False, header=False, lineterminator=";\n")
    for table in (text, f"person,activity,timestamp,x,y\n{text}"):
        found = read(table, windowed=True)
        assert " ".join(found.schema.roles.values()) == "group label time input input"
        assert (shapes(found), found.groups[4], found.per_step) == ((N, {(T, 2)}), "1601", False)
        assert "30 times" in found.warnings[0]
    assert flags(text, "label changes")[0] == {"window": "STEPS"}


def test_a_continuous_recording_needs_a_window(read, flags):
    table = steps(sek=ROW / 50).drop(columns="sample")
    assert {"window": "STEPS"} in flags(table, "'sek' is a clock")
    found = read(table, windowed=True)
    assert (shapes(found), found.per_step) == ((1, {(N * T, 2)}), True)


@pytest.mark.parametrize("people", [np.arange(10), np.argsort(noise(10))], ids=["sorted", "mixed"])
def test_blocks_in_a_continuous_recording_may_be_people(read, flags, people):
    table = steps(sek=ROW / 50, wer=people[SAMPLE // 4]).drop(columns="sample")
    found = read(table, windowed=True, **flags(table, "'wer'", windowed=True)[0])
    assert (shapes(found), found.groups) == ((10, {(4 * T, 2)}), list(map(str, people)))


def test_a_lone_label_in_a_continuous_recording_is_a_slip(flags):
    table = steps().assign(label=np.where(ROW == 30, "wlak", WORD[CLASS][SAMPLE]))
    assert flags(table, "line 32: .*'wlak'", windowed=True) == [{"objective": "classify"}]


def test_numbered_columns_of_a_forecast_are_channels_and_the_calendar_is_none(read):
    table = pd.DataFrame(noise((N * T, 4)).cumsum(0).round(3))
    calendar = {"day": ROW // 24 + 1, "hour": ROW % 24}
    for times in ({"date": dates("%Y-%m-%d %H:%M")}, calendar):
        found = read(table.assign(**times), objective="forecast", windowed=True)
        np.testing.assert_array_equal(found.inputs, [table])


def test_a_table_may_list_sounds(read, tmp_path):
    (tmp_path / "clips").mkdir()
    for n in range(8):
        wavfile.write(tmp_path / f"clips/{n}.wav", 8000, np.full(5 + n, n / 8, np.float32))
    table = pd.DataFrame({"file": [f"clips/{n}.wav" for n in range(8)], "digit": [0, 1] * 4})
    found = read(table.assign(speaker=list("aabbccdd")))
    assert found.schema.roles == {"file": "input", "digit": "label", "speaker": "group"}
    assert (found.schema.sample_rate, found.targets[3][0], found.groups[3]) == (8000, "1", "b")
    assert read("file\nclips\\3.wav", schema=found.schema).inputs[0].tolist() == [[3 / 8]] * 8
    with pytest.raises(ntb.UserError, match="line 2: there is no file"):
        read("file\nnone.wav", schema=found.schema)


def stored(recordings):
    return replace(recordings.schema, layout=json.loads(json.dumps(recordings.schema.layout)))


@pytest.mark.parametrize("shape", [steps, rows])
def test_a_new_file_is_read_by_the_stored_names(read, shape):
    table = shape()
    first = read(table)
    new = table.assign(extra=1.5).iloc[:, ::-1].rename(columns=str.upper)
    again = read(new, schema=stored(first))
    np.testing.assert_array_equal(again.inputs, first.inputs)
    np.testing.assert_array_equal(again.targets, first.targets)
    alone = new.head(T if shape is steps else 1).drop(columns=["LABEL", "SAMPLE"], errors="ignore")
    single = read(alone, schema=stored(first))
    assert (single.targets, np.array_equal(single.inputs, first.inputs[:1])) == (None, True)
    assert ("read as 1 sample" in "".join(single.warnings)) == (shape is steps)
    with pytest.raises(ntb.UserError, match=f"lacks the column '{table.columns[2]}'"):
        read(table.drop(columns=table.columns[2]), schema=stored(first))


def test_a_new_file_without_a_header_may_lack_its_label(read):
    table = rows().iloc[:, ::-1]
    first = read(table, header=False)
    again = read(table.head(1).drop(columns="label"), header=False, schema=stored(first))
    np.testing.assert_array_equal(again.inputs, first.inputs[:1])
    with pytest.raises(ntb.UserError, match="has 4 columns"):
        read(table.iloc[:, :4], header=False, schema=stored(first))
