"""Optimisers and schedules against PyTorch's, and the choice of the epoch."""

import copy

import pytest
import torch
from twins import tiny_trainer

from neurobench_temporal.runs.config.keys import RunKeys
from neurobench_temporal.runs.train.optimization import learning_rate, make_optimizer
from neurobench_temporal.runs.train.progress import Progress


def test_adam_adds_its_weight_decay_to_the_gradient():
    ours, theirs = (torch.nn.Parameter(torch.tensor([1.0, -2.0])) for _ in range(2))
    keys = RunKeys(optimizer="adam", lr=0.1, weight_decay=0.5)
    optimizers = make_optimizer([ours], [], keys), torch.optim.Adam([theirs], 0.1, weight_decay=0.5)
    for optimizer in optimizers * 3:
        ours.grad, theirs.grad = torch.full((2, 2), 0.7)
        optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_the_linear_schedule_would_reach_0_after_the_last_epoch():
    keys = RunKeys(schedule="linear", lr=2, epochs=4)
    assert [learning_rate(keys, done) for done in range(4)] == [2, 1.5, 1, 0.5]


@pytest.mark.parametrize(("mode", "sign"), [("max", 1), ("min", -1)])
def test_the_plateau_schedule_is_pytorchs(mode, sign):
    keys = RunKeys(schedule="plateau", lr=1, plateau_epochs=2, plateau_factor=0.7)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, mode, 0.7, 2)
    scores = []
    for score in [50, 50.001, 49.999, 50, *(50 + torch.randn(40).cumsum(0)).tolist()]:
        theirs.step(score)
        scores.append(sign * score)
        rate = learning_rate(keys, len(scores), scores)
        assert rate == pytest.approx(optimizer.param_groups[0]["lr"])
    assert rate < 0.5


def test_a_restored_trainer_goes_on_bit_for_bit():
    keys = {"hidden": (7,), "threshold": 0.2, "backend": "torch", "step_dropout": 0.2}
    keys |= {"optimizer": "adam", "schedule": "plateau", "plateau_epochs": 1, "lr": 1e-4}
    keys |= {"readout_filter": "learned-decay", "readout_random_state": True, "epochs": 7}

    def train(trainer, epochs):
        with (progress := Progress(quiet=True)).training(0, 7, 3):
            rows = [trainer.run_epoch(progress) for _ in range(epochs)]
        return [(row["lr"], row["train_loss"], row["valid_loss"]) for row in rows]

    unbroken, resumed = tiny_trainer([], **keys), tiny_trainer([], **keys)
    train(unbroken, 2)
    resumed.restore(copy.deepcopy(unbroken.checkpoint()))
    rest = train(unbroken, 5)
    assert train(resumed, 5) == rest
    assert rest[-1][0] < 1e-4


@pytest.mark.parametrize(("keep", "epoch"), [("best-score", 1), ("lowest-loss", 2), ("last", 3)])
def test_keep_epoch_chooses_by_score_by_loss_or_the_last(keep, epoch):
    trainer = tiny_trainer([], hidden=(4,), backend="torch", keep_epoch=keep)
    rows = [(1, 90, 0.5), (2, 80, 0.4), (3, 85, 0.6)]
    trainer.history = [dict(zip(("epoch", "valid", "valid_loss"), r, strict=True)) for r in rows]
    assert trainer.best["epoch"] == epoch
