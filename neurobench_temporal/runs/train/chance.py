"""The test scores of predictions that take no learning: a constant, and the last value."""

import logging
import math

import torch
from torch import Tensor

from ...contracts.task import Task
from ...data.batches import Batch, Data, padding_mask
from ...network.step_loss import MOST_LOGITS
from .targets import all_targets

_FITTING_STEPS = 100
logger = logging.getLogger(__name__)


def chance_scores(task: Task, data: Data, batch_size: int) -> dict[str, float]:
    """Return each metric's test score for the constant that does best on the training split.

    A task's own metric is left out if it gives no finite score for that constant.
    """
    objective, scores = task.target_objective, {}
    # Overlapping forecasts repeat each value `horizon` times, so a sample of them is fitted.
    most = MOST_LOGITS if objective.target.horizon else None
    train = all_targets(task, data.train, batch_size, most)
    test = all_targets(task, data.test, batch_size)
    constants = objective.best_constants(train) if task.follows_objective else {}
    try:
        own = constants[objective.metrics[0].name] if constants else _fitted(task, train)
        scores[task.metric] = _own_score(task, own, test)
    except Exception as error:  # A task's own code may need a GPU, and must not cost the result.
        logger.warning("Chance is unknown: %s cannot score a constant. %r", task.name, error)
    for name, constant in constants.items():
        if name != task.metric:
            said = objective.decide(constant[None])
            scores[name] = objective.measure(name, said.expand(len(test), *said.shape[1:]), test)
    return {name: score for name, score in scores.items() if math.isfinite(score)}


def _fitted(task: Task, targets: Tensor) -> Tensor:
    """Return the constant output with the least loss, which is all that is known of this task."""
    outputs = task.target_objective.outputs
    targets = targets[:: math.ceil(len(targets) * outputs / MOST_LOGITS)]
    constant = torch.zeros(outputs, requires_grad=True)
    optimizer = torch.optim.LBFGS([constant], 1, _FITTING_STEPS, line_search_fn="strong_wolfe")

    def loss_with_gradient() -> Tensor:
        optimizer.zero_grad()
        loss = task.loss(constant.repeat(len(targets), 1), targets).reshape(())
        loss.backward()
        return loss.detach()

    optimizer.step(loss_with_gradient)
    return constant.detach()


def _own_score(task: Task, constant: Tensor, targets: Tensor) -> float:
    """Return the task's `metric` for one output against all the targets."""
    repeats = torch.ones(len(targets))
    if targets.dim() == 1 and not targets.is_floating_point():  # Score each word only once.
        targets, repeats = targets.unique(return_counts=True)
    rows, total, count = max(1, MOST_LOGITS // len(constant)), 0.0, 0.0
    for part, times in zip(targets.split(rows), repeats.split(rows), strict=True):
        score, weight = task.score_sums(constant.repeat(len(part), 1), part, times.double())
        total, count = total + float(score), count + float(weight)
    return task.metric_from(total / count)


def last_value_scores(task: Task, data: Data, batch_size: int) -> dict[str, float]:
    """Return a forecast's test scores for repeating the last value, if the inputs hold it."""
    objective, channels = task.target_objective, data.schema.channels if data.schema else ()
    target = objective.target
    if not target.horizon or not set(target.names) <= set(channels):
        return {}
    columns = [channels.index(name) for name in target.names]
    ends = [_last_inputs(task, batch)[:, columns] for batch in data.test.batches(batch_size)]
    values = torch.cat(ends).cpu().double()
    if data.scaling:
        shift, scale = torch.tensor(data.scaling, dtype=torch.float64)[:, columns]
        values = values * scale + shift
    if target.scaling:
        shift, scale = torch.tensor(target.scaling, dtype=torch.float64)
        values = (values - shift) / scale
    said, test = values.repeat(1, target.horizon), all_targets(task, data.test, batch_size)
    own = task.metric if task.defines("score", "metric_from") else None
    return {
        m.name: objective.measure(m.name, said, test) for m in objective.metrics if m.name != own
    }


def _last_inputs(task: Task, batch: Batch) -> Tensor:
    """Return the input [n, features] that each of the batch's n predictions saw last."""
    inputs, _, lengths = batch
    if task.per_step:
        mask = padding_mask(lengths, len(inputs))
        return inputs.flatten(0, 1) if mask is None else inputs[mask]
    return inputs[-1] if lengths is None else inputs[lengths - 1, range(len(lengths))]
