"""Holds a whole network, on every plan that it can take, against the plain one."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from ..base.devices import isolated
from ..contracts.rule import LearningRule
from ..data.batches import Batch
from ..layers.agreement import coarse, coarsen_weights, difference, lasting_difference, on_copies
from ..layers.backend_choice import AUTO, plain_loop
from ..network.network import Network
from ..network.plan import REPLAY, StepPlan

_CHUNK_STEPS = 5

Choices = tuple[str, frozenset[str]]
"""A backend's name, and the shortcuts that are switched off."""


def plan_fault(network: Network, batch: Batch, rule: LearningRule) -> tuple[str | None, int]:
    """How some plan differs from the plain one in loss, gradients or logits; and the plan count."""
    found = dict(_distinct_plans(network, batch, rule))
    plain = (plain_loop().name, network.switched_off.union(*(taken for _, taken in found.values())))
    _outcome(network, batch, rule, plain)  # A method's refusal of this kind of task shows here.
    for label, (choices, _) in found.items():

        def compare(choices: Choices = choices) -> str | None:
            noisy = batch._replace(inputs=coarse(batch.inputs + torch.randn_like(batch.inputs)))
            fast, expected = (_outcome(network, noisy, rule, c) for c in (choices, plain))
            return difference(fast, expected, cancelling="")

        if fault := lasting_difference(compare, batch.inputs.device):
            return f"With {label}, {fault}", len(found)
    return None, len(found)


def _distinct_plans(
    network: Network, batch: Batch, rule: LearningRule
) -> Iterator[tuple[str, tuple[Choices, set[str]]]]:
    """Switch off one shortcut after another. Yield each plan's label, choices and shortcuts."""
    pending = [(backend, network.switched_off) for backend in (AUTO, plain_loop().name)]
    for backend, off in pending:
        with _forced(network, (backend, off)), on_copies(network):
            plans = [network.train().plan(batch, rule)]
            with torch.no_grad():
                plans.append(network.eval().plan(batch))
        taken = set(itertools.chain(*(plan.taken for plan in plans))) - {REPLAY}  # A trainer's.
        pending += [more for name in taken if (more := (backend, off | {name})) not in pending]
        yield _label(plans[0], taken), ((backend, off), taken)


def _label(plan: StepPlan, taken: set[str]) -> str:
    backends = {layer.backend.name for layer in plan.layers.values()}
    return ", ".join([*sorted(backends), *sorted(taken)]) or "no shortcut"


@contextmanager
def _forced(network: Network, choices: Choices) -> Iterator[None]:
    before = {layer: layer.backend for layer in network.spiking_layers().values()}
    kept = network.switched_off, network.chunk_steps
    for layer in before:
        layer.backend = choices[0]
    network.switched_off, network.chunk_steps = choices[1], _CHUNK_STEPS
    try:
        yield
    finally:
        network.switched_off, network.chunk_steps = kept
        for layer, backend in before.items():
            layer.backend = backend


def _outcome(
    network: Network, batch: Batch, rule: LearningRule, choices: Choices
) -> dict[str, Tensor]:
    with _forced(network, choices), on_copies(network), isolated(batch.inputs.device, seed=1):
        coarsen_weights(network)
        loss, _ = rule.train_step(network.train(), batch, None, lambda: None)
        found = {"the loss": loss} | {name: b.float() for name, b in network.named_buffers()}
        for name, parameter in network.named_parameters():
            found[f"grad.{name}"] = 0 * parameter if parameter.grad is None else parameter.grad
        with torch.no_grad():
            return found | {"the prediction": network.eval().predict(batch, carries=False)[0]}
