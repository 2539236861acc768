"""The network that a run trains: each step is planned, and then takes the plan's route."""

from collections.abc import Callable

from torch import Tensor

from ..contracts.rule import LearningRule
from ..data.batches import Batch
from . import routes
from .model import Model, NetworkState
from .plan import StepPlan, chunk_refusal, plan_step
from .streaming import free_run


class Network(Model):
    """An encoder, an architecture's body and a decoder, as one PyTorch module.

    `logits, state = network(inputs)` runs it plainly. `predict` and `backward` give the same
    results by the fastest route that holds, which `plan` shows.
    """

    @property
    def streams(self) -> bool:
        """Whether a sequence is known to give the same result in chunks as whole."""
        return chunk_refusal(self) is None

    def plan(self, batch: Batch, rule: LearningRule | None = None) -> StepPlan:
        """How this batch would be trained under `rule`, or predicted if there is none."""
        return plan_step(self, batch, rule)

    def predict(
        self, batch: Batch, state: NetworkState | None = None
    ) -> tuple[Tensor, Tensor, NetworkState | None]:
        """Return logits [n, classes], their n targets without padding, and the state to carry.

        After a task's `given_steps`, the network's outputs take the place of the batch's inputs.
        """
        if given := self.task.given_steps():
            logits, state = free_run(self, batch.inputs, state, given)
            return *routes.real_steps(logits, batch), state
        return routes.predict(self, self.plan(batch), batch, state)

    def backward(
        self,
        batch: Batch,
        state: NetworkState | None = None,
        rule: LearningRule | None = None,
        update: Callable[[], None] = lambda: None,
    ) -> tuple[Tensor, NetworkState | None]:
        """Add the gradient of the loss, with the rate penalty, to `.grad`; return it and the state.

        An online `rule` lets the sequence run in chunks, and may call `update` after every step.
        """
        plan = self.plan(batch, _BACK_PROPAGATION if rule is None else rule)
        return routes.backward(self, plan, batch, state, update)


_BACK_PROPAGATION = LearningRule()
