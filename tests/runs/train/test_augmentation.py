import copy

import pytest
import torch
from objectives import Sums

import neurobench_temporal as ntb
from neurobench_temporal.runs.config.grid import expand
from neurobench_temporal.runs.config.keys import TrainingKeys
from neurobench_temporal.runs.train.augmentation import augmented
from neurobench_temporal.runs.train.progress import Progress
from neurobench_temporal.runs.train.runner import prepare

ALL = {"time_shift": 3, "input_noise": 0.2, "channel_dropout": 0.3}
LENGTHS = torch.tensor([10, 7, 3, 1]).repeat(50)
REAL = ntb.padding_mask(LENGTHS, 10)
COUNT = torch.arange(1, 11)[:, None] * REAL
"""Each step holds its number from 1, and padding holds 0."""


def changed(targets=COUNT, **keys):
    batch = ntb.Batch(COUNT[..., None].expand(-1, -1, 4).float(), targets, LENGTHS)
    return next(augmented(iter([batch]), TrainingKeys(**keys), True, seed=0))


def trainer_of(**settings):
    return prepare(expand([Sums], [], {"backend": "torch", **settings}).cells[0], None)


def test_targets_shift_with_their_steps_within_each_sample():
    inputs, targets, _ = changed(time_shift=2)
    moved = inputs[..., 0].long()
    assert torch.equal(targets, moved.where(moved > 0, ntb.UNLABELLED))
    assert not moved[~REAL].any()
    shifts = [set((COUNT - moved)[(moved > 0) & (n == LENGTHS)].tolist()) for n in (10, 3, 1)]
    assert shifts == [{-2, -1, 0, 1, 2}, {-1, 0, 1}, {0}]
    values = changed(COUNT[..., None].float(), time_shift=2).targets[..., 0]
    assert torch.equal(values.isnan(), moved == 0)


def test_noise_has_its_deviation_and_spares_the_padding():
    noise = changed(input_noise=0.5).inputs - COUNT[..., None]
    assert noise[REAL].std().item() == pytest.approx(0.5, rel=0.05)
    assert not noise[~REAL].any()


def test_a_channel_is_dropped_for_the_whole_sample():
    inputs = changed(channel_dropout=0.25).inputs
    assert torch.equal(inputs, COUNT[..., None] * inputs[0])
    assert inputs[0].mean().item() == pytest.approx(0.75, abs=0.05)


def test_batches_are_untouched_when_it_is_off():
    batches = iter([])
    assert augmented(batches, TrainingKeys(), False, 0) is batches


def test_it_changes_neither_the_order_nor_the_methods_draws():
    plain, noisy = trainer_of(), trainer_of(**ALL)
    before = torch.get_rng_state()
    for a, b in zip(*(t.training_batches(torch.Generator()) for t in (plain, noisy)), strict=True):
        assert torch.equal(a.targets, b.targets) and not torch.equal(a.inputs, b.inputs)
    assert torch.equal(torch.get_rng_state(), before)


def test_a_resumed_run_repeats_bit_for_bit():
    whole, resumed = (trainer_of(**ALL, encoder="delta", dropout=0.2) for _ in range(2))
    progress = Progress(quiet=True)
    with progress.training(0, 3, 3):
        whole.run_epoch(progress)
        resumed.restore(copy.deepcopy(whole.checkpoint()))
        rows = [trainer.run_epoch(progress) for trainer in (whole, resumed)]
    assert rows[0]["train_loss"] == rows[1]["train_loss"]
    assert all(map(torch.equal, whole.parameters, resumed.parameters))


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"objective": "forecast", "time_shift": 1}, "window ends"), ({"time_shift": 7}, "at most 6")],
)
def test_a_shift_that_changes_the_task_is_refused(settings, message):
    with pytest.raises(ntb.Incompatible, match=message):
        trainer_of(**settings)
