import pytest
import torch

from ntb_tasks.binary_adding import BinaryAdding


@pytest.mark.parametrize("steps", [9, 100, 2400])
def test_labels_count_the_marked_ones_and_are_balanced(steps):
    data = BinaryAdding(steps=steps, train_size=500, valid_size=100, test_size=200).load(None)
    for split, size in [(data.train, 500), (data.valid, 100), (data.test, 200)]:
        (batch,) = split.batches(size)
        bits, marks = batch.inputs.unbind(-1)
        assert bits.shape == (steps, size)
        assert batch.inputs.unique().tolist() == [0, 1]
        assert (marks.sum(0) == 9).all()
        assert torch.equal((bits * marks).sum(0).long(), batch.targets)
        assert batch.targets.bincount().tolist() == [size // 10] * 10


def test_marks_and_bits_are_uniform():
    bits, marks = (
        BinaryAdding(steps=30, train_size=20_000).load(None).train.inputs.float().unbind(-1)
    )
    assert (marks.mean(0) - 9 / 30).abs().max() < 0.02
    assert ((bits * marks).mean(0) - 4.5 / 30).abs().max() < 0.02
    assert bits[marks == 0].mean() == pytest.approx(0.5, abs=0.01)


def test_splits_are_distinct_and_do_not_depend_on_each_other():
    small, large = (BinaryAdding(train_size=size).load(None) for size in (2000, 3000))
    assert len({split.digest() for split in (small.train, small.valid, small.test)}) == 3
    assert small.test.digest() == large.test.digest()
    assert small.test.digest() != BinaryAdding(train_size=1, data_seed=1).load(None).test.digest()
