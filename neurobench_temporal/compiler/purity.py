"""Watches a step run on real tensors, to find what it reads and what a trace would miss.

A trace holds tensor operations only. So a step may be compiled only if it changes nothing, calls
nothing outside tensor arithmetic, and performs the same operations every time.
"""

import dis
import functools
import gc
import sys
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from types import CodeType, FrameType, ModuleType
from typing import Any, Self

from torch import Tensor, nn

from ..base.snapshot import ANY_ATTRIBUTE, ANY_SUBMODULE, Opaque, Snapshot, is_library
from ..base.torch_private import TorchDispatchMode, enters_compiled_code, schema
from .ir import Unsupported

_CORE = __name__.partition(".")[0]
_PURE_MODULES = {
    *("abc", "bisect", "builtins", "cmath", "collections", "contextlib", "copy", "copyreg"),
    *("dataclasses", "enum", "fractions", "functools", "inspect", "itertools"),
    *("math", "numbers", "operator", "re", "statistics", "types", "typing", "warnings"),
    *("collections_abc", "weakref", "weakrefset", "numpy", "torch", _CORE),
    "typing_extensions",
}
_IMPORTING = ("importlib", "_frozen_importlib", "lazy_loader")
_IMPURE_BUILTINS = {"print", "input", "open", "breakpoint", "eval", "exec", "globals"}
_READS_ANY_ATTRIBUTE = {
    *("getattr", "hasattr", "vars", "attrgetter", "methodcaller", "modules", "children"),
    *("__getattr__", "__getattribute__"),
}
_WALK_SUBMODULES = ("torch.nn.modules.module", "torch.nn.utils")
_CALL_OR_LOOK_UP = (nn.Module.__call__.__code__, nn.Module.__getattr__.__code__)
_READS_SHAPES = {"shape", "size", "len", "numel", "nelement"}
_READS_UNGUARDED = {"data_ptr", "initial_seed", "get_rng_state", "default_generator", "_version"}
_CALLED_BY_NAME = {"training", "forward", "backward", "input_weight", "recurrent_weight"}
_NO_ARITHMETIC = {"clone", "_unsafe_view", "detach"}


class Impure(Unsupported):
    """The step depends on, or changes, something besides its arguments and the layer's values."""


class _Abort(BaseException):
    """Stops the step before the line runs. No `except Exception` in a plugin can swallow it."""


@dataclass
class Reads:
    """The names that a layer's code uses, from the lines of it that have run."""

    attributes: set[str] = field(default_factory=_CALLED_BY_NAME.copy)
    variables: dict[int, tuple[dict[str, Any], set[str]]] = field(default_factory=dict)
    """The global variables of each Python module."""
    shapes: bool = False
    """Whether the step may have looked at the batch size."""

    def count(self) -> int:
        """The number of names, which only grows."""
        return len(self.attributes) + sum(len(names) for _, names in self.variables.values())

    def snapshot(self, layer: nn.Module, *, undoable: bool = False) -> Snapshot:
        """The present values behind these names."""
        snapshot = Snapshot(self.attributes, undoable=undoable)
        snapshot.add(layer)
        for namespace, names in self.variables.values():
            snapshot.add_variables(namespace, names)
        return snapshot


