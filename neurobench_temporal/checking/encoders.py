"""The checks of an encoder."""

import itertools
from typing import Any

import torch
from torch import Tensor

from ..layers.agreement import difference
from ..network.plan import encoder_refusal
from ..runs.train.training import Trainer
from .methods import operations_are_counted
from .outcomes import NotApplicable, require
from .plans import plan_fault
from .subject import LabelledNoise, Noise, Subject

_BODY_STEPS, _MOST_STEPS = 12, 10_000


def _trainer(subject: Subject, task: Any = LabelledNoise, **settings: Any) -> Trainer:
    """A trainer on noise that is long enough to give the body several steps."""
    network = subject.trainer().network
    enough = (n for n in range(6, _MOST_STEPS) if network.body_steps(n) >= _BODY_STEPS)
    return subject.trainer(task, **{f"{task.name}.steps": next(enough, _MOST_STEPS)}, **settings)


def _fitted(subject: Subject) -> tuple[Any, Tensor]:
    trainer = _trainer(subject)
    return trainer.network.eval(), next(trainer.data.test.batches(4)).inputs


def _require_same(found: Tensor, expected: Tensor, situation: str) -> None:
    fault = difference({"the output": found}, {"the output": expected})
    require(not fault, f"{situation}, {fault}.")


@torch.no_grad()
def the_output_is_as_declared(subject: Subject) -> str:
    network, x = _fitted(subject)
    counts = [network.body_steps(n) for n in range(len(x) + 1)]
    is_rising = all(a <= b for a, b in itertools.pairwise(counts))
    require(counts[0] == 0 < counts[1] and is_rising, "out_steps must rise from 0, at once.")
    as_tensor = network.body_steps(torch.arange(len(x) + 1))
    require(as_tensor.tolist() == counts, "out_steps differs between a tensor and an int.")
    output = network.encode(x)[0]
    require(output.isfinite().all(), "Its output is not finite.")
    require((output != output[:, :1]).any(), "Its output does not depend on the input.")
    _require_same(network.encode(x)[0], output, "Evaluated again")
    return f"{list(x.shape)} to {list(output.shape)}"


@torch.no_grad()
def state_carries_over_a_split_sequence(subject: Subject) -> str:
    network, x = _fitted(subject)
    if reason := encoder_refusal(network):
        raise NotApplicable(reason)
    pieces, state = [], None
    for piece in x.tensor_split((1, 2, len(x) // 2)):
        output, _, state = network.encode(piece, state)
        pieces.append(output)
    _require_same(torch.cat(pieces), network.encode(x)[0], "Run in four chunks")
    return ""


@torch.no_grad()
def no_look_ahead(subject: Subject) -> str:
    network, x = _fitted(subject)
    expected = network.encode(x)[0]
    for cut in (1, len(x) // 2, len(x) - 1):
        found = network.encode(x[:cut])[0]
        _require_same(found, expected[: len(found)], f"Without the inputs from step {cut} on")
    return ""


@torch.no_grad()
def samples_are_independent_in_evaluation(subject: Subject) -> str:
    network, x = _fitted(subject)
    _require_same(network.encode(x[:, :1])[0], network.encode(x)[0][:, :1], "Beside other samples")
    return ""


@torch.no_grad()
def what_it_fits_is_in_the_checkpoint(subject: Subject) -> str:
    network, x = _fitted(subject)
    fitted = network.encoder
    options = {name: getattr(fitted, name) for name in fitted.options.model_fields}
    fresh = type(fitted)(fitted.spec, **options).eval()
    fresh.load_state_dict(fitted.state_dict())
    _require_same(
        fresh(x, None)[0], fitted(x, None)[0], "Is every statistic a buffer? After loading"
    )
    return ""


def every_plan_agrees_with_the_plain_one(subject: Subject) -> str:
    count = 0
    for task in (LabelledNoise, Noise):
        trainer = _trainer(subject, task)
        batch = next(trainer.data.train.batches(4))
        batch = batch._replace(lengths=len(batch.inputs) * torch.arange(4, 0, -1) // 4)
        fault, plans = plan_fault(trainer.network, batch, trainer.rule)
        require(not fault, f"{fault}.")
        count += plans
    return f"{count} plans"


CHECKS = [
    the_output_is_as_declared,
    state_carries_over_a_split_sequence,
    no_look_ahead,
    samples_are_independent_in_evaluation,
    what_it_fits_is_in_the_checkpoint,
    every_plan_agrees_with_the_plain_one,
    operations_are_counted,
]
