"""Runs the streaming step for `model.step`, by the quickest route that gives the same result."""

import contextlib
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from ...base.errors import UserError
from ...base.snapshot import Opaque
from ...base.torch_private import forward_hooks, layer_tensors, registered, versions
from ...compiler.ir import Unsupported
from ...compiler.purity import Reads, Watcher
from ...contracts.state import detached
from ...layers.layer import SpikingLayer
from ...layers.step_numbers import require_rows
from ...network.plan import body_refusal
from .frozen import frozen, quickened
from .step import PureStep, StreamingStep, Trained, own_code

Route = Literal["pure", "modules", "again"]
"""A `PureStep`; a `StreamingStep`; or, if the network cannot stream, the whole sequence again."""
_KEPT_GRAPHS = 8


class StepState(NamedTuple):
    """The state that `TrainedModel.step` passes from one step to the next."""

    route: Route
    shape: torch.Size
    """That of a step's input."""
    values: tuple[Any, ...]
    """The streaming step's state; on the route `again`, the network's before and after `held`."""
    steps: int = 0
    held: tuple[Tensor, ...] = ()
    """The inputs that `values` do not include yet, such as those of an unfinished hop."""
    output: Any = None
    """The latest prediction, which a sample keeps once it has `ended` [B, 1]."""
    ended: Tensor | None = None


class Stepper:
    """Chooses a route at the start of a stream, and keeps the graphs of the quickest."""

    def __init__(self, trained: Trained, forget: int | None) -> None:
        self.trained, self.forget = trained, forget
        self.modules = StreamingStep(trained, forget)
        self.graphs: _Graphs | None = None

    def __reduce__(self) -> Any:
        return type(self), (self.trained, self.forget)

    def start(self, x: Tensor, streams: bool) -> StepState:
        """The state before the first step x."""
        network = self.trained.network
        learns = torch.is_grad_enabled() and any(
            t.requires_grad for t in (x, *network.parameters())
        )
        if streams and not (learns or own_code(network)):
            if self.graphs is None or self.graphs.outdated():
                self.graphs = _Graphs(self.trained, self.forget)
            if step := self.graphs.step:
                return StepState("pure", x.shape, tuple(step.initial_state(len(x)).values()))
        if streams and not body_refusal(network):
            self.modules = StreamingStep(self.trained, self.forget)
            return StepState("modules", x.shape, tuple(self.modules.initial_state(len(x)).values()))
        if self.forget:
            raise UserError("This model runs its whole sequence at each step, so it cannot forget.")
        return StepState("again", x.shape, (None, None))

    def advance(self, x: Tensor, state: StepState) -> StepState:
        """The state after the raw values x, with the prediction as its `output`."""
        route, shape, values, steps, held, output, _ = state
        if route == "again":
            return self._again(x, state)
        if route == "modules":
            latest, *after = self.modules(x[:, None], *values)
            output = output if latest is None else latest
            return StepState(route, shape, tuple(after), steps + 1, (), output)
        graphs = self.graphs = self.graphs or _Graphs(self.trained, self.forget)
        if (step := graphs.step) is None or any(graphs.hooks):
            raise UserError("The model has new code or a new hook. Start a new stream.")
        if step.longest is not None and steps >= step.longest:
            for method, rows in step.limits.items():
                require_rows(method, rows, self.trained.network.body_steps(steps + 1))
        is_tracked = x.requires_grad or (output is not None and output.requires_grad)
        if step.hop == 1:
            result = graphs.function(x, is_tracked)(x, *values)
            return StepState(route, shape, result[1:], steps + 1, (), result[0])
        # The encoder has output at a hop's first step, and a state of fixed shape after its last.
        held = (*held, x.clone())
        if len(held) in (1, step.hop):
            x = torch.stack(held * (step.hop // len(held)), 1)
            result = graphs.function(x, is_tracked)(x, *values)
            if len(held) == 1:
                output = result[0]
            else:
                values, held = result[1:], ()
        return StepState(route, shape, values, steps + 1, held, output)

    def _again(self, x: Tensor, state: StepState) -> StepState:
        trained, network = self.trained, self.trained.network
        (before, after), held = state.values, state.held
        if network.task.continuous and state.steps % trained.steps == 0:
            held, before = (), detached(after, next_window=True)
        held = (*held, trained.scaled(x, 1).clone())
        logits, after = network(torch.stack(held), before)
        output = trained.in_units(logits[-1] if network.task.per_step else logits)
        return StepState("again", state.shape, (before, after), state.steps + 1, held, output)


class _Graphs:
    """The network's `PureStep`, or None, and its graph for each kind of input."""

    def __init__(self, trained: Trained, forget: int | None) -> None:
        network = trained.network
        self.tensors = list(layer_tensors(network).values())
        self.copies = [tensor.detach().clone() for tensor in self.tensors]
        self.functions: dict[Any, Callable[..., Any]] = {}
        parts: Any = tuple(network.modules())[1:]
        reads, step = Reads(), None
        with contextlib.suppress(Unsupported, Opaque), torch.inference_mode(False), torch.no_grad():
            step = PureStep(trained, forget)
            with Watcher(parts, reads, strict=False):
                step(step.example, *step.initial_state(1).values())
        try:
            self.snapshot = reads.snapshot(parts)
        except Opaque:
            step, self.snapshot = None, Reads().snapshot(torch.nn.Module())
        self.snapshot.add_structure(network)
        self.step, self.versions = step, versions(self.tensors)
        self.hooks = [hooks for part in parts for hooks in forward_hooks(part)]
        # A layer's own attributes are bookkeeping, which any call of the model may change.
        self.tables = [vars(m) for m in network.modules() if not isinstance(m, SpikingLayer)]
        self.tables += [table for m in network.modules() for table in registered(m) if table]
        self.entries = [table.copy() for table in self.tables]

    def edited(self) -> bool:
        """Whether an attribute was set, or a weight changed in place. It suits every step."""
        try:
            return self.tables != self.entries or versions(self.tensors) != self.versions
        except (RuntimeError, ValueError):  # Another tensor or array has no one truth value.
            return True

    def outdated(self) -> bool:
        """Whether anything that the step reads has changed, however deeply nested."""
        is_changed = self.edited() or self.snapshot.changed()
        return bool(is_changed) or not all(map(_equal, self.tensors, self.copies))

    def function(self, x: Tensor, is_tracked: bool) -> Callable[..., Any]:
        """The step for inputs like x: a graph, unless it has gradients or was edited."""
        if is_tracked or self.edited():
            return self._untraced
        if (function := self.functions.get(key := (x.shape, x.dtype, x.device))) is None:
            assert self.step is not None
            state = self.step.initial_state(len(x)).values()
            try:
                function = quickened(frozen(self._untraced, [x, *state]))
            except Unsupported:
                function = self._untraced
            self.functions = dict([*self.functions.items(), (key, function)][-_KEPT_GRAPHS:])
        return function

    def _untraced(self, x: Tensor, *state: Tensor) -> Any:
        assert self.step is not None
        return self.step(x[:, None] if self.step.hop == 1 else x, *state)


def _equal(first: Tensor, second: Tensor) -> bool:
    return (first.dtype, first.device) == (second.dtype, second.device) and first.equal(second)
