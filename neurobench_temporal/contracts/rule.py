"""The contract of a learning rule."""

from collections.abc import Callable
from typing import Any, ClassVar

from torch import Tensor, nn

from ..data.batches import Batch
from ..plugin.component import Component
from .handles import Network


class LearningRule(Component, nn.Module):
    """Says what passes from one step to the next, and which trace the weight gradient uses.

    As it stands, this class is back-propagation through time.
    """

    kind = "rule"
    name = "back-propagation"
    keeps_state: ClassVar[bool] = True
    """False starts every step from the initial state."""
    traced_synapses: ClassVar[tuple[str, ...]] = ()
    """Of "input" and "recurrent", those whose weight gradient uses e ← decay · e + spikes."""
    trace_decay: float | None = None
    """That decay; None takes the neuron's."""

    def carry(self, value: Tensor, t: Tensor) -> Tensor:
        """What step `t` sees of a state variable that the step before left behind."""
        return value

    @classmethod
    def alters_time(cls) -> bool:
        return (
            cls.carry is not LearningRule.carry or not cls.keeps_state or bool(cls.traced_synapses)
        )

    def train_step(
        self, network: Network, batch: Batch, state: Any, update: Callable[[], None]
    ) -> tuple[Tensor, Any]:
        """Learn from one batch, and return its loss and the network's final state.

        `update()` applies the gradients that have accumulated, then clears them.
        """
        loss, state = network.backward(batch, state)
        update()
        return loss, state
