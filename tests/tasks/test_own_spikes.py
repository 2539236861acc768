import h5py
import numpy as np
import pytest

import neurobench_temporal as ntb
from ntb_tasks.own_data import OwnData
from ntb_tasks.own_data.spikes import read_spikes

COUNT, SPIKES = 6, 20
REGULAR = np.tile(np.arange(SPIKES), (COUNT, 1))
OFFSETS = np.arange(COUNT)[:, None]
ONE_IN_EACH_BIN = np.ones((COUNT, SPIKES, 1))


@pytest.fixture
def write(tmp_path):
    def write(times, name="a.h5", unit=0, labels=True, **extra):
        with h5py.File(tmp_path / name, "w") as file:
            file["spikes/times"], file["spikes/units"] = times, np.full(times.shape, unit)
            if labels:
                file["labels"] = np.arange(len(times)) % 2
            for key, values in extra.items():
                file[f"extra/{key}"] = values
        return tmp_path / name

    return write


@pytest.mark.parametrize(
    ("times", "width"),
    [
        (49 * REGULAR[:, ::-1], 49),
        ((0.035 * REGULAR).astype("f4"), 0.035),
        (REGULAR - 5, 1),
        (1.7e9 + 60 * OFFSETS + 0.001 * REGULAR, 0.001),
        (1_700_000_000_000_000_001 + 10**9 * OFFSETS + 49 * REGULAR, 49),
    ],
)
def test_spikes_on_edges_land_in_their_bins_whatever_the_clock(write, times, width):
    found = read_spikes(write(times), ntb.Reading(), SPIKES, SPIKES * width)
    assert np.array_equal(list(found.inputs), ONE_IN_EACH_BIN) and not found.warnings
    whole = read_spikes(write(times, "b.h5"), ntb.Reading(), SPIKES)
    assert np.array_equal(list(whole.inputs), ONE_IN_EACH_BIN)


def test_a_late_first_spike_keeps_its_latency(write):
    found = read_spikes(write(10 + OFFSETS), ntb.Reading(), 16, 16)
    assert [frames.argmax() for frames in found.inputs] == [10, 11, 12, 13, 14, 15]


def test_samples_cut_from_one_recording_need_a_choice(write):
    path = write(100 * OFFSETS + REGULAR)
    with pytest.raises(ntb.UserError, match="time_origin=first-spike"):
        read_spikes(path, ntb.Reading())
    found = read_spikes(path, ntb.Reading(), SPIKES, time_origin="first-spike")
    assert np.array_equal(list(found.inputs), ONE_IN_EACH_BIN)
    assert read_spikes(path, ntb.Reading(), time_origin="shared").inputs[5][:96].sum() == 0


def test_a_late_outlier_is_refused_and_a_duration_counts_it(write):
    times = REGULAR.copy()
    times[3, -1] = 5000
    path = write(times)
    with pytest.raises(ntb.UserError, match=r"sample 3 .*duration=19; .*duration=5000"):
        read_spikes(path, ntb.Reading())
    (warning,) = read_spikes(path, ntb.Reading(), duration=19).warnings
    assert warning.startswith("1 of the 120 spikes")


def test_clock_times_in_float32_are_refused(write):
    with pytest.raises(ntb.UserError, match=r"sample 0: The times are float32"):
        read_spikes(write((1.7e9 + REGULAR / 20).astype("f4")), ntb.Reading())


def test_parts_share_bins_and_units_that_hold_every_spike(write):
    files = {
        "train": write(REGULAR, speaker=OFFSETS // 3, keys=[b"null", b"eins"], age=OFFSETS),
        "test": write(2 * REGULAR, "b.h5", unit=2, speaker=OFFSETS + 2),
    }
    found = read_spikes(files, ntb.Reading(), steps=2)
    assert found.inputs[0].tolist() == [[19, 0, 0], [1, 0, 0]]
    assert found.inputs[COUNT].tolist() == [[0, 0, 10], [0, 0, 10]]
    assert (found.parts[5:7], found.groups[2:7]) == (["train", "test"], list("01112"))
    assert found.class_names == {"0": "null", "1": "eins"}
    assert found.schema.roles["extra/age"] == "ignored"


def test_a_file_to_predict_gets_the_stored_bins(write):
    stored = ntb.Reading(schema=read_spikes(write(REGULAR, unit=1), ntb.Reading(), 2, 20).schema)
    found = read_spikes(write(REGULAR[:, :3], "b.h5", labels=False), stored)
    assert (found.inputs[0].tolist(), found.targets) == ([[3, 0], [0, 0]], None)
    with pytest.raises(ntb.UserError, match="unit 2, not 0 to 1"):
        read_spikes(write(REGULAR, "c.h5", unit=2), stored)
    with pytest.raises(ntb.UserError, match="120 of the 120 spikes"):
        read_spikes(write(REGULAR + 99, "d.h5"), stored)


def test_a_file_that_was_read_can_be_saved_anew(write):
    before = read_spikes(write(REGULAR), ntb.Reading())
    after = read_spikes(write(REGULAR, unit=3), ntb.Reading())
    assert (len(before.schema.channels), len(after.schema.channels)) == (1, 4)


def test_the_task_gives_unscaled_counts_named_classes_and_unseen_speakers(write, tmp_path):
    times = np.sort(np.random.default_rng(0).random((20, SPIKES)))
    path = write(times, speaker=np.arange(20) // 4, keys=[b"null", b"eins"])
    data = OwnData(path=str(path), steps=4).load(tmp_path)
    assert (data.class_names, len(data.test)) == (("null", "eins"), 4)
    assert len(data.summary["parts"]["test"]["groups"]) == 1
    assert next(data.test.batches(4)).inputs.sum((0, 2)).tolist() == [SPIKES] * 4


def test_samples_that_are_all_alike_are_split_with_a_warning(write, tmp_path):
    data = OwnData(path=str(write(REGULAR)), steps=SPIKES).load(tmp_path)
    assert "same inputs" in data.warnings[0]
    assert next(data.test.batches(1)).inputs.flatten().tolist() == [1] * SPIKES
