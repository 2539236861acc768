"""A tape: the tensor operations of one run of some code, to be repeated without its Python.

All tensors of that run stay where they are, and each replay writes into them again. So views need
no replay, kernels keep their arguments, and what depends on constants alone is done once.
"""

import functools
from collections.abc import Callable, Iterable, Sequence, ValuesView
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage, nn

from .snapshot import Snapshot, tensor_state
from .torch_private import out_overload, python_binding, pytorch_modes

Call = Callable[[], object]
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div")


class Recorder(Protocol):
    guards: list[Snapshot]
    """Values on which the recorded code depends, though no line of it reads them."""

    def add_call(self, work: Call) -> None: ...

    def refuse(self, fault: str) -> None: ...


recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
"""What is recording a tape in this thread."""


def in_each_replay(work: Call) -> None:
    """Call `work()` now and, if a training step is being recorded, in each replay of that step.

    It is for work on tensors that is not made of PyTorch's operators, such as a kernel's launch.
    A replay finds new values in the same tensors, and keeps alive each whose `data_ptr()` was
    taken. `work` may write only to those, and to tensors from `empty`.
    """
    active = recorder.get()
    work() if active is None else active.add_call(work)


def has_torch_function(tensors: Sequence[Tensor]) -> bool:
    """`torch.overrides.has_torch_function`, which overlooks the mode that records a tape."""
    if recorder.get() is None or pytorch_modes()[0] > 1:
        return torch.overrides.has_torch_function(tensors)
    return any(type(tensor) not in (Tensor, nn.Parameter) for tensor in tensors)


class Operation(NamedTuple):
    """One call of an ATen operator."""

    operator: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any
    reads: frozenset[UntypedStorage]
    """The memory whose values the result depends on."""
    makes: frozenset[UntypedStorage]
    """The memory of a new result."""
    overwrites: tuple[Tensor, ...]

    def run(self) -> Any:
        return self.operator(*self.args, **self.kwargs)


class Tape:
    """Repeats a recording's entries on the present values of the tensors that it did not make.

    `exposed` is the memory that may change between operations, as a kernel's output does.
    `before` has each tensor from outside that the recording overwrote, with its earlier values.
    """

    def __init__(
        self,
        entries: Sequence[Operation | Call],
        exposed: set[UntypedStorage],
        before: Sequence[tuple[Tensor, Tensor]],
        random_state: Tensor,
    ) -> None:
        operations = [entry for entry in entries if isinstance(entry, Operation)]
        self._kept, self._before, self._random_state = (entries, exposed), before, random_state
        changing = exposed | {t.untyped_storage() for own in operations for t in own.overwrites}
        constant: set[UntypedStorage] = set()
        self.calls: list[Call] = []
        for entry in entries:
            if not isinstance(entry, Operation):
                self.calls.append(entry)
            elif entry.overwrites or _is_random(entry) or not entry.reads <= constant:
                self.calls += _repeating(entry)
            elif entry.makes & changing:
                self.calls += _refilling(entry)
            elif "empty" not in _name(entry):
                constant |= entry.makes
        copying = [call for call in self.calls if isinstance(call, _RunAndCopy)]
        self.copied_bytes = sum(out.nbytes for call in copying for out in call.outs)
        """The size of the results that a replay cannot compute in their place."""

    def play(self) -> bool:
        """Replay. If the recorded code would have gone another way, change nothing and say so."""
        self._random_state = torch.default_generator.get_state()
        with torch.no_grad():
            for tensor, copy in self._before:
                copy.copy_(tensor)
            try:
                for call in self.calls:
                    call()
            except Exception:  # An error is for the code itself to raise.
                self.undo()
                return False
        return True

    @torch.no_grad()
    def undo(self) -> None:
        """Take back what the last run did to the random state and to tensors from outside."""
        torch.set_rng_state(self._random_state)
        for tensor, copy in reversed(self._before):
            tensor.copy_(copy)

    def effects(self) -> list[Tensor]:
        """The present values of all that `undo` restores."""
        return [torch.get_rng_state(), *(tensor for tensor, _ in self._before)]


