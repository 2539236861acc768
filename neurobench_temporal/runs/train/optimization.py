"""A run's optimiser, and its learning rates from epoch to epoch."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...base.torch_private import SGD, Adam, AdamW
from ...contracts.architecture import ParameterGroup
from ..config.keys import RunKeys

# The defaults of PyTorch's OneCycleLR. That class cannot start at a given epoch, as resuming needs.
_RISING_SHARE, _FIRST_FACTOR, _LAST_FACTOR = 0.3, 1 / 25, 1 / 250_000
_BETA_AT_ENDS, _BETA_AT_PEAK = 0.95, 0.85
_LEAST_GAIN = 1e-4  # Relative, as in PyTorch's ReduceLROnPlateau.
_OPTIMIZERS = {"adamw": AdamW, "adam": Adam, "sgd": SGD}


def make_optimizer(
    parameters: Sequence[nn.Parameter], groups: Sequence[ParameterGroup], keys: RunKeys
) -> torch.optim.Optimizer:
    """Build the optimiser. Its first group holds the parameters that are in none of `groups`."""
    grouped = {parameter for group in groups for parameter in group.parameters}
    listed: list[dict[str, Any]] = [
        {"params": [parameter for parameter in parameters if parameter not in grouped]},
        *({"params": list(g.parameters), "lr": g.lr, "weight_decay": 0.0} for g in groups),
    ]
    optimizer = _OPTIMIZERS[keys.optimizer]
    extra: dict[str, Any] = {"momentum": keys.momentum} if keys.optimizer == "sgd" else {}
    return optimizer(listed, keys.lr, weight_decay=keys.weight_decay, fused=True, **extra)


def aligned_gradients(parameters: Sequence[nn.Parameter]) -> list[Tensor]:
    """Lay each gradient out in memory as its parameter is, and return them.

    A rule may have set one by hand, and PyTorch's fused CPU optimisers pair values by address.
    """
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.stride() != parameter.stride():
            parameter.grad = torch.empty_like(parameter).copy_(parameter.grad)
    return [parameter.grad for parameter in parameters if parameter.grad is not None]


def follow_schedule(
    optimizer: torch.optim.Optimizer,
    groups: Sequence[ParameterGroup],
    keys: RunKeys,
    done: int,
    scores: Sequence[float] = (),
) -> float:
    """Set each group's learning rate after `done` epochs, and return that of the first group.

    `scores` are the validation scores so far, with the sign that makes higher better.
    """
    group_keys = [
        keys.model_copy(update={"lr": group.lr, "schedule": group.schedule or keys.schedule})
        for group in groups
    ]
    for group, plan in zip(optimizer.param_groups, [keys, *group_keys], strict=True):
        group["lr"] = learning_rate(plan, done, scores)
        if plan.schedule == "one-cycle" and "betas" in group:
            height, _ = _cycle(done, keys.epochs)
            beta = _BETA_AT_ENDS + (_BETA_AT_PEAK - _BETA_AT_ENDS) * height
            group["betas"] = (beta, group["betas"][1])
    return optimizer.param_groups[0]["lr"]


def learning_rate(keys: RunKeys, epochs_done: int, scores: Sequence[float] = ()) -> float:
    """The learning rate that the schedule gives after `epochs_done` epochs."""
    if keys.schedule == "step":
        return keys.lr * 0.8 ** (epochs_done // 10)
    if keys.schedule == "cosine":
        return keys.lr * _half_cosine(epochs_done / keys.epochs)
    if keys.schedule == "one-cycle":
        height, lowest = _cycle(epochs_done, keys.epochs)
        return keys.lr * (lowest + (1 - lowest) * height)
    if keys.schedule == "linear":
        return keys.lr * (1 - epochs_done / keys.epochs)
    if keys.schedule == "plateau":
        return keys.lr * keys.plateau_factor ** _plateaus(scores, keys.plateau_epochs)
    return keys.lr


def _plateaus(scores: Sequence[float], patience: int) -> int:
    """How often the score has stalled for over `patience` epochs. Resuming needs no other state."""
    to_beat, stalled, count = -math.inf, 0, 0
    for score in scores:
        stalled += 1
        if score > to_beat:
            to_beat, stalled = score + _LEAST_GAIN * abs(score), 0
        elif stalled > patience:
            stalled, count = 0, count + 1
    return count


def _cycle(done: int, epochs: int) -> tuple[float, float]:
    """The one-cycle schedule's height, from 0 to 1, and the lowest factor on lr in this phase."""
    peak = _RISING_SHARE * epochs - 1
    if epochs == 1:  # A single epoch would get the final learning rate, which is almost 0.
        return 1.0, _LAST_FACTOR
    if done < peak:
        return 1 - _half_cosine(done / peak), _FIRST_FACTOR
    return _half_cosine((done - peak) / (epochs - 1 - peak)), _LAST_FACTOR


def _half_cosine(share: float) -> float:
    return (1 + math.cos(math.pi * share)) / 2
