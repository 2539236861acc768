"""Replays a training step on the CPU from a tape, since a small model spends its time in Python.

A replay runs none of the step's Python. So that code must have been seen to change nothing, all
that it reads must be as it was, and the tape must once have given the very bits of a plain step.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...base.recording import MOST_BYTES, Recording
from ...base.snapshot import Snapshot, tensor_state
from ...base.tape import Tape
from ...base.torch_private import pytorch_modes
from ...compiler.purity import Reader, Reads
from ...contracts.rule import LearningRule
from ...data.batches import Batch
from ...layers.backend_choice import AUTO, candidates
from ...network.network import Network
from ...network.plan import StepPlan
from .guard import Guard
from .replay import host_randomness

SHORTEST_RUN = 64
"""In fewer steps, a recording would not pay."""
PLAIN_STEPS = 4
"""How often a shape of batch comes before it is recorded, and again after its tape has lapsed."""
_REPLAYS_THAT_PAY = 32
_MOST_TAPES, _MOST_UNUSED = 16, 3
_BYTES_PER_OPERATOR = 1 << 16
"""Copying as many takes about as long as a replay saves on one operator."""


@dataclass
class _Step:
    """A recorded step: its tape, the batch that this reads, and the results that it writes."""

    tape: Tape
    guards: list[Snapshot]
    bytes: int
    batch: Batch
    loss: Tensor
    parameters: list[Tensor]
    gradients: list[Tensor | None]
    replays: int = 0

    def play(self, batch: Batch) -> str | None:
        """Compute the loss and the gradients, or name what has changed since the recording."""
        for guard in self.guards:
            if changed := guard.changed():
                return changed
        for fixed, given in zip(self.batch, batch, strict=True):
            if fixed is not None and given is not None:
                fixed.copy_(given)
        return None if self.tape.play() else "a value that Python reads from a tensor"

    def outcome(self, loss: Tensor, gradients: list[Tensor | None]) -> list[Any]:
        """The bits of all that a step leaves behind."""
        found = (loss, *gradients, *self.tape.effects())
        return [None if t is None else tensor_state(t) for t in found]


class Tapes:
    """Adds a batch's gradients to `.grad`, from a tape for each shape of batch that comes often."""

    def __init__(self, network: Network, rule: LearningRule) -> None:
        self.network, self.rule = network, rule
        self.reads = Reads()
        self.steps: dict[Any, _Step] = {}
        self.waited = Counter[Any]()
        self.patience = PLAIN_STEPS
        self.unused = 0
        """How many tapes in a row have lapsed before their first replay."""

    def backward(self, batch: Batch) -> Tensor | None:
        """Return the batch's loss, or None if the caller is to take this step as usual."""
        shape = _shape(batch)
        if (step := self.steps.get(shape)) is None:
            self.waited[shape] += 1
            is_due = self.waited[shape] > self.patience and not self.network.replay_fault
            return self._record(batch, shape) if is_due else None
        if any(parameter.grad is not None for parameter in step.parameters):
            return None
        if changed := step.play(batch):
            self._drop(shape, changed)
            return None
        step.replays += 1
        if step.replays == 1:
            return self._trial(step, batch)
        # Copies, since `after_update` may keep a gradient, which the next replay would overwrite.
        for parameter, gradient in zip(step.parameters, step.gradients, strict=True):
            parameter.grad = _copied(gradient)
        return step.loss.clone()

    def _plain(self, batch: Batch) -> Tensor:
        return self.rule.train_step(self.network, batch, None, lambda: None)[0]

    def _drop(self, shape: Any, changed: str) -> None:
        """A recording costs several steps, so each that was in vain puts off the next further."""
        replays, self.waited[shape] = self.steps.pop(shape).replays, 0
        self.patience = 2 * self.patience if replays < _REPLAYS_THAT_PAY else PLAIN_STEPS
        self.unused = 0 if replays else self.unused + 1
        if self.unused == _MOST_UNUSED:
            self._refuse(f"{changed} changes from step to step")

    def _refuse(self, fault: str) -> None:
        self.network.replay_fault = fault
        self.steps.clear()

    def _record(self, batch: Batch, shape: Any) -> Tensor | None:
        network, parameters = self.network, list[Tensor](self.network.parameters())
        plan, fixed = network.plan(batch, self.rule), Batch(*map(_copied, batch))
        is_full = sum(step.bytes for step in self.steps.values()) > MOST_BYTES
        if (
            not plan.replayable
            or is_full
            or len(self.steps) >= _MOST_TAPES
            or _shape(fixed) != shape
            or batch.inputs.requires_grad
            or any(pytorch_modes())
            or any(parameter.grad is not None for parameter in parameters)
        ):
            self.waited[shape] = -_REPLAYS_THAT_PAY
            return None
        # The first step that is followed only shows what the next must be seen to leave unchanged.
        if self.reads == Reads():
            return self._followed(plan, lambda: self._plain(batch))
        known, recording = self.reads.count(), Recording(parameters)
        with recording.refusing_on_error():
            guard = Guard([network, self.rule], self.reads)
        if recording.fault:
            self._refuse(recording.fault)
            return None

        def record() -> Tensor:
            with recording.running():
                return self._plain(fixed)

        loss = self._followed(plan, record)
        if changed := guard.changed():
            recording.refuse(f"it changes {changed}")
        tape = None if network.replay_fault or self.reads.count() > known else recording.tape()
        if tape is None:
            if fault := network.replay_fault or recording.fault:
                self._refuse(fault)
            return loss
        guards = [guard, *dict.fromkeys(recording.guards)]
        size, gradients = recording.bytes + fixed.inputs.nbytes, [p.grad for p in parameters]
        self.steps[shape] = _Step(tape, guards, size, fixed, loss, parameters, gradients)
        if tape.copied_bytes > _BYTES_PER_OPERATOR * recording.operators:
            self._refuse("its tensors are too large for a replay to save time")
        # PyTorch computes a few derivatives in another way under a mode, so this step is not used.
        tape.undo()
        network.zero_grad()
        return None

    def _followed(self, plan: StepPlan, step: Callable[[], Tensor]) -> Tensor:
        backends = {*candidates(AUTO), *(own.backend for own in plan.layers.values())}
        trusted = {type(b).__module__ for b in backends if b.replayable and b.device_type == "cpu"}
        before = host_randomness()[:2]
        with Reader(self.reads, trusted) as reader:
            loss = step()
        if reader.fault:
            self._refuse(reader.fault)
        elif host_randomness()[:2] != before:
            self._refuse("it draws random numbers from Python or NumPy")
        return loss

    def _trial(self, step: _Step, batch: Batch) -> Tensor:
        """Take the step that has just been replayed again, plainly, and compare the two."""
        replayed = step.outcome(step.loss, step.gradients)
        step.tape.undo()
        loss = self._plain(batch)
        if step.outcome(loss, [parameter.grad for parameter in step.parameters]) != replayed:
            self._refuse("a replay gave another result than the step itself")
        return loss


def _shape(batch: Batch) -> tuple[Any, ...]:
    return tuple(
        None if part is None else (part.shape, part.stride(), part.dtype, part.requires_grad)
        for part in batch
    )


def _copied(part: Any) -> Any:
    return None if part is None else part.clone()
