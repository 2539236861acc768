"""A diverging run says what went wrong, whether its losses are read at once or late."""

import dataclasses
import re

import pytest
import torch
from twins import tiny_trainer

import neurobench_temporal as ntb
from neurobench_temporal.runs.train.progress import Progress

at_once_or_late = pytest.mark.parametrize("steps_ahead", [1, 32])


class Runaway(ntb.Neuron):
    """From the second epoch on, `charge` grows by the factor `gain` at each step."""

    name = "runaway"
    gain: float = ntb.option(4.0, "Factor on the charge")
    only_in_evaluation: bool = ntb.option(False, "Stay stable in training")

    def build(self):
        self.weight = torch.nn.Parameter(torch.tensor(0.01))

    def start_epoch(self, epoch, epochs):
        self.is_unstable = epoch > 0 and self.size == 5

    def initial_state(self, batch):
        return {"v": 0.0, "charge": 0.0}

    def step(self, current, state):
        grows = self.is_unstable and not (self.training and self.only_in_evaluation)
        charge = (self.gain if grows else 0.5) * state.charge + current
        v = self.weight * charge
        return self.spike(v - 0.5) + 0 * v, ntb.State(v=v, charge=charge)


def trainer_for(plugins, steps_ahead=1, **settings):
    small = {"hidden": (6, 5), "steps": 96, "backend": "torch", "device": "cpu"}
    trainer = tiny_trainer(plugins, **small | settings)
    trainer.steps_ahead = steps_ahead
    return trainer


def failure(trainer):
    progress = Progress(quiet=True)
    with pytest.raises(ntb.RunError) as raised, progress.training(0, 2, 3):
        for _ in range(2):
            trainer.run_epoch(progress)
    return str(raised.value)


@at_once_or_late
def test_the_error_names_the_layer_and_variable_and_shows_its_growth(steps_ahead):
    message = failure(trainer_for([Runaway], steps_ahead))
    assert "in epoch 2, batch 1. The state variable 'charge' of layers.1 (runaway)" in message
    sizes = {int(n): float(size) for size, n in re.findall(r"(\S+) after step (\d+)", message)}
    assert (sizes[24] / sizes[12]) ** (1 / 12) == pytest.approx(4, rel=0.05)


def test_a_validation_loss_that_is_not_finite_is_diagnosed():
    message = failure(trainer_for([Runaway], only_in_evaluation=True))
    assert message.startswith("The validation loss is nan")
    assert "after epoch 2. The state variable 'charge' of layers.1" in message


def test_growth_is_followed_across_the_windows_of_a_continuous_task(monkeypatch):
    trainer = trainer_for([Runaway], gain=2.0, steps=24, train_size=200)
    task, train = trainer.network.task, trainer.data.train
    monkeypatch.setattr(type(task), "continuous", True)
    task.per_step = True
    train = ntb.TensorSplit(train.inputs, train.targets[:, None].expand(-1, 24))
    trainer.data = dataclasses.replace(trainer.data, train=train, valid=train, test=train)
    assert "in epoch 2, batch 6. The state variable 'charge' of layers.1" in failure(trainer)


@at_once_or_late
@pytest.mark.parametrize("optimizer", ["adamw", "sgd"])
def test_a_bad_gradient_is_named_and_never_applied(steps_ahead, optimizer):
    trainer = trainer_for(["lif"], steps_ahead, optimizer=optimizer)
    bias = trainer.network.decoder.bias
    initial = bias.detach().clone()
    bias.register_hook(lambda gradient: gradient / int(torch.equal(bias, initial)))
    assert failure(trainer).startswith(
        "The gradient of decoder.bias is not finite in epoch 1, batch 2. The forward pass is finite"
    )
    assert all(parameter.isfinite().all() for parameter in trainer.parameters)


@at_once_or_late
def test_the_batch_that_failed_is_the_one_diagnosed(steps_ahead):
    trainer = trainer_for(["plif"], steps_ahead, train_size=200)
    inputs = trainer.data.train.inputs.float()
    inputs[7, 3] = torch.nan
    train = dataclasses.replace(trainer.data.train, inputs=inputs)
    trainer.data = dataclasses.replace(trainer.data, train=train)
    message = failure(trainer)
    assert "batch 1." not in message
    assert "The batch has inputs that are not finite" in message


@pytest.mark.parametrize("grad_clip", [0.0, 1.0])
def test_grad_clip_is_advised_only_if_it_is_off(grad_clip):
    message = failure(trainer_for([Runaway], grad_clip=grad_clip))
    assert "lower lr" in message
    assert ("grad_clip" in message) == (not grad_clip)
