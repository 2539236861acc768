"""From a reader's recordings to splits: classes, windows, groups, copies, folds and scaling."""

from dataclasses import replace
from itertools import combinations
from pathlib import Path

import numpy as np
import pytest
import torch

import neurobench_temporal as ntb
from neurobench_temporal.datasets.classes import number_classes
from neurobench_temporal.datasets.display import paragraphs
from neurobench_temporal.datasets.drawing import Fold
from neurobench_temporal.datasets.fingerprints import SpanHashes, span_hashes
from neurobench_temporal.datasets.overlaps import reassemble
from neurobench_temporal.datasets.scaling import fit_scaling
from neurobench_temporal.datasets.windows import Spans


def task_of(inputs, targets, **more):
    inputs = [np.asarray(one, float).reshape(len(one), -1) for one in inputs]
    is_per_step = more.get("per_step", False)
    targets = [np.reshape(t, (len(t), -1) if is_per_step else -1) for t in targets]
    schema = ntb.Schema(tuple(f"c{n}" for n in range(inputs[0].shape[1])))
    places = [f"recording {n}" for n in range(len(inputs))]
    found = ntb.Recordings(inputs, targets, schema, places, **more)

    class Mine(ntb.ReaderTask):
        name, reads_made = "mine", 0

        @classmethod
        def claims(cls, path):
            return False

        def recordings(self, path, reading):
            type(self).reads_made += 1
            return found

    return Mine


def load(task, fold=None, **options):
    made = task(path=__file__, **options)
    made.fold = fold
    return made.load(Path())


def batches(data):
    """Return each part as one batch, with inputs [B, T] of the first channel as in the file."""
    found = [next(split.batches(len(split))) for split in (data.train, data.valid, data.test)]
    offset, divisor = (values[0] for values in data.scaling)
    return [
        b._replace(inputs=(b.inputs[..., 0].T * divisor + offset).round().long()) for b in found
    ]


def values_in(data):
    return [set(batch.inputs.flatten().tolist()) for batch in batches(data)]


def are_apart(parts):
    return all(parts) and not any(first & second for first, second in combinations(parts, 2))


def numbered(count, labels=lambda n: n % 2, **more):
    return task_of([[n] for n in range(count)], [str(labels(n)) for n in range(count)], **more)


def stream(labels, **more):
    return task_of([range(len(labels))], [labels], per_step=True, **more)


def test_labels_are_numbered_by_value_and_spelling_whatever_their_order():
    labels = ["1.10", "walk", "10", "1.1", "1.0", "1", "Walk ", "a", "A", "2", "1_0", "1e1"]
    class_of, names = number_classes(labels)
    assert names == ("1", "1.1", "1.10", "2", "10", "1_0", "A", "a", "walk")
    assert class_of == number_classes(labels[::-1])[0]


def test_the_draw_of_plain_samples_stays_as_released():
    assert values_in(load(numbered(20)))[1:] == [{13, 6, 7}, {8, 17, 10, 19}]


