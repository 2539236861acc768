"""No event is lost or misplaced in silence, whatever the order, origin and type of its time."""

import numpy as np
import pytest

import neurobench_temporal as ntb

pytestmark = pytest.mark.filterwarnings("error")
SENSOR = (1, 1, 1)


def events_at(times, dtype="i8", **fields):
    events = np.zeros(len(times), [("t", dtype), ("x", "f4"), ("p", "i1")])
    for name, values in {"t": times, **fields}.items():
        events[name] = values
    return events


def counts(events, steps, **options):
    return ntb.bin_events(events, SENSOR, steps, **options).ravel().tolist()


@pytest.mark.parametrize(
    ("origin", "width", "dtype"),
    [
        (0, 49, "i8"),
        (0, 300, "i2"),
        (0, 0.01, "f8"),
        (0, 0.007, "f4"),
        (1.7e9, 0.001, "f8"),
        (1_700_000_000_000_000_001, 49, "u8"),
    ],
)
def test_events_on_edges_land_in_the_bins_that_start_there(origin, width, dtype):
    times = [origin + n * width for n in np.random.default_rng(0).permutation(100).tolist()]
    assert counts(events_at(times, dtype), 100, duration=100 * width) == [1] * 100
    assert counts(events_at(times, dtype), 99) == [1] * 98 + [2]


def test_an_event_just_before_an_edge_stays_in_its_bin():
    assert counts(events_at([10**9 - 1]), 2, start=0, duration=2 * 10**9) == [1, 0]
    assert counts(events_at([0.49999], "f4"), 2, duration=1) == [1, 0]


def test_frames_of_equal_counts_follow_time_and_not_the_order_of_the_array():
    frames = ntb.bin_events(events_at([9, 1, 5], x=[2, 0, 1]), (3, 1, 1), 3, by_count=True)
    assert np.array_equal(frames.reshape(3, 3), np.eye(3))


def test_events_outside_the_window_are_counted():
    with pytest.warns(UserWarning, match="2 of 4 events"):
        assert counts(events_at([-1, 0, 3, 4]), 2, duration=4) == [1, 1]
    with pytest.warns(UserWarning, match="1 of 2 events"):
        assert counts(events_at([0.5, 1e12], "f4"), 2, duration=1) == [0, 1]
    assert counts(events_at([-2, 1]), 2, start=-2, duration=4) == [1, 1]


def test_a_stray_event_that_crowds_the_others_is_reported():
    with pytest.warns(UserWarning, match="stray"):
        assert counts(events_at([*range(50), 10**6]), 3) == [50, 0, 1]


@pytest.mark.parametrize(
    ("events", "sensor", "message"),
    [
        (events_at([0, np.nan], "f8"), SENSOR, "time nan"),
        (events_at([0, np.inf], "f8"), SENSOR, "time inf"),
        (events_at(1.7e9 + np.arange(4), "f4"), SENSOR, "float32"),
        (events_at([50, 51]), SENSOR, "misses them all"),
        (events_at([0, 1], p=[0, 1]), SENSOR, r"polarities \[0, 1\]"),
        (events_at([0, 1, 2], p=[-1, 0, 1]), (1, 1, 2), r"polarities \[-1, 0, 1\]"),
        (events_at([0], x=[-0.5]), SENSOR, "outside the sensor"),
        (events_at([0], x=[np.nan]), SENSOR, "outside the sensor"),
        (events_at([0])[["t", "x"]], (1, 1, 2), "and p if"),
    ],
)
def test_events_that_cannot_be_placed_are_refused(events, sensor, message):
    with pytest.raises(ntb.UserError, match=message):
        ntb.bin_events(events, sensor, 4, duration=4)


def test_polarities_may_be_signs():
    frames = ntb.bin_events(events_at([0, 0, 0], p=[-1, 1, 1]), (1, 1, 2), 1)
    assert frames.ravel().tolist() == [1, 2]


def test_a_task_reports_dropped_events_once_with_their_total(tmp_path):
    class Frames(list):
        def __getitem__(self, index):
            return counts(events_at([index, 20, 21]), 20, duration=20), index % 2

    class Windowed(ntb.DatasetTask):
        name = "windowed"

        def datasets(self, data_dir):
            return ntb.Datasets(Frames(range(20)))

    data = Windowed().load(tmp_path)
    assert data.warnings[0].startswith("40 of 60 events")
    assert next(data.test.batches(4)).inputs.sum() == 4
