"""The checks of a task. Those that look at samples take the first batches of each split."""

import itertools
import math
from collections.abc import Iterator

import torch

from ..data.batches import Batch, Split
from ..data.downloads import data_directory
from ..data.schema import UNLABELLED
from ..runs.config.grid import expand
from .outcomes import NotApplicable, require
from .subject import Subject

_BATCH, _BATCHES = 32, 64
_MOST_SHARED = 0.5


def _splits(subject: Subject) -> dict[str, Split]:
    data = subject.task_trainer.data
    return {"train": data.train, "valid": data.valid, "test": data.test}


def _first_batches(split: Split) -> Iterator[Batch]:
    return itertools.islice(split.batches(_BATCH), _BATCHES)


def loads_the_same_data_every_time(subject: Subject) -> str:
    task = expand([subject.reference], [], subject.settings).cells[0].task.create()
    torch.default_generator.manual_seed(0)  # As a run does.
    again = task.load(data_directory(subject.data_dir)).describe()
    require(
        again == subject.task_trainer.data.describe(),
        "Two loads differ, so runs could neither resume nor be compared. Seed its generators.",
    )
    return ", ".join(f"{size:,} {name}" for name, size in again["sizes"].items())


def batches_are_as_declared(subject: Subject) -> str:
    data, per_step = subject.task_trainer.data, subject.task_trainer.network.task.per_step
    for name, split in _splits(subject).items():
        require(len(split), f"The {name} split is empty.")
        for inputs, targets, lengths in _first_batches(split):
            steps, samples = inputs.shape[:2]
            where = f"A {name} batch has"
            require(steps <= data.steps, f"{where} {steps} steps; Data says {data.steps}.")
            if inputs.is_floating_point():
                fits = inputs.shape[2:] == (data.features,)
                require(fits, f"{where} shape {list(inputs.shape)}, not [T, B, {data.features}].")
                require(inputs.isfinite().all(), f"{where} inputs that are not finite.")
            expected = [steps, samples] if per_step else [samples]
            found = list(targets.shape[: len(expected)])
            require(found == expected, f"{where} targets {found}, not {expected}.")
            if data.target and data.target.objective != "classify":
                found, wanted = list(targets.shape), [*expected, data.classes]
                require(found == wanted, f"{where} targets {found}, not {wanted}.")
                require(targets.is_floating_point(), f"{where} targets that are not floats.")
                require(not targets.isinf().any(), f"{where} infinite targets.")
            elif not targets.is_floating_point():
                in_range = (targets >= 0) & (targets < data.classes) | (targets == UNLABELLED)
                require(in_range.all(), f"{where} a class outside 0 to {data.classes - 1}.")
            if lengths is not None:
                in_range = lengths.min() > 0 and lengths.max() <= steps
                require(in_range, f"{where} a length outside 1 to {steps}.")
    return ""


def held_out_samples_are_not_in_training(subject: Subject) -> str:
    if subject.component.continuous:
        raise NotApplicable("its samples are windows of a stream")
    seen = {
        name: {hash(x.numpy().tobytes()) for b in _first_batches(split) for x in b.inputs.unbind(1)}
        for name, split in _splits(subject).items()
    }
    for name in ("valid", "test"):
        # A few may repeat by chance, where samples are short.
        share = len(seen[name] & seen["train"]) / len(seen[name])
        require(share < _MOST_SHARED, f"{share:.0%} of the {name} samples are training samples.")
    return ""


def a_network_trains_and_is_scored(subject: Subject) -> str:
    trainer = subject.task_trainer
    network, task = trainer.network, trainer.network.task
    loss, _ = network.train().backward(next(trainer.data.train.batches(2)))
    require(loss.isfinite(), f"The loss is {float(loss)}.")
    with torch.no_grad():
        logits, targets, _ = network.eval().predict(next(trainer.data.valid.batches(2)))
    scores = task.score(logits, targets)
    require(scores.shape == (len(targets),), "`score` must give one number for each target.")
    total, count = map(float, task.score_sums(logits, targets))
    metric = task.metric_from(total / (count or 1))
    require(math.isfinite(metric), f"The {task.metric} is {metric}.")
    return ""


CHECKS = [
    loads_the_same_data_every_time,
    batches_are_as_declared,
    held_out_samples_are_not_in_training,
    a_network_trains_and_is_scored,
]
