"""A tape: the tensor operations of one run of some code, to be repeated without its Python.

All tensors of that run stay where they are, and each replay writes into them again. So views need
no replay, kernels keep their arguments, and what depends on constants alone is done once.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, UntypedStorage, nn

from .torch_private import python_binding, pytorch_modes, tree_leaves

Call = Callable[[], object]
_ARITHMETIC = ("add", "sub", "rsub", "mul", "div")


class Recorder(Protocol):
    def add_call(self, work: Call) -> None: ...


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
    """

    def __init__(self, entries: Sequence[Operation | Call], exposed: set[UntypedStorage]) -> None:
        operations = [entry for entry in entries if isinstance(entry, Operation)]
        made = {memory for operation in operations for memory in operation.makes}
        written = [tensor for operation in operations for tensor in operation.overwrites]
        self._kept = entries, exposed
        self._outside = [tensor for tensor in written if tensor.untyped_storage() not in made]
        """Such as the running statistics of a batch norm."""
        self._before = [tensor.clone() for tensor in self._outside]
        self._random_state = torch.get_rng_state()
        changing = exposed | {tensor.untyped_storage() for tensor in written}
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

    def play(self) -> bool:
        """Replay. If the recorded code would have gone another way, change nothing and say so."""
        self._random_state = torch.default_generator.get_state()
        with torch.no_grad():
            for copy, tensor in zip(self._before, self._outside, strict=True):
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
        """Take back what the last replay did to the random state and to tensors from outside."""
        torch.set_rng_state(self._random_state)
        for copy, tensor in zip(self._before, self._outside, strict=True):
            tensor.copy_(copy)

    def effects(self) -> list[Tensor]:
        """The present values of all that `undo` restores."""
        return [torch.get_rng_state(), *self._outside]


def tensors_in(values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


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
    if name == "constant_pad_nd" and min(args[1], default=0) >= 0:
        return _padding(out, *args)
    if isinstance(out, Tensor) and not (_is_random(operation) or operation.overwrites):
        if name in _ARITHMETIC and out.dtype == args[0].dtype == torch.float32:
            # PyTorch would wrap and convert the number at every call.
            other = args[1] if isinstance(args[1], Tensor) else out.new_tensor(args[1])
            args = (other, args[0], *args[2:]) if name == "rsub" else (args[0], other, *args[2:])
            name = name.removeprefix("r")
        if _takes_out(function := python_binding(name), args, kwargs, out):
            return [functools.partial(function, *args, **kwargs, out=out)]
    return [functools.partial(_run_and_copy, operation, tensors_in(out))]


def _padding(out: Tensor, source: Tensor, widths: Sequence[int], value: float = 0) -> list[Call]:
    inner = out
    for axis, start in enumerate(widths[::2], 1):
        inner = inner.narrow(-axis, start, source.shape[-axis])
    return [functools.partial(out.fill_, value), functools.partial(inner.copy_, source)]


def _takes_out(function: Any, args: Any, kwargs: Any, like: Tensor) -> bool:
    try:
        function(*args, **kwargs, out=torch.empty_like(like))
    except (TypeError, RuntimeError, IndexError):
        return False
    return True


def _run_and_copy(operation: Operation, outs: Sequence[Tensor]) -> None:
    found = operation.run()
    found = [found] if isinstance(found, Tensor) else tensors_in(found)
    for out, values in zip(outs, found, strict=True):
        out.copy_(values)


def _require_same_value(operation: Operation) -> None:
    if operation.run() != operation.result:
        raise ValueError("Python has read a tensor whose value is now another.")
