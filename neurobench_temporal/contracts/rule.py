"""The contract of a learning rule."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from ..data.batches import Batch
from ..plugin.component import Component, option
from .handles import Network
from .task import Task


class LearningRule(Component, nn.Module):
    """Base of learning rules: what passes between steps, and what the weight gradient uses.

    Unchanged, it is back-propagation through time. Override `carry` or set `keeps_state` or
    `traced_synapses`, and the rule runs fused with every neuron; or override `train_step`.
    """

    kind = "rule"
    name = "back-propagation"
    keeps_state: ClassVar[bool] = True
    """False starts every step from the initial state."""
    traced_synapses: ClassVar[tuple[str, ...]] = ()
    """Of "input" and "recurrent", those whose weight gradient uses e ← decay · e + spikes."""
    trace_decay: float | None = None
    """That decay; None takes the neuron's."""
    cuts_every_step: ClassVar[bool] = False
    """True if no gradient passes from one step to the next, so that training may run in chunks."""

    def carry(self, value: Tensor, t: Tensor) -> Tensor:
        """Return the value of a state variable that step `t` sees, given its value before."""
        return value

    @classmethod
    def alters_time(cls) -> bool:
        """Whether the time loop differs from that of back-propagation through time."""
        return (
            cls.carry is not LearningRule.carry or not cls.keeps_state or bool(cls.traced_synapses)
        )

    def train_step(
        self, network: Network, batch: Batch, state: Any, update: Callable[[], None]
    ) -> tuple[Tensor, Any]:
        """Learn from one batch, and return its loss and the network's final state.

        `update()` applies the gradients that have accumulated, then clears them.
        """
        loss, state = network.backward(batch, state, carries=carries_state(network.task, self))
        update()
        return loss, state

    @classmethod
    def owns_step(cls) -> bool:
        """Whether `train_step` is a plugin's own, of which the core can assume nothing."""
        return cls.train_step not in (LearningRule.train_step, OnlineRule.train_step)


def carries_state(task: Task, rule: LearningRule | None) -> bool:
    """Whether anything in a run may go on from a batch's final state, as a rule's own step can."""
    return task.continuous or (rule is not None and rule.owns_step())


class OnlineRule(LearningRule):
    """Base of rules under which no gradient passes between steps, so memory does not grow with T.

    Training runs in chunks of time and gives the gradients of the whole sequence. Where a method
    needs the whole sequence, as a batch norm does, it is held whole, and the plan says why.
    """

    cuts_every_step = True
    update_every_step: bool = option(False, "On a per-step task, update the weights at every step")

    def carry(self, value: Tensor, t: Tensor) -> Tensor:
        return value.detach()

    def train_step(
        self, network: Network, batch: Batch, state: Any, update: Callable[[], None]
    ) -> tuple[Tensor, Any]:
        loss, state = network.backward(
            batch, state, self, update, carries=carries_state(network.task, self)
        )
        if not self.update_every_step:
            update()
        return loss, state
