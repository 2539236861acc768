"""Watches a step run on real tensors, to find what it reads and what a trace would miss.

A trace holds tensor operations only. So a step may be compiled only if it changes nothing, calls
nothing outside tensor arithmetic, and performs the same operations every time.
"""

import dis
import functools
import gc
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from types import CodeType, FrameType, ModuleType
from typing import Any, Self

from torch import Tensor, nn

from ..base.snapshot import ANY_ATTRIBUTE, Opaque, Snapshot, is_library
from ..base.torch_private import TorchDispatchMode, schema
from .ir import Unsupported

_CORE = __name__.partition(".")[0]
_PURE_MODULES = {
    *("abc", "bisect", "builtins", "cmath", "collections", "contextlib", "copy", "copyreg"),
    *("dataclasses", "enum", "fractions", "functools", "inspect", "itertools"),
    *("math", "numbers", "operator", "re", "statistics", "types", "typing", "warnings"),
    *("collections_abc", "weakref", "weakrefset", "numpy", "torch", _CORE),
    "typing_extensions",
}
_MACHINERY = (
    *("importlib", "_frozen_importlib", "lazy_loader"),
    *("torch._compile", "torch._dynamo", "torch._ops"),
)
"""What these modules call is no part of the step."""
_IMPURE_BUILTINS = {"print", "input", "open", "breakpoint", "eval", "exec", "globals"}
_READS_ANY_ATTRIBUTE = {"getattr", "hasattr", "vars", "attrgetter", "modules", "children"}
_READS_SHAPES = {"shape", "size", "len", "numel", "nelement"}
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

    def snapshot(self, layer: nn.Module, *, undoable: bool = False) -> Snapshot:
        """The present values behind these names."""
        snapshot = Snapshot(self.attributes, undoable=undoable)
        snapshot.add(layer)
        for namespace, names in self.variables.values():
            snapshot.add_variables(namespace, names)
        return snapshot


class Watcher:
    """Follows the Python lines that run in a `with` block, and undoes what they change.

    It adds what they use to `reads`. If `strict`, it raises `Impure` for a line that leaves
    something changed or reaches outside.
    """

    def __init__(self, layer: nn.Module, reads: Reads, *, strict: bool) -> None:
        self.layer, self.reads, self.strict = layer, reads, strict
        self.line = ""
        """Where the user's code is, as `file, line n`."""
        self._blamed: dict[str, str] = {}
        self._paused = False

    def __enter__(self) -> Self:
        self._before = self.reads.snapshot(self.layer, undoable=True)
        self._outer, self._collects = sys.gettrace(), gc.isenabled()
        gc.disable()  # A finalizer would look like a call that the step makes.
        sys.settrace(self._on_call)
        return self

    def __exit__(self, kind: Any, error: BaseException | None, _: Any) -> None:
        sys.settrace(self._outer)
        if self._collects:
            gc.enable()
        changed = self._before.changed()
        self._before.restore()
        if isinstance(error, _Abort):
            raise Impure(f"its code {error} ({self.line})") from None
        if changed and self.strict:
            raise Impure(f"its step changes {changed} ({self._blamed.get(changed, self.line)})")

    def _on_call(self, frame: FrameType, *_: Any) -> Any:
        module = str(frame.f_globals.get("__name__"))
        if self._paused:
            return None
        if module.startswith(_MACHINERY):
            self._paused, frame.f_trace_lines = True, False
            return self._resume
        if not is_library(module) or module.startswith((f"{_CORE}.layers", f"{_CORE}.contracts")):
            return self._on_line
        if frame.f_back and not is_library(frame.f_back.f_globals.get("__name__")):
            self._require_pure(module)
        return None

    def _resume(self, _: FrameType, event: str, __: Any) -> Any:
        self._paused = event != "return"
        return self._resume

    def _on_line(self, frame: FrameType, event: str, _: Any) -> Any:
        names, variables, imports = _names_by_line(frame.f_code)[frame.f_lineno]
        if is_library(frame.f_globals.get("__name__")):
            self.reads.attributes |= names
            return self._on_line
        if self.strict:  # A library's node may change a value and put it back.
            changed = self._before.changed()
            self._blamed = {changed: self._blamed.get(changed, self.line)} if changed else {}
        if event == "line":
            self.line = f"{frame.f_code.co_filename}, line {frame.f_lineno}"
            self._before_line(frame.f_globals, names, variables, imports)
        return self._on_line

    def _before_line(
        self, namespace: dict[str, Any], names: set[str], variables: set[str], imports: set[str]
    ) -> None:
        reads = self.reads
        reads.shapes |= self.strict and bool(names & _READS_SHAPES)
        names = names | {ANY_ATTRIBUTE} if names & _READS_ANY_ATTRIBUTE else names
        is_new = not names <= reads.attributes
        reads.attributes |= names
        for space, used in ((namespace, variables), (sys.modules, imports)):
            _, known = reads.variables.setdefault(id(space), (space, set()))
            is_new |= not used <= known
            self._before.add_variables(space, used - known)
            known |= used
            for name in used:
                value = space.get(name)
                if self.strict and name in _IMPURE_BUILTINS and name not in space:
                    raise _Abort(f"calls `{name}`")
                if isinstance(value, ModuleType | type(len)):
                    self._require_pure(getattr(value, "__module__", None) or _name_of(value))
        if is_new:
            self._before.follow(reads.attributes)
            try:
                reads.snapshot(self.layer)
            except Opaque as error:
                raise _Abort(f"uses {error}, whose state cannot be read") from None

    def _require_pure(self, module: str) -> None:
        package = module.partition(".")[0].lstrip("_")
        if self.strict and is_library(module) and package not in _PURE_MODULES:
            raise _Abort(f"uses the module `{package}`")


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
