"""Records a `Tape` while code runs as usual, and notices what a tape could not repeat."""

import functools
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn
from torch.overrides import TorchFunctionMode

from .snapshot import Opaque, Snapshot
from .tape import Call, Operation, Tape, recorder, tensors_in
from .torch_private import (
    QuietDispatchMode,
    outside_dispatch_modes,
    outside_function_modes,
    run_backward,
    schema,
    tree_map_only,
)

MOST_BYTES = 1 << 26
_UNSEEN_READS = {
    *("tolist", "numpy", "untyped_storage", "storage", "apply_", "map_", "backward", "grad"),
    *("__array__", "__dlpack__", "__repr__", "__reduce_ex__", "__deepcopy__", "tensor_split"),
}
"""Functions that may read a tensor's values without an operator."""
_NUMBERS = {"item", "__bool__", "__int__", "__index__", "__float__", "__complex__"}
_UNDECLARED_WRITES = ("running_mean", "running_var")


class Recording:
    """What the operators do in `with recording.running():`. Only `learned` may need gradients."""

    def __init__(self, learned: Iterable[Tensor]) -> None:
        self.fault: str | None = None
        """Why there is no tape."""
        self.bytes = 0
        """The memory that the tape keeps to itself."""
        self.entries: list[Operation | Call] = []
        self.exposed: set[UntypedStorage] = set()
        self.guards: list[Snapshot] = []
        self.operators = self.literals = self.numbers = 0
        """How many operators ran, tensors were made from Python's values, and numbers read."""
        self._learned = {t.untyped_storage() for t in learned if t.layout == torch.strided}
        self._made: set[UntypedStorage] = set()
        self._before: list[tuple[Tensor, Tensor]] = []
        self._first_random_state = self._random_state = torch.get_rng_state()

    @contextmanager
    def running(self) -> Iterator[None]:
        token = recorder.set(self)
        try:
            with _Operators(self), _Functions(self):
                yield
        finally:
            recorder.reset(token)
        self._require_same_random_state()

    def tape(self) -> Tape | None:
        """The tape, which can undo this run too; or None if there is a `fault`."""
        with self.refusing_on_error():
            if not self.fault:
                return Tape(self.entries, self.exposed, self._before, self._first_random_state)
        return None

    @contextmanager
    def refusing_on_error(self) -> Iterator[None]:
        """Make an error in the block a `fault`, since the code itself must run on."""
        try:
            yield
        except Opaque as error:
            self.refuse(f"it uses {error}")
        except Exception as error:
            self.refuse(f"recording failed with {type(error).__name__}: {error}")

    def refuse(self, fault: str) -> None:
        self.fault = self.fault or fault
        for held in (self.entries, self.exposed, self._made, self._before):
            held.clear()

    def add_call(self, work: Call) -> None:
        with _unfollowed(), outside_dispatch_modes():
            self._require_same_random_state()
            work()
            self._random_state = torch.get_rng_state()
        if not self.fault:
            self.entries.append(work)

    def add_operation(self, operator: Any, args: Any, kwargs: Any) -> Any:
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        if is_random:
            self._require_same_random_state()
        with self.refusing_on_error():
            for tensor in () if self.fault else _written(operator, args, kwargs):
                if tensor.untyped_storage() not in self._made:
                    self._before.append((tensor.detach(), tensor.detach().clone()))
        result = operator(*args, **kwargs)
        if is_random:
            self._random_state = torch.get_rng_state()
        with self.refusing_on_error():
            self._note(operator, args, kwargs, result)
        return result

    def _note(self, *call: Any) -> None:
        self.operators += 1
        if fault := self.fault or self._fault(*call):
            self.refuse(fault)
        elif operation := self._operation(*call):
            self.entries.append(operation)
            self._made |= operation.makes
            self.numbers += not (operation.makes or operation.overwrites)
            self.bytes += sum(memory.nbytes() for memory in operation.makes)
            if self.bytes > MOST_BYTES:
                self.refuse(f"its tensors take over {MOST_BYTES >> 20} MB")

    def _require_same_random_state(self) -> None:
        if not torch.equal(torch.get_rng_state(), self._random_state):
            self.refuse("it sets PyTorch's random state")

    def _fault(self, operator: Any, args: Any, kwargs: Any, result: Any) -> str | None:
        name = operator.overloadpacket.__name__
        if operator.namespace != "aten" or name in ("set_", "resize_", "resize_as_"):
            return f"it calls {operator}"
        if any(isinstance(value, torch.Generator) for value in (*args, *kwargs.values())):
            return "it draws from a generator of its own"
        if torch.Tag.dynamic_output_shape in operator.tags and (
            name != "index"
            or any(i.dtype in (torch.bool, torch.uint8) for i in tensors_in(args[1]))
        ):
            return f"the shape that `{name}` gives depends on values"
        given = tensors_in((args, kwargs))
        for tensor in (*given, *tensors_in(result)):
            is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
            if not (is_plain and tensor.is_cpu):
                return "it uses a tensor that is not a plain one on the CPU"
        if _memory([t for t in given if t.requires_grad]) - self._learned - self._made:
            return "a tensor that is no parameter of the network needs a gradient"
        return None

    def _operation(self, operator: Any, args: Any, kwargs: Any, result: Any) -> Operation | None:
        """The call on aliases of its tensors, whose shapes cannot change later. None for a view."""
        name = operator.overloadpacket.__name__
        if operator.is_view and name != "lift_fresh" and _memory(result) <= _memory(args):
            return None
        args, kwargs, result = tree_map_only(Tensor, Tensor.detach, (args, kwargs, result))
        if name == "lift_fresh":
            self.literals += 1
            operator, none = torch.ops.aten.clone.default, frozenset[UntypedStorage]()
            return Operation(operator, (result.clone(),), {}, result, none, _memory(result), ())
        overwrites, reads = _written(operator, args, kwargs), _memory((args, kwargs))
        makes = _memory(result) - reads
        is_view = tensors_in(result) and not (makes or overwrites)
        if is_view or torch.Tag.inplace_view in operator.tags:
            return None
        if name.startswith("new_") or name.endswith("_like"):
            reads = frozenset()
        return Operation(operator, args, kwargs, result, reads, makes, tuple(overwrites))


