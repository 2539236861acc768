"""Records the Python values that code can reach, to tell later whether any has changed.

The compiler keeps a program for as long as a snapshot of what the step reads stays the same.
`undoing` uses one to leave a model as it was after a trial run.
"""

import functools
import inspect
import operator
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import Enum
from itertools import chain, repeat
from typing import Any, NamedTuple

import numpy as np
import torch
from pydantic.fields import FieldInfo
from torch import Tensor, nn

from .torch_private import MODULE_INTERNALS, hook_tables, registered, tensor_version

_LIBRARIES = {*sys.stdlib_module_names, "numpy", "torch", __name__.partition(".")[0]}
_LIBRARIES.add("typing_extensions")  # It replaces functions of `typing`.
_VALUES = (int, float, complex, str, bytes, torch.Size, torch.dtype, np.generic, Enum)
_INERT = (
    *(FieldInfo, types.GetSetDescriptorType, types.MemberDescriptorType),
    torch.jit.ScriptFunction,  # Scripting makes constants of all that it reads.
)
GENERATORS = (random.Random, np.random.RandomState, np.random.BitGenerator, torch.Generator)
_WRAPPED = ("__func__", "__self__", "__wrapped__", "__defaults__", "__kwdefaults__", "__closure__")
_PICKLED_AS_ATTRIBUTES = {object.__reduce__, object.__reduce_ex__, types.SimpleNamespace.__reduce__}
_ITEM_ACCESS: Any = (operator.setitem, operator.delitem)
_MISSING = object()
ANY_ATTRIBUTE = "__dict__"
"""Among a snapshot's names, this stands for attributes whose names are computed."""
ANY_SUBMODULE = "_modules"
"""And this for submodules that are reached without their names."""


class Opaque(Exception):
    """An object's state cannot be read, as that of an open file or a generator cannot."""


class _Watch(NamedTuple):
    label: str
    read: Callable[[], Any]
    saved: tuple[Any, ...]
    write: Callable[[tuple[Any, ...]], Any] | None
    names: tuple[str, ...] = ()


class _QuickCheck:
    """Compares, all at once, the watches that give the very same objects at each reading."""

    def __init__(self, watches: list[_Watch]) -> None:
        self.reads: list[Callable[[], Any]] = []
        self.others: list[_Watch] = []
        for watch in watches:
            if all(map(operator.is_, tuple(watch.read()), tuple(watch.read()))):
                self.reads.append(watch.read)
            else:
                self.others.append(watch)
        parts = [tuple(read()) for read in self.reads]
        self.lengths, self.values = [*map(len, parts)], [*chain.from_iterable(parts)]

    def holds(self) -> bool:
        parts = [*map(tuple, map(operator.call, self.reads))]
        return [*map(len, parts)] == self.lengths and all(
            map(operator.is_, chain.from_iterable(parts), self.values)
        )


def is_library(module_name: Any) -> bool:
    """Whether a module is part of Python, NumPy, PyTorch or this package, and not a user's."""
    return str(module_name).partition(".")[0] in _LIBRARIES