class _Follower:
    """Follows the Python lines that run in a `with` block, and adds what they use to `reads`."""

    core: tuple[str, ...] = (f"{_CORE}.layers", f"{_CORE}.contracts")
    """The parts of this package whose lines count too."""
    machinery: tuple[str, ...] = (*_IMPORTING, "torch._compile", "torch._dynamo", "torch._ops")
    """What these modules call is no part of the step."""

    def __init__(self, reads: Reads) -> None:
        self.reads = reads
        self.line = ""
        """Where the user's code is, as `file, line n`."""
        self._paused = False

    def __enter__(self) -> Self:
        self._outer, self._collects = sys.gettrace(), gc.isenabled()
        gc.disable()  # A finalizer would look like a call that the step makes.
        sys.settrace(self._on_call)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, _: Any) -> None:
        sys.settrace(self._outer)
        if self._collects:
            gc.enable()

    def _is_users(self, frame: FrameType) -> bool:
        return not is_library(frame.f_globals.get("__name__"))

    def _object(self, fault: str) -> None:
        """Called before a line that reaches outside tensor arithmetic."""
        raise NotImplementedError

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        module = str(frame.f_globals.get("__name__"))
        if self._paused:
            return None
        if module.startswith(self.machinery):
            self._paused, frame.f_trace_lines = True, False
            return self._resume
        if module.startswith(self.core) or self._is_users(frame):
            return self._on_line
        if frame.f_back and self._is_users(frame.f_back):
            self._require_pure(module)
            if module.startswith(_WALK_SUBMODULES) and frame.f_code not in _CALL_OR_LOOK_UP:
                self.reads.attributes.add(ANY_SUBMODULE)
        return None

    def _resume(self, _: FrameType, event: str, __: Any) -> Any:
        self._paused = event != "return"
        return self._resume

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        names, variables, imports = _names_by_line(frame.f_code)[frame.f_lineno]
        if not self._is_users(frame):
            self.reads.attributes |= names
        elif event == "line":
            self.line = f"{frame.f_code.co_filename}, line {frame.f_lineno}"
            self._before_line(frame.f_globals, names, variables, imports)
        return self._on_line

    def _before_line(
        self, namespace: dict[str, Any], names: set[str], variables: set[str], imports: set[str]
    ) -> None:
        self.reads.attributes |= names | {ANY_ATTRIBUTE} if names & _READS_ANY_ATTRIBUTE else names
        for space, used in ((namespace, variables), (sys.modules, imports)):
            self._add_variables(space, used)
            for name in used:
                value = space.get(name)
                if name in _IMPURE_BUILTINS and name not in space:
                    self._object(f"calls `{name}`")
                if isinstance(value, ModuleType | type(len)):
                    self._require_pure(getattr(value, "__module__", None) or _name_of(value))

    def _add_variables(self, space: dict[str, Any], names: set[str]) -> None:
        self.reads.variables.setdefault(id(space), (space, set()))[1].update(names)

    def _require_pure(self, module: str) -> None:
        package = module.partition(".")[0].lstrip("_")
        if is_library(module) and package not in _PURE_MODULES:
            self._object(f"uses the module `{package}`")


class Watcher(_Follower):
    """Follows the Python lines that run in a `with` block, and undoes what they change.

    It adds what they use to `reads`. If `strict`, it raises `Impure` for a line that leaves
    something changed or reaches outside.
    """

    def __init__(self, layer: nn.Module, reads: Reads, *, strict: bool) -> None:
        super().__init__(reads)
        self.layer, self.strict = layer, strict
        self._blamed: dict[str, str] = {}

    def __enter__(self) -> Self:
        self._before = self.reads.snapshot(self.layer, undoable=True)
        return super().__enter__()

    def __exit__(self, kind: Any, error: BaseException | None, _: Any) -> None:
        super().__exit__(kind, error, _)
        changed = self._before.changed()
        self._before.restore()
        if isinstance(error, _Abort):
            raise Impure(f"its code {error} ({self.line})") from None
        if changed and self.strict:
            raise Impure(f"its step changes {changed} ({self._blamed.get(changed, self.line)})")

    def _object(self, fault: str) -> None:
        if self.strict:
            raise _Abort(fault)

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        if self.strict and self._is_users(frame):  # A library's node may put a value back.
            changed = self._before.changed()
            self._blamed = {changed: self._blamed.get(changed, self.line)} if changed else {}
        return super()._on_line(frame, event, _)

    def _before_line(
        self, namespace: dict[str, Any], names: set[str], variables: set[str], imports: set[str]
    ) -> None:
        reads, known = self.reads, self.reads.count()
        reads.shapes |= self.strict and bool(names & _READS_SHAPES)
        if "grad" in names - variables and "autograd" not in names:
            self._object("reads a tensor's `grad`")  # The traced parameters have none.
        super()._before_line(namespace, names, variables, imports)
        if reads.count() > known:
            self._before.follow(reads.attributes)
            try:
                reads.snapshot(self.layer)
            except Opaque as error:
                raise _Abort(f"uses {error}, whose state cannot be read") from None

    def _add_variables(self, space: dict[str, Any], names: set[str]) -> None:
        _, known = self.reads.variables.get(id(space), (space, set()))
        self._before.add_variables(space, names - known)
        super()._add_variables(space, names)