class _Operators(QuietDispatchMode):
    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with _unfollowed():
            return self.recording.add_operation(func, args, kwargs or {})


class _Functions(TorchFunctionMode):
    """Sees the uses of a tensor that pass no operator."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        recording, kwargs, name = self.recording, kwargs or {}, getattr(func, "__name__", "")
        if func is Tensor.backward and _is_plain_backward(args[0], kwargs):
            with self:  # `backward` itself would run outside this mode.
                return run_backward(args[:1], (torch.ones_like(args[0]),))
        literals, numbers = recording.literals, recording.numbers
        result = func(*args, **kwargs)
        if recording.fault:
            return result
        if name == "data_ptr":
            recording.exposed.add(args[0].untyped_storage())
        elif name in _UNSEEN_READS or (name in _NUMBERS and recording.numbers == numbers):
            recording.refuse(f"it reads a tensor with `{name}`")
        elif recording.literals > literals and any(
            isinstance(value, list | tuple) and tensors_in(value)
            for value in (*args, *kwargs.values())
        ):
            recording.refuse(f"`{name}` reads a list of tensors")
        elif name == "__set__" and func.__self__ is Tensor.data:
            recording.refuse("it sets a tensor's `data`")
        return result


def _is_plain_backward(loss: Tensor, options: dict[str, Any]) -> bool:
    has_options = any(value is not None and value is not False for value in options.values())
    return loss.requires_grad and loss.numel() == 1 and not has_options


def _written(operator: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The tensors whose values a call changes."""
    places = () if torch.Tag.inplace_view in operator.tags else _written_places(operator)
    found = [args[number] if number < len(args) else kwargs.get(name) for number, name in places]
    return tensors_in(found)


@functools.cache
def _written_places(operator: Any) -> list[tuple[int, str]]:
    return [
        (number, argument.name)
        for number, argument in enumerate(schema(operator).arguments)
        if argument.name in _UNDECLARED_WRITES
        or (argument.alias_info and argument.alias_info.is_write)
    ]


def _memory(values: Any) -> frozenset[UntypedStorage]:
    return frozenset(tensor.untyped_storage() for tensor in tensors_in(values))


@contextmanager
def _unfollowed() -> Iterator[None]:
    """Hide the recording's own work from its function mode, and from whatever follows lines."""
    follower, token = sys.gettrace(), recorder.set(None)
    sys.settrace(None)
    try:
        with outside_function_modes():
            yield
    finally:
        sys.settrace(follower)
        recorder.reset(token)