class Snapshot:
    """The present contents of all that `add` is given, however deeply nested.

    Of classes, Python modules and `nn.Module`s, only the attributes in `names` are followed.
    An `undoable` snapshot follows all of an `nn.Module`, includes random generators, and passes
    over what it cannot read. Any other raises `Opaque` for that. Neither holds the values of
    parameters and buffers.
    """

    def __init__(self, names: Collection[str] = (), *, undoable: bool = False) -> None:
        self.names, self.undoable = set(names), undoable
        self._spaces: list[Any] = []
        self._watches: list[_Watch] = []
        self._seen: dict[int, Any] = {}
        self._quick: _QuickCheck | None = None
        if undoable:
            self._watch_state("Python's random state", random.getstate, random.setstate)
            self._watch_state("NumPy's random state", np.random.get_state, np.random.set_state)

    def changed(self) -> str | None:
        """The name of something that differs from when it was added, or None."""
        quick = self._quick if self._quick and self._quick.holds() else None
        for label, read, saved, _, names in quick.others if quick else self._watches:
            if not _same(now := tuple(read()), saved):
                return f"`{names[[*map(_same, now, saved)].index(False)]}`" if names else label
        if not (quick or self.undoable):  # Such a snapshot is checked at every step.
            self._quick = _QuickCheck(self._watches)
        return None

    def restore(self) -> None:
        """Put back what has changed."""
        for watch in reversed(self._watches):
            if watch.write and not _same(tuple(watch.read()), watch.saved):
                watch.write(watch.saved)

    def follow(self, names: set[str]) -> None:
        """Also add these attributes of the classes and Python modules that have been reached."""
        new = names - self.names
        self.names |= new
        for space in list(self._spaces):
            self.add_variables(space, new)

    def add_variables(self, owner: Any, names: Iterable[str]) -> None:
        """Add these variables, defined or not, of a class or of a namespace's dictionary."""
        names = tuple(names)
        space = vars(owner) if isinstance(owner, type) else owner
        if not self.undoable and (absent := set(names) - space.keys()):
            # Most are absent, and one intersection is quicker than looking up each of them.
            self._watch("a variable that was not defined", lambda: space.keys() & absent, None)
            names = tuple(name for name in names if name not in absent)

        def write(saved: tuple[Any, ...]) -> None:
            put, remove = (setattr, delattr) if space is not owner else _ITEM_ACCESS
            for name, value in zip(names, saved, strict=True):
                if space.get(name, _MISSING) is not value:
                    remove(owner, name) if value is _MISSING else put(owner, name, value)

        if names:
            self._watch("", lambda: map(space.get, names, repeat(_MISSING)), write, names)
        for name in names:
            self.add(space.get(name), f"`{name}`")

    def add(self, value: Any, label: str = "") -> None:
        """Add a value and all that it refers to. `label` names it in messages."""
        if value is None or type(value) in _VALUES or isinstance(value, _INERT):
            return
        if id(value) in self._seen:
            return
        self._seen[id(value)] = value
        parts: Iterable[Any] = ()
        if isinstance(value, nn.Module):
            self._add_module(value)
        elif isinstance(value, type | types.ModuleType):
            self._add_namespaces(value)
            parts = [type(value)]
        elif (contents := self._add_contents(value, label)) is None:
            parts = self._add_object(value, label)
        elif isinstance(value, Tensor) or not is_library(type(value).__module__):
            parts = [*contents, *self._add_own_attributes(value, label)]
        else:
            parts = contents
        for part in parts:
            self.add(part, label)

    def _add_contents(self, value: Any, label: str) -> Iterable[Any] | None:
        """Watch a number, array, container or function, and return what it holds. Else None."""
        if isinstance(value, _VALUES):
            return ()
        if isinstance(value, Tensor | np.ndarray):
            self._add_array(value, label)
            return ()
        if isinstance(value, dict):
            return [*value, *self._add_dictionary(value, label)]
        if isinstance(value, list | set | deque):
            self._watch(label, value.__iter__, functools.partial(_refill, value))
            return list(value)
        if isinstance(value, tuple | frozenset):
            return value
        if isinstance(value, types.CellType):
            self._watch(label, lambda: [_contents(value)], functools.partial(_set_cell, value))
            return [_contents(value)]
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, functools.cached_property):
            return [value.func]
        if isinstance(value, functools.partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, types.FunctionType) and is_library(value.__module__):
            return ()
        if inspect.isroutine(value):
            attributes = getattr(value, "__dict__", None) or None
            return [*(getattr(value, name, None) for name in _WRAPPED), attributes]
        return None

    def _watch(self, label: str, read: Any, write: Any, names: tuple[str, ...] = ()) -> None:
        self._watches.append(_Watch(label, read, tuple(read()), write, names))
        self._quick = None

    def _watch_state(self, label: str, get: Callable[[], Any], put: Callable[[Any], Any]) -> None:
        self._watch(label, lambda: [pickle.dumps(get())], lambda saved: put(pickle.loads(*saved)))

    def _add_dictionary(self, value: dict[Any, Any], label: str) -> Iterable[Any]:
        def write(saved: tuple[Any, ...]) -> None:
            _refill(value, zip(saved[: len(saved) // 2], saved[len(saved) // 2 :], strict=True))

        self._watch(label, lambda: (*value, *value.values()), write)
        return list(value.values())

    def _add_namespaces(self, owner: Any) -> None:
        if isinstance(owner, type):
            spaces = [kind for kind in owner.__mro__ if not _is_library_class(kind)]
        else:
            spaces = [] if is_library(owner.__name__) else [vars(owner)]
        self._spaces += spaces
        for space in spaces:
            self.add_variables(space, self._names_on(owner))

    def _names_on(self, owner: Any) -> set[str]:
        """The names worth watching there: all, if the code may ask for one that is not defined."""
        if self.undoable or ANY_ATTRIBUTE in self.names:
            return self.names
        return self.names.intersection(dir(owner))

    def _add_module(self, module: nn.Module) -> None:
        children, parameters, buffers = registered(module)
        own = {*vars(module), *self._names_on(type(module))}
        own -= {*MODULE_INTERNALS, *getattr(module, "unwatched", ())}
        # PyTorch's own code is not followed, so it may read any attribute of its modules.
        whole = self.undoable or any(map(is_torch_module, type(module).__mro__))
        followed = own if whole or ANY_ATTRIBUTE in self.names else own.intersection(self.names)
        attributes, others = vars(module), tuple(own - followed)
        self.add_variables(attributes, followed)
        if others:
            self._watch("", lambda: map(attributes.get, others), None, others)
        self.add(type(module))
        for name, child in children.items():
            if followed is own or not self.names.isdisjoint((name, ANY_SUBMODULE)):
                self.add(child)
        if self.undoable:
            self._add_dictionary(children, "a submodule")
            for kind, tensors in (("a parameter", parameters), ("a buffer", buffers)):
                held = [t for t in self._add_dictionary(tensors, kind) if t is not None]
                self._watch(f"the `.data` of {kind}", lambda h=held: map(Tensor.data_ptr, h), None)

    def add_structure(self, root: nn.Module) -> None:
        """Add the submodules of `root`, and the names and shapes of its parameters and buffers."""
        tables = [registered(module) for module in root.modules()]
        modules = [children for children, *_ in tables]
        tensors = [table for _, *both in tables for table in both]
        self._watch("a submodule", lambda: [m for t in modules for m in t.values()], None)

        def shapes() -> list[int]:
            return [hash((k, v is None or v.shape)) for table in tensors for k, v in table.items()]

        self._watch("a parameter or buffer", lambda: [sum(shapes())], None)
        self._add_outsiders({*map(id, root.modules())})

    def _add_outsiders(self, known: set[int]) -> None:
        """A trace holds the very tensors of any other module that was reached, and its hooks."""
        reached = [m for m in self._seen.values() if isinstance(m, nn.Module)]
        if not (outsiders := [m for m in reached if id(m) not in known]):
            return
        for module in outsiders:
            for table in registered(module):
                self._add_dictionary(table, "a module outside the layer")
            self.add(tuple(hook_tables(module)), "a hook")
        self._add_outsiders({*map(id, reached)})

    def _add_array(self, array: Any, label: str) -> None:
        if isinstance(array, np.ndarray):
            copy = array.copy()
            self._watch(label, lambda: [array.tobytes()], lambda _: np.copyto(array, copy))
            self.add(array.tolist() if array.dtype.hasobject else None, label)
        elif not array.requires_grad and array.layout == torch.strided:
            copy = array.clone() if self.undoable else array
            self._watch(label, lambda: tensor_state(array), lambda _: array.copy_(copy))

    def _add_object(self, value: Any, label: str) -> Iterable[Any]:
        kind = type(value)
        if isinstance(value, np.random.Generator):
            return [value.bit_generator]
        if isinstance(value, GENERATORS) and not self.undoable:
            return ()
        if isinstance(value, torch.Generator):
            self._watch_state(
                label, lambda: value.get_state().numpy(), lambda s: value.set_state(torch.tensor(s))
            )
            return ()
        if isinstance(value, operator.attrgetter | operator.methodcaller) and not self.undoable:
            raise Opaque(f"{label}, a {kind.__name__}")  # No line names what it reads.
        try:
            # Pickling refuses an object that has state which Python cannot see.
            state = [*value.__reduce_ex__(pickle.DEFAULT_PROTOCOL), None][2]
            if not {kind.__reduce__, kind.__reduce_ex__} <= _PICKLED_AS_ATTRIBUTES:
                can_restore = state is not None and hasattr(value, "__setstate__")
                write = (lambda _: value.__setstate__(state)) if can_restore else None
                self._watch(label, lambda: [pickle.dumps(value)], write)
                return [kind]
        except Exception:
            if self.undoable:
                return ()
            raise Opaque(f"{label}, a {kind.__name__}") from None
        return self._add_own_attributes(value, label)

    def _add_own_attributes(self, value: Any, label: str) -> Iterable[Any]:
        """Watch an object's slots, and return its class and the values of its attributes."""
        kind = type(value)
        members = inspect.getmembers_static(kind, inspect.ismemberdescriptor)
        slots = [name for name, _ in members if not name.startswith("__")]
        if slots:
            self._watch(label, lambda: [getattr(value, name, None) for name in slots], None)
        return [kind, getattr(value, "__dict__", None), *(getattr(value, n, None) for n in slots)]


@contextmanager
def undoing(*values: Any) -> Iterator[Snapshot]:
    """Undo what the block does to these objects, and to Python's and NumPy's random state.

    The values of parameters and buffers are not restored: run the block on copies of them.
    """
    snapshot = Snapshot(undoable=True)
    snapshot.add(values)
    try:
        yield snapshot
    finally:
        snapshot.restore()


def _same(first: Any, second: Any) -> bool:
    if type(first) is type(second) is tuple:
        return len(first) == len(second) and (
            all(map(operator.is_, first, second)) or all(map(_same, first, second))
        )
    is_value = type(first) is type(second) and isinstance(first, _VALUES)
    return first is second or (is_value and bool(first == second))


def tensor_state(tensor: Tensor) -> tuple[Any, ...]:
    """What compares equal for as long as a tensor keeps its very bits."""
    if not tensor.is_cpu:  # Reading the values would wait for the device.
        return tensor.data_ptr(), tensor_version(tensor)
    values = tensor.detach().resolve_conj().flatten().clone(memory_format=torch.contiguous_format)
    return tensor.shape, values.view(torch.uint8).numpy().tobytes()


def _is_library_class(kind: type) -> bool:
    """A class made by `type(...)` may name a library as its module, which then does not have it."""
    is_there = getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
    return is_library(kind.__module__) and is_there


def is_torch_module(kind: type) -> bool:
    """Whether a class is one of PyTorch's own layers."""
    return kind.__module__.startswith("torch.") and kind is not nn.Module


def _refill(container: Any, items: Iterable[Any]) -> None:
    container.clear()
    (container.update if isinstance(container, dict | set) else container.extend)(items)


def _contents(cell: types.CellType) -> Any:
    with suppress(ValueError):  # The cell is empty.
        return cell.cell_contents


def _set_cell(cell: types.CellType, saved: tuple[Any, ...]) -> None:
    cell.cell_contents = saved[0]
