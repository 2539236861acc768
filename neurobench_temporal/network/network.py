"""The network that a run trains: each step is planned, and then takes the plan's route."""

from collections.abc import Callable

from torch import Tensor

from ..contracts.rule import LearningRule, carries_state
from ..data.batches import Batch
from . import routes
from .model import Model, NetworkState
from .plan import StepPlan, chunk_refusal, plan_step
from .readout import real_steps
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

    def plan(
        self, batch: Batch, rule: LearningRule | None = None, *, carries: bool | None = None
    ) -> StepPlan:
        """How this batch would be trained under `rule`, or predicted if there is none.

        `carries` is as for `backward`. By default it is what a run passes.
        """
        if carries is None:
            carries = carries_state(self.task, rule)
        return plan_step(self, batch, rule, carries)

    def predict(
        self, batch: Batch, state: NetworkState | None = None, *, carries: bool = True
    ) -> tuple[Tensor, Tensor, NetworkState | None]:
        """Return logits [n, classes], their n targets without padding, and the state to carry.

        After a task's `given_steps`, the network's outputs take the place of the batch's inputs.
        """
        if given := self.task.given_steps():
            logits, state = free_run(self, batch.inputs, state, given)
            return *real_steps(logits, batch), state
        plan = self.plan(batch, carries=carries or state is not None)
        return routes.predict(self, plan, batch, state)

    def backward(
        self,
        batch: Batch,
        state: NetworkState | None = None,
        rule: LearningRule | None = None,
        update: Callable[[], None] = lambda: None,
        *,
        carries: bool = True,
    ) -> tuple[Tensor, NetworkState | None]:
        """Add the gradient of the loss, with the rate penalty, to `.grad`; return it and the state.

        An online `rule` lets the sequence run in chunks, and may call `update` after every step.
        `carries=False` says that no later call goes on from the final state, so that a per-step
        task may run as one stack.
        """
        rule = _BACK_PROPAGATION if rule is None else rule
        plan = self.plan(batch, rule, carries=carries or state is not None)
        return routes.backward(self, plan, batch, state, update)


_BACK_PROPAGATION = LearningRule()
