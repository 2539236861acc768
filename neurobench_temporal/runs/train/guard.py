"""Tells quickly whether anything has changed that the Python of a recorded step depends on."""

import operator
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ...base.snapshot import ANY_ATTRIBUTE, GENERATORS, Opaque, Snapshot, is_torch_module
from ...base.torch_private import (
    MODULE_INTERNALS,
    gradient_hooks,
    has_hooks,
    hook_tables,
    pytorch_modes,
    registered,
)
from ...compiler.purity import Reads
from ...plugin.component import Component

_MOST_BYTES, _MOST_VALUES = 1 << 18, 10_000
_LAYOUT = operator.attrgetter("requires_grad", "shape", "dtype")


class Guard(Snapshot):
    """A snapshot of all attributes, hooks and tensors of `roots`, and of PyTorch's settings.

    It looks inside the attributes in `reads`. Raises `Opaque` if that is impossible or too slow.
    """

    def __init__(self, roots: Sequence[Any], reads: Reads) -> None:
        super().__init__(reads.attributes)
        self._tables: list[dict[Any, Any]] = []
        self._tensors: list[Tensor] = []
        self._bytes = 0
        hooks = self._hooks = hook_tables(None)
        self.add(tuple(roots))
        for namespace, names in reads.variables.values():
            self.add_variables(namespace, names)
        tables = [table for table in self._tables if table]
        sized = [*self._tables, *hooks]
        self._watch("an attribute", lambda: chain.from_iterable(map(dict.values, tables)), None)
        self._watch("an attribute or a hook", lambda: map(len, sized), None)
        self._settings = self._read_settings()
        if any(map(any, map(gradient_hooks, self._tensors))):
            raise Opaque("a parameter with a hook")

    def changed(self) -> str | None:
        if self._read_settings() != self._settings:
            return "a parameter, a buffer or a setting of PyTorch"
        return super().changed()

    def add(self, value: Any, label: str = "") -> None:
        if isinstance(value, list | tuple | dict | set | frozenset) and len(value) > _MOST_VALUES:
            raise Opaque(f"{label}, which is too long to check at every step")
        super().add(value, label)

    def _read_settings(self) -> tuple[Any, ...]:
        tensors = self._tensors
        return (
            *(torch.get_num_threads(), torch.get_default_dtype(), torch.is_grad_enabled()),
            *(torch.is_autocast_enabled("cpu"), torch.is_anomaly_enabled(), pytorch_modes()),
            *map(Tensor.data_ptr, tensors),
            *map(Tensor.stride, tensors),
            *map(_LAYOUT, tensors),
            *map(any, map(gradient_hooks, tensors)),
        )

    def _add_module(self, module: nn.Module) -> None:
        if has_hooks(module):
            raise Opaque(f"a {type(module).__name__} with a hook")
        children, *tensors = tables = registered(module)
        self._tables += tables
        self._hooks += hook_tables(module)
        held = [t for table in tensors for t in table.values() if t is not None]
        self._tensors += held
        self._tables += map(vars, held)
        self.add(tuple(filter(None, map(vars, held))), "an attribute of a tensor")
        self._add_attributes(module)
        for child in children.values():
            self.add(child)

    def _add_attributes(self, owner: Any) -> None:
        self._tables.append(attributes := vars(owner))
        whole = ANY_ATTRIBUTE in self.names or any(map(is_torch_module, type(owner).__mro__))
        followed = attributes.keys() if whole else attributes.keys() & self.names
        for name in followed - {*MODULE_INTERNALS, *getattr(owner, "unwatched", ())}:
            self.add(attributes[name], f"`{name}`")
        self.add(type(owner))

    def _add_array(self, array: Any, label: str) -> None:
        if isinstance(array, Tensor) and array.layout == torch.strided:
            self._tensors.append(array)  # A replay reads its present values.
            return
        self._bytes += array.nbytes if isinstance(array, np.ndarray) else 0
        if self._bytes > _MOST_BYTES:
            raise Opaque(f"{label}, which is too large to check at every step")
        super()._add_array(array, label)

    def _add_object(self, value: Any, label: str) -> Iterable[Any]:
        if isinstance(value, GENERATORS):
            raise Opaque(f"{label}, a random generator")
        if isinstance(value, Component):  # A task may hold all its data, which no step reads.
            self._add_attributes(value)
            return ()
        return super()._add_object(value, label)