@pytest.mark.parametrize("seed", range(5))
def test_groups_stay_whole_and_each_part_has_each_class(seed):
    task = numbered(60, lambda n: n // 30, groups=[f"p{n // 10}" for n in range(60)])
    data = load(task, data_seed=seed)
    assert are_apart([{n // 10 for n in own} for own in values_in(data)])
    assert [part["classes"] for part in data.summary["parts"].values()] == [[10, 10]] * 3


def test_the_test_groups_can_be_named():
    task = numbered(60, groups=[f"{n // 10:02}" for n in range(60)])
    assert values_in(load(task, test_groups="00,5"))[2] == {*range(10), *range(50, 60)}
    with pytest.raises(ntb.UserError, match="'9' is none of 0, 1, 2"):
        load(task, test_groups=9)


def test_too_few_groups_are_refused_and_sharing_them_is_reported():
    task = numbered(40, groups=["ann"] * 20 + ["bob"] * 20)
    with pytest.raises(ntb.UserError, match=r"too few groups \(ann, bob\).*split_by=recording"):
        load(task)
    assert "test parts share the groups ann, bob" in load(task, split_by="recording").warnings[1]


def test_copies_stay_together_whatever_their_labels():
    data = load(task_of([[n % 25] for n in range(100)], [str(n % 2) for n in range(100)]))
    assert are_apart(values_in(data))
    assert data.describe()["sizes"] == {"train": 64, "valid": 16, "test": 20}


def test_a_copy_in_every_group_is_dropped_from_the_held_out_ones():
    inputs, groups = [[n if n % 10 else 0] for n in range(100)], [str(n // 10) for n in range(100)]
    data = load(task_of(inputs, ["a", "b"] * 50, groups=groups))
    assert are_apart(values_in(data))
    assert data.summary["dropped"] == {"held-out copies of another part's samples": 4}


def test_copies_in_a_given_test_part_are_counted_and_too_many_refused():
    def given(test):
        inputs = [[n] for n in (*range(20), *test)]
        return load(task_of(inputs, ["a", "b"] * 12, parts=["train"] * 20 + ["test"] * 4))

    assert not given([30, 31, 32, 33]).warnings
    data = given([0, 31, 32, 33])
    assert data.describe()["summary"]["parts"]["test"]["copies"] == 1 and len(data.warnings) == 1
    with pytest.raises(ntb.UserError, match="3 of the 4 test samples are copies"):
        given([0, 1, 2, 33])


def test_one_training_sample_a_class_is_also_the_validation_part():
    data = load(numbered(9, lambda n: n % 3, parts=["train"] * 3 + ["test"] * 6))
    assert values_in(data)[:2] == [{0, 1, 2}] * 2
    assert "one training sample" in data.warnings[0]


@pytest.mark.parametrize("recordings", [1, 12])
@pytest.mark.parametrize("stride", [3, 10])
def test_overlapping_windows_share_no_step_between_parts(recordings, stride):
    steps = np.arange(1200).reshape(recordings, -1)
    labels = np.where(np.arange(steps.shape[1]) < steps.shape[1] / 2, "sit", "walk")
    data = load(task_of(steps, [labels] * recordings, per_step=True), window=10, stride=stride)
    assert data.summary["split_by"] == ("time" if recordings == 1 else "recording")
    assert are_apart(values_in(data))
    for inputs, targets, _ in batches(data):
        assert set(targets.tolist()) == {0, 1}
        assert (inputs % len(labels) // (len(labels) // 2) == targets[:, None]).all()
    assert data.train.steps is data.test.steps and len(data.test.steps) == 1200


@pytest.mark.parametrize("recordings", [1, 10])
def test_windows_that_the_user_cut_share_no_step_between_parts(recordings):
    random = np.random.default_rng(0)
    steps = random.permutation(2000).reshape(recordings, -1)
    windows = [one[n : n + 20] for one in steps for n in range(0, len(one) - 19, 10)]
    windows = random.permutation(windows)
    data = load(task_of(windows, [str(n % 2) for n in range(len(windows))]))
    assert are_apart(values_in(data)) and "overlap" in data.summary["notes"][0]


def test_overlaps_and_hashes_are_found_all_along_a_long_array():
    recording = np.random.default_rng(0).normal(size=(80_005, 1))
    steps = np.concatenate([recording[n : n + 10] for n in range(0, 80_000, 5)])
    samples = Spans.in_a_row(np.full(16_000, 10))
    recordings, places = reassemble(steps, samples)
    assert not recordings.any() and (places.starts == np.arange(0, 80_000, 5)).all()
    windows = Spans.in_a_row(np.array([len(steps)])).windows(7, 1)
    assert (span_hashes(steps, "a", windows) == SpanHashes(steps, "a").of(windows)).all()


def test_samples_that_only_share_a_hash_are_no_copies():
    thue_morse = np.array([n.bit_count() % 2 for n in range(4096)])
    inputs = [thue_morse, 1 - thue_morse, *(thue_morse + n for n in range(1, 9))]
    first, second = (
        span_hashes(x[:, None], ["c0"], Spans.in_a_row(np.array([4096]))) for x in inputs[:2]
    )
    assert first == second
    assert load(task_of(inputs, ["a", "b"] * 5)).summary["repeats"] == 0


def test_a_column_is_binary_or_constant_only_if_its_last_rows_are_too():
    values = np.ones((400, 4))
    values[:, 2:], values[-1] = 5, [0, 3, 5, 9]
    offsets, divisors = fit_scaling(values, keep_binary=True)
    assert offsets == (0, values[:, 1].mean(), 5, values[:, 3].mean())
    assert divisors == pytest.approx((1, values[:, 1].std(), 1, values[:, 3].std()))


def test_joined_arrays_give_the_data_of_a_list():
    values, lengths = np.arange(60.0).reshape(30, 2), np.array([2, 3, 4, 3] * 2 + [1, 5])
    joined = ntb.Joined(values, lengths)
    assert joined[-1].tolist() == values[-5:].tolist() and len(joined[1:3]) == 2
    listed = task_of(joined, ["a", "b"] * 5)
    found = replace(listed(path=__file__).recordings(None, None), inputs=joined)
    task = type("Other", (listed,), {"recordings": lambda *_: found})
    assert load(task).describe() == load(listed).describe()
    found = replace(found, inputs=ntb.Joined(values, np.array([30] + [0] * 9)))
    with pytest.raises(ntb.UserError, match=r"recording 1 has the shape \[0, 2\]"):
        load(type("Third", (task,), {}))


def test_samples_of_few_symbols_are_not_taken_for_windows():
    inputs = np.random.default_rng(0).integers(10, size=(3000, 12))
    assert load(task_of(inputs, ["a", "b"] * 1500)).summary["split_by"] == "sample"


def test_labels_in_short_runs_are_predicted_at_each_step_and_missing_ones_masked():
    task = stream(["a", "a", "b", "", "b"] * 40)
    inputs, targets, _ = batches(load(task, window=10))[2]
    assert torch.equal(targets.T, torch.tensor([0, 0, 1, ntb.UNLABELLED, 1])[inputs % 5])
    inputs, targets, _ = batches(load(task, window=7, window_label="last"))[0]
    assert torch.equal(targets, torch.tensor([0, 0, 1, -1, 1])[inputs[:, -1] % 5])
    blocks = stream(["a"] * 50 + ["b"] * 50 + ["a"] * 50)
    assert load(blocks, window=10, window_label="each").target.per_step


def test_targets_at_each_step_are_padded_with_their_inputs():
    inputs = [np.arange(2 + n % 3) + 10 * n for n in range(20)]
    data = load(task_of(inputs, [-2.0 * x for x in inputs], per_step=True, objective="regress"))
    batch = next(data.train.batches(20))
    assert set(batch.lengths.tolist()) == {2, 3, 4}
    torch.testing.assert_close(batch.targets, -batch.inputs)


def test_a_forecast_is_split_by_time_and_scaled_by_the_training_steps():
    values = np.arange(120.0)[:, None] * [1, -3]
    task = task_of([values], [values], per_step=True, objective="forecast", target_names=("x", "y"))
    data = load(task, window=8, horizon=4, split="60,20,20")
    assert data.describe()["sizes"] == {"train": 49, "valid": 17, "test": 17}
    assert data.scaling == data.target.scaling and data.scaling[0] == (29.5, -88.5)
    offset, divisor = torch.tensor(data.target.scaling)
    for (inputs, targets, _), ends in zip(
        batches(data), [(8, 59), (60, 79), (80, 99)], strict=True
    ):
        ahead = (targets.unflatten(1, (4, 2)) * divisor + offset).round().long()
        assert torch.equal(ahead[..., 0], inputs[:, -1:] + torch.arange(1, 5))
        assert torch.equal(ahead[..., 1], -3 * ahead[..., 0])
        assert (ahead[..., 0].min(), ahead[..., 0].max()) == ends
    by_shares = batches(load(task, window=8, horizon=4))
    ahead = [{int(last) + k for last in b.inputs[:, -1] for k in range(1, 5)} for b in by_shares]
    assert max(ahead[0]) < min(ahead[1]) and max(ahead[1]) < min(ahead[2])


def test_recordings_of_one_forecast_each_are_held_out_whole():
    values = np.arange(120.0).reshape(20, 6)
    task = task_of(values, values, per_step=True, objective="forecast")
    assert load(task, window=4, horizon=2).describe()["sizes"] == {
        "train": 13,
        "valid": 3,
        "test": 4,
    }


def test_folds_test_each_group_once_and_read_the_file_once():
    task = numbered(70, groups=[str(n // 10) for n in range(70)])
    folds = [values_in(load(task, Fold(n, 3))) for n in (1, 2, 3)]
    assert all(are_apart([{n // 10 for n in own} for own in parts]) for parts in folds)
    assert sorted(n for parts in folds for n in parts[2]) == list(range(70))
    assert task.reads_made == 1
    with pytest.raises(ntb.UserError, match="folds = 8, but there are only 7 groups"):
        load(task, Fold(1, 8))


def test_a_new_file_is_cut_into_the_windows_that_the_model_predicts():
    def starts(task, **options):
        return task().read(Path(), load(task, window=10, **options).schema).starts

    blocks, values = ["a"] * 100 + ["b"] * 105, np.arange(205.0)
    assert starts(stream(blocks), stride=5) == list(range(0, 196, 5))
    assert starts(stream(blocks), stride=5, window_label="each") == list(range(0, 201, 10))
    assert starts(stream(values, objective="forecast"), horizon=2) == [195]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "window=STEPS"),
        ({"window": 300}, "longest recording has 200. Lower window"),
        ({"window": 80, "window_label": "each"}, "part is too short"),
        ({"stride": 2}, "Add --set window"),
        ({"window": 5, "horizon": 2}, "horizon is for objective=forecast"),
        ({"window": 5, "split": "0.5,0.2,0.2"}, "three shares that add up to 1"),
        ({"window": 5, "split": "200,20,20"}, "split asks for 240 steps"),
        ({"window": 5, "test_groups": "ann"}, "test_groups needs groups"),
        ({"window": 5, "fold": Fold(1, 2)}, "folds needs groups or several recordings"),
    ],
)
def test_options_that_do_not_fit_the_data_are_refused(options, message):
    with pytest.raises(ntb.UserError, match=message):
        load(stream(["a"] * 100 + ["b"] * 100), **options)


def test_control_characters_in_names_are_spelled_out():
    data = load(numbered(20, lambda n: ["\x1b[2J", "b"][n % 2]))
    shown = "\n".join(paragraphs("mine", data.describe()))
    assert "\x1b" not in shown and r"class \x1b[2J" in shown
