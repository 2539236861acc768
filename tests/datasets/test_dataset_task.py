"""Any PyTorch or tonic data set as a task."""

import json
import os
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from official_formats import heidelberg
from PIL import Image
from places import ROOT
from torch.utils.data import Subset, TensorDataset

import neurobench_temporal as ntb

EVENT = np.dtype([("t", "i8"), ("x", "i2"), ("y", "i2"), ("p", "i1")])


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr("neurobench_temporal.datasets.cache.cache_directory", lambda: tmp_path)
    return tmp_path / "frames"


def task_of(*sets, per_step=False, objective="classify", fixed_splits=False, **more):
    body = {"name": "mine", "datasets": lambda *_: ntb.Datasets(*sets, **more)}
    body |= {"per_step": per_step, "objective": objective, "fixed_splits": fixed_splits}
    return type("Mine", (ntb.DatasetTask,), {**body, "__module__": __name__})


def same_in_all(items, **more):
    return task_of(items, items, valid=items, fixed_splits=True, **more)


def values_in(data):
    return [whole_batch(s).inputs.flatten().tolist() for s in (data.train, data.valid, data.test)]


def whole_batch(split, seed=None):
    return next(split.batches(len(split), seed and torch.Generator().manual_seed(seed)))


class Counting(list):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        time.sleep(0.001)  # Lets another thread run.
        return super().__getitem__(index)


def test_the_example_in_the_docs_learns(cli, tmp_path):
    page = (ROOT / "docs/datasets.md").read_text(encoding="utf-8")
    (tmp_path / "drift.py").write_text(re.search('"drift.py"\n(.*?)```', page, re.DOTALL)[1])
    result = json.loads(cli("run --task drift.py --epochs 5 --json").stdout)
    assert result["data"]["sizes"] == {"train": 720, "valid": 80, "test": 200}
    assert result["test"] > 90 and not result["data"]["caveat"]


def test_splits_share_no_sample_and_a_subset_is_marked():
    task = task_of(TensorDataset(torch.arange(50.0)[:, None], torch.arange(50) % 2))
    whole, part = task().load(Path()), task(train_size=5).load(Path())
    seen = values_in(whole)
    assert list(map(len, seen)) == [36, 4, 10]
    assert sorted(seen[0] + seen[1] + seen[2]) == list(range(50))
    assert part.test.digest() == whole.test.digest() != task(data_seed=1).load(Path()).test.digest()
    assert part.caveat and not whole.caveat


def test_sequences_of_unequal_length_are_padded_and_words_become_classes():
    items = [(np.ones((n, 2)), word) for n, word in [(3, "up"), (5, "down")]]
    data = same_in_all(items)().load(Path())
    inputs, targets, lengths = whole_batch(data.test)
    assert (data.steps, data.features, data.classes) == (5, 2, 2)
    assert (targets.tolist(), lengths.tolist()) == ([1, 0], [3, 5])
    assert inputs.sum((0, 2)).tolist() == [6, 10]


def test_per_step_labels_are_numbered_padded_and_trainable(tmp_path):
    items = [(torch.rand(n), torch.arange(n) % 2 + 7) for n in (2, 3)]
    task = same_in_all(items, per_step=True)
    assert whole_batch(task().load(Path()).test).targets.tolist() == [[0, 0], [1, 1], [0, 0]]
    assert ntb.run(task, out=tmp_path, epochs=1, hidden=(4,)).data["steps"] == 3


@pytest.mark.parametrize(
    ("picture", "frame"),
    [(Image.new("RGB", (5, 4), "white"), (3, 4, 5)), (torch.ones(1, 4, 5), (1, 4, 5))],
)
def test_a_picture_is_shown_at_every_step(picture, frame):
    data = task_of([(picture, n % 2) for n in range(10)], fixed_splits=True)(steps=3).load(Path())
    assert data.frame == frame
    assert torch.equal(whole_batch(data.test).inputs, torch.ones(3, 2, data.features))


def test_events_of_a_tonic_data_set_are_binned_into_steps(tmp_path):
    tonic = pytest.importorskip("tonic")
    heidelberg(tmp_path, "shd", ["train"])
    (tmp_path / "shd").rename(tmp_path / "SHD")
    digits = tonic.datasets.SHD.__new__(tonic.datasets.SHD)  # Its constructor may download.
    tonic.Dataset.__init__(digits, str(tmp_path))
    digits.data_filename = "shd_train.h5"
    data = task_of(Subset(digits, range(10)), fixed_splits=True)().load(tmp_path)
    assert (data.steps, data.features, data.frame) == (20, 700, None)
    assert whole_batch(data.test).inputs.sum((0, 2)).tolist() == [90, 90]