def tensors_in(values: Any) -> list[Tensor]:
    """The tensors in nested lists, tuples and dictionaries."""
    if isinstance(values, Tensor):
        return [values]
    values = values.values() if isinstance(values, dict) else values
    is_nested = isinstance(values, list | tuple | ValuesView)
    return [tensor for part in values for tensor in tensors_in(part)] if is_nested else []


def _name(operation: Operation) -> str:
    return operation.operator.overloadpacket.__name__


def _is_random(operation: Operation) -> bool:
    return torch.Tag.nondeterministic_seeded in operation.operator.tags


def _refilling(operation: Operation) -> Iterable[Call]:
    """The calls that restore a result which is the same every time, but is then overwritten."""
    if "empty" not in _name(operation):
        for out, values in zip(*map(tensors_in, (operation.result, operation.run())), strict=True):
            yield functools.partial(out.copy_, values)


def _repeating(operation: Operation) -> list[Call]:
    """The quickest calls that compute an operation's result again, into the same memory."""
    _, args, kwargs, out, *_ = operation
    name = _name(operation)
    if name in ("copy_", "clone", "_to_copy"):
        return [functools.partial(out.copy_, args[name == "copy_"])]
    if operation.overwrites and not operation.makes:
        return [functools.partial(operation.operator, *args, **kwargs)]
    if not operation.makes:
        return [functools.partial(_require_same_value, operation)]
    if (inner := _inner_part(operation)) is not None:
        border = args[2] if name == "constant_pad_nd" and args[2:] else 0
        return [functools.partial(out.fill_, border), functools.partial(inner.copy_, args[0])]
    outs = tensors_in(out)
    if not (_is_random(operation) or operation.overwrites):
        if name in _ARITHMETIC and out.dtype == args[0].dtype == torch.float32:
            # PyTorch would wrap and convert the number at every call.
            other = args[1] if isinstance(args[1], Tensor) else out.new_tensor(args[1])
            quick = (other, args[0], *args[2:]) if name == "rsub" else (args[0], other, *args[2:])
            ways = [(functools.partial(python_binding(name.removeprefix("r")), *quick), ["out"])]
        else:
            binding = python_binding(name) if len(outs) == 1 else None
            ways = [(functools.partial(binding, *args), ["out"])] if binding else []
        if found := out_overload(operation.operator):
            ways.append((functools.partial(found[0], *args), found[1]))
        for function, names in ways:
            if _agrees(operation, function, names):
                kwargs = kwargs | dict(zip(names, outs, strict=True))
                return [functools.partial(function, **kwargs)]
    return [_RunAndCopy(operation, outs)]


def _inner_part(operation: Operation) -> Tensor | None:
    """Where the first argument lies in a result that is otherwise filled with one value."""
    name, args, out = _name(operation), operation.args, operation.result
    if name in ("slice_backward", "select_backward"):
        return getattr(torch.ops.aten, name.removesuffix("_backward"))(out, *args[2:])
    if name != "constant_pad_nd" or min(args[1], default=0) < 0:
        return None
    for axis, start in enumerate(args[1][::2], 1):
        out = out.narrow(-axis, start, args[0].shape[-axis])
    return out


def _agrees(operation: Operation, function: Callable[..., Any], names: Sequence[str]) -> bool:
    """Whether a function that writes to its arguments `names` gives the operation's very bits."""
    outs = [torch.empty_like(out) for out in tensors_in(operation.result)]
    try:
        function(**operation.kwargs, **dict(zip(names, outs, strict=True)))
        expected = tensors_in(operation.run())
    except (TypeError, ValueError, RuntimeError, IndexError):
        return False
    return [*map(tensor_state, outs)] == [*map(tensor_state, expected)]


@dataclass
class _RunAndCopy:
    operation: Operation
    outs: Sequence[Tensor]

    def __call__(self) -> None:
        found = self.operation.run()
        found = [found] if isinstance(found, Tensor) else [t for t in found if t is not None]
        for out, values in zip(self.outs, found, strict=True):
            out.copy_(values)


def _require_same_value(operation: Operation) -> None:
    if operation.run() != operation.result:
        raise ValueError("Python has read a tensor whose value is now another.")