class Reader(_Follower):
    """Follows a real training step without disturbing it, to find what its code reads.

    `trusted` names the packages of backends, which answer for their own code.
    """

    core = (*_Follower.core, f"{_CORE}.network.model", f"{_CORE}.network.filters")
    machinery = (*_IMPORTING, f"{_CORE}.base.tape")

    def __init__(self, reads: Reads, trusted: Iterable[str]) -> None:
        super().__init__(reads)
        self.fault: str | None = None
        """The first thing that a user's code did besides tensor arithmetic."""
        self._trusted = tuple(trusted)
        self._users: dict[Any, bool] = {}

    def _is_users(self, frame: FrameType) -> bool:
        module = str(frame.f_globals.get("__name__"))
        if module not in self._users:
            is_trusted = module in self._trusted or module.rpartition(".")[0] in self._trusted
            is_generated = module.startswith("namedtuple_")
            self._users[module] = not (is_library(module) or is_trusted or is_generated)
        return self._users[module]

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        is_backend = str(frame.f_globals.get("__name__")).startswith(self._trusted)
        # A tape keeps only tensors alive.
        if is_backend and not self._paused and "ctypes" in frame.f_code.co_names:
            self.fault = self.fault or f"{frame.f_code.co_qualname} takes an array's address"
        elif enters_compiled_code(frame.f_code):
            self._object("calls a function from `torch.compile`")
        return super()._on_call(frame)

    def _object(self, fault: str) -> None:
        self.fault = self.fault or f"its code {fault} ({self.line})"

    def _before_line(
        self, namespace: dict[str, Any], names: set[str], variables: set[str], imports: set[str]
    ) -> None:
        for name in names & _READS_UNGUARDED:
            self._object(f"uses `{name}`")
        super()._before_line(namespace, names, variables, imports)


def _name_of(value: Any) -> str:
    """The name of a module, or of the module of a built-in method's class."""
    return value.__name__ if isinstance(value, ModuleType) else type(value.__self__).__module__


@functools.lru_cache(1024)
def _names_by_line(code: CodeType) -> dict[int | None, tuple[set[str], set[str], set[str]]]:
    """For each line: every name and string on it, its global variables, and what it imports."""
    lines: dict[int | None, Any] = defaultdict(lambda: (set(), set(), set()))
    for instruction in dis.get_instructions(code):
        is_name = instruction.opcode in (*dis.hasname, *dis.hasconst)
        if is_name and isinstance(name := instruction.argval, str) and instruction.positions:
            names, variables, imports = lines[instruction.positions.lineno]
            names.add(name)
            if instruction.opname.endswith("_GLOBAL"):
                variables.add(name)
            elif instruction.opname == "IMPORT_NAME":
                imports.add(name)
    return lines


class Operations(TorchDispatchMode):
    """Lists the arithmetic in a `with` block, leaving out shapes, for comparison between runs."""

    def __init__(self, watcher: Watcher, given: list[Tensor]) -> None:
        super().__init__()
        self.watcher, self.given = watcher, {tensor.untyped_storage() for tensor in given}
        self.found: list[tuple[Any, str]] = []
        """Each operator with its numbers, and the line that called it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, kwargs or {}
        writes = schema(func).is_mutable and isinstance(args[0], Tensor)
        if writes and args[0].untyped_storage() in self.given:
            raise _Abort("changes an argument, a parameter or a buffer in place")
        if name == "lift_fresh":  # A tensor made from Python's or NumPy's values.
            self.found.append(({*map(repr, args[0].flatten().tolist())}, self.watcher.line))
        elif not func.is_view and name not in _NO_ARITHMETIC:
            numbers = [a for a in (*args, *kwargs.values()) if isinstance(a, int | float | complex)]
            self.found.append(((name, repr(numbers)), self.watcher.line))
        return func(*args, **kwargs)


def require_same(found: list[tuple[Any, str]], expected: list[tuple[Any, str]], when: str) -> None:
    """Raise `Impure` at the first line where two lists of `Operations` part."""
    ended = [(None, line) for _, line in (found + expected)[-1:]]
    for (first, line), (second, _) in zip(found + ended, expected + ended, strict=False):
        if first != second:
            raise Impure(f"its step computes something else {when} ({line})")