@pytest.mark.parametrize("seed", range(5))
def test_binning_keeps_every_event_and_agrees_with_tonic(seed):
    draw = np.random.default_rng(seed)
    events = np.zeros(draw.integers(20, 300), EVENT)
    for name, limit in [("x", 6), ("y", 4), ("p", 2)]:
        events[name] = draw.integers(limit, size=len(events))
    events["t"] = 10**15 + np.sort(draw.integers(1000, size=len(events)))
    by_time, by_count = (ntb.bin_events(events, (6, 4, 2), 7, by_count=b) for b in (False, True))
    assert by_time.sum() == len(events) and by_time[0].any() and by_time[-1].any()
    assert np.array_equal(by_time.sum(0), by_count.sum(0))
    theirs = pytest.importorskip("tonic").transforms.ToFrame((6, 4, 2), n_event_bins=7)(events)
    assert np.array_equal(by_count[:-1], theirs[:-1])


def test_random_transforms_vary_by_epoch_and_repeat_by_seed():
    class Noisy(list):
        def __getitem__(self, index):
            return [[random.random(), np.random.rand(), float(torch.rand(()))]], index % 2

    with pytest.raises(ntb.UserError, match="differs each time it is read"):
        task_of(Noisy(range(10)))().load(Path())
    task = task_of(Noisy(range(10)), unaugmented=[([[n, n, n]], n % 2) for n in range(10)])
    first, second = (task().load(Path()) for _ in range(2))
    assert all(value % 1 == 0 for held_out in values_in(first)[1:] for value in held_out)
    assert first.describe() == second.describe()
    assert torch.equal(whole_batch(first.train, 1).inputs, whole_batch(second.train, 1).inputs)
    assert (whole_batch(first.train, 1).inputs != whole_batch(first.train, 2).inputs).all()


@pytest.fixture
def cached(tmp_path):
    """Return items that cover every packed form, their source file, and a task that caches them."""
    draw = np.random.default_rng(0)
    spikes = draw.random((9, 30)) < 0.05
    arrays = [spikes, spikes * 300, -1.0 * spikes, draw.normal(size=(4, 30)), ~spikes, spikes * 0]
    items = Counting((array, n % 2) for n, array in enumerate(arrays))
    (source := tmp_path / "source").write_text("one")
    return items, source, same_in_all(items, sources=[source])


def test_cached_samples_equal_uncached_ones(cached):
    items, _, task = cached
    found, expected = task().load(Path()), same_in_all(items)().load(Path())
    assert found.describe() == expected.describe()
    for ours, theirs in zip(
        whole_batch(found.train, 1), whole_batch(expected.train, 1), strict=True
    ):
        assert torch.equal(ours, theirs)


def test_cache_is_rebuilt_only_when_options_or_files_change_or_it_is_damaged(cached, cache):
    items, source, task = cached

    def reads(**options):
        items.reads = 0
        whole_batch(task(**options).load(Path()).train)
        return items.reads

    assert [reads(), reads(), reads(label_smoothing=0.1), reads(steps=3)] == [18, 0, 0, 18]
    assert reads(data_seed=1) == 18
    source.write_text("another")
    assert reads() == 18
    before = source.stat()
    source.write_text("renamed")
    os.utime(source, ns=(before.st_atime_ns, before.st_mtime_ns))  # As `cp -p` does.
    assert reads() == 18
    for path in cache.glob("*.bin"):
        path.write_bytes(path.read_bytes()[:-1])
    assert reads() == 18


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("*.bin", lambda content: content[::-1]),
        ("*.bin", lambda content: b""),
        ("*.json", lambda content: b"null"),
        ("*.json", lambda content: content.replace(b"[1, [", b"[0, [")),  # Changes labels.
    ],
)
def test_damaged_cache_is_rebuilt(cached, cache, pattern, damage):
    items, _, task = cached
    expected = whole_batch(task().load(Path()).train)
    for path in cache.glob(pattern):
        path.write_bytes(damage(path.read_bytes()))
    assert all(map(torch.equal, whole_batch(task().load(Path()).train), expected))
    assert items.reads == 2 * 18


