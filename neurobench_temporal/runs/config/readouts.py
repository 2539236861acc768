"""Builds the decoder and the filter that a run's keys ask for, and refuses keys that do not fit."""

from torch import nn

from ...base.errors import Incompatible
from ...contracts.class_objectives import Classes
from ...contracts.task import Task
from ...network.filters import (
    DoubleFilter,
    Filter,
    FixedFilter,
    LearnedDecayFilter,
    LearnedTauFilter,
)
from .keys import RunKeys


def make_filter(keys: RunKeys, classes: int) -> Filter | None:
    """The filter of the logits, or None if they are pooled as they are."""
    match keys.readout_filter:
        case "learned-tau":
            return LearnedTauFilter(classes, keys.readout_tau, keys.readout_tau_spread)
        case "learned-decay":
            return LearnedDecayFilter(classes, keys.readout_random_state)
        case "double":
            return DoubleFilter(keys.readout_syn_decay, keys.readout_decay)
    return FixedFilter(keys.readout_decay) if keys.readout_decay else None


def start_decoder(decoder: nn.Linear, keys: RunKeys, owner: str | None) -> None:
    """Apply `readout_init` and `readout_bias`. `owner` names a component with its own decoder."""
    if owner and (keys.readout_init, keys.readout_bias) != ("uniform", "random"):
        raise Incompatible(
            f"{owner} has a decoder of its own, so readout_init and readout_bias do not apply."
        )
    if keys.readout_init == "xavier":
        nn.init.xavier_uniform_(decoder.weight)
    if keys.readout_bias == "zero":
        nn.init.zeros_(decoder.bias)
    elif keys.readout_bias == "none":
        decoder.register_parameter("bias", None)


def check_pool(keys: RunKeys, task: Task, steps: int) -> None:
    """Raise `Incompatible` for a pool that suits neither these targets nor this many steps."""
    if keys.readout in ("softmax-sum", "max") and not isinstance(task.target_objective, Classes):
        raise Incompatible(
            f"readout={keys.readout} is never negative, so it only suits naming one class. The "
            f"objective is {task.target_objective.target.objective}: use mean, sum or last."
        )
    if keys.readout_skip and keys.readout_skip >= steps:
        raise Incompatible(
            f"readout_skip = {keys.readout_skip:,} leaves none of the {steps:,} steps. Lower it."
        )