def test_unwritable_cache_is_read_if_filled_and_else_gives_one_message(cached, monkeypatch):
    def refuse(*_):  # Permissions would not stop a test that runs as root.
        raise PermissionError("read-only")

    items, _, task = cached
    task().load(Path())
    monkeypatch.setattr("filelock.FileLock", refuse)
    task().load(Path())
    assert items.reads == 18
    with pytest.raises(ntb.UserError, match=r"read-only\. Set NTB_CACHE_DIR"):
        task(data_seed=1).load(Path())


def test_concurrent_runs_fill_the_cache_once(cached):
    items, _, task = cached
    with ThreadPoolExecutor(3) as pool:
        hashes = set(pool.map(lambda _: task().load(Path()).describe()["hash"], range(3)))
    assert (len(hashes), items.reads) == (1, 18)


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (([[1.0, np.nan]], 0), "sample 9: The inputs hold a missing"),
        (([[1, 2, 3]], 0), r"shape \[1, \d\], and another has"),
        (([[1, 2]], 0.5), "sample 9: Expected a whole number"),
        (([[1, 2]], [0, 1]), "sample 9: Found 2 labels"),
        (("text", 0), "sample 9: Expected a picture, events or numbers"),
        (np.ones(3), r"sample 9: Expected \(inputs, label\)"),
        ((np.ones((8, 8, 3)), 0), "may be a picture or a sequence"),
        ((Image.new("I;16", (4, 4)), 0), "8 bits a channel"),
        ((np.zeros(3, EVENT), 0), "sensor_size"),
        (([[1, 2]], 1), "Every sample of mine has the label 1"),
    ],
)
def test_a_bad_item_is_refused_with_its_index_and_cause(last, message):
    with pytest.raises(ntb.UserError, match=message):
        task_of([([[1, 2]], 1)] * 9 + [last])().load(Path())


def test_a_split_larger_than_the_data_is_refused():
    with pytest.raises(ntb.UserError, match="8 samples left for the train split, and train_size"):
        task_of([([1], 0), ([2], 1)] * 5)(train_size=9, test_size=1).load(Path())


def test_a_blind_draw_is_the_seeded_permutation_that_benchmarks_rely_on():
    data = task_of([([n], n % 2) for n in range(50)], fixed_splits=True)().load(Path())
    order = np.random.default_rng(0).permutation(50).tolist()
    assert values_in(data) == [sorted(order[14:]), sorted(order[10:14]), sorted(order[:10])]


def test_copies_and_groups_stay_in_one_part():
    copied = task_of([([n % 20], n % 2) for n in range(100)])
    grouped = task_of([([n], n % 2) for n in range(100)], groups=torch.arange(100) // 5)
    for task, unit_of in ((copied, int), (grouped, lambda value: value // 5)):
        units = [set(map(unit_of, own)) for own in values_in(task().load(Path()))]
        assert [len(own) for own in units] == [14, 2, 4] and len(set.union(*units)) == 20


def test_a_rare_class_is_kept_for_training():
    task = task_of([([n], min(n, 1)) for n in range(10)])
    assert all(0 in values_in(task(data_seed=seed).load(Path()))[0] for seed in range(10))


@pytest.mark.parametrize("options", [{}, {"train_size": 5}])
def test_a_test_label_that_training_lacks_is_refused(options):
    task = task_of([([n], n % 2) for n in range(20)], [([50], 1), ([51], 2)])
    with pytest.raises(ntb.UserError, match=r"test set, sample 1: no training sample .* '2'"):
        task(**options).load(Path())


def test_copies_in_a_given_test_set_are_counted_and_too_many_refused():
    train, new = [([n], n % 2) for n in range(20)], [([50], 0), ([51], 1)]
    data = task_of(train, train[:2] + new)().load(Path())
    assert data.warnings == ("2 of the 4 test samples are copies of training samples.",)
    with pytest.raises(ntb.UserError, match="3 of the 5 test samples are copies"):
        task_of(train, train[:3] + new)().load(Path())


@pytest.mark.parametrize("per_step", [False, True])
def test_real_targets_are_scaled_by_the_training_part(per_step):
    items = [([n, n], [[n, 100.0 * n]] * 2 if per_step else [n, 100.0 * n]) for n in range(30)]
    data = task_of(items, objective="regress", per_step=per_step)().load(Path())
    seen, batch = np.array(values_in(data)[0]), whole_batch(data.test)
    expected = ((batch.inputs - seen.mean()) / seen.std()).expand(-1, -1, 2)
    torch.testing.assert_close(batch.targets, expected if per_step else expected[0])
    assert data.target.scaling[0] == pytest.approx((seen.mean(), 100 * seen.mean()))
