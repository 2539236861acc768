"""The decorators that compile this backend's functions with Numba, each on its first use."""

import functools
import hashlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, get_type_hints

import numba
import numpy as np
from numba import types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin

from .machine_code import MachineCode, lowered
from .simd import INTEGERS


@functools.cache
def helper(function: Callable[..., Any]) -> Any:
    """Let compiled code call a function with positional arguments. It is inlined there."""

    class Typing(AbstractTemplate):
        key = staticmethod(function)

        def generic(self, arguments: Any, keywords: Any) -> Any:
            return None if keywords else lowered(function, tuple(arguments)).signature

    @lower_builtin(function, types.VarArg(types.Any))
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        body = lowered(function, signature.args)
        context.add_linking_libs([body.library])
        return context.call_internal(builder, body.fndesc, signature, arguments)

    infer_global(function, types.Function(Typing))
    return function


class Native:
    """A function that compiled code calls through its `address`."""

    def __init__(self, function: Callable[..., None], *argument_types: Any) -> None:
        self._function, self._types = function, argument_types

    @functools.cached_property
    def compiled(self) -> MachineCode:
        return MachineCode(self._function, self._types)

    @functools.cached_property
    def address(self) -> int:
        return self.compiled.address


def native(*argument_types: Any) -> Callable[[Callable[..., None]], Native]:
    """Return a decorator for a `Native` function with these Numba types."""
    return lambda function: Native(function, *argument_types)


def record_type(fields: Any) -> Any:
    """Return the Numba type of a pointer to the 64-bit integers that a NamedTuple class names."""
    return numba.from_dtype(np.dtype([(name, np.int64) for name in fields._fields], align=True))


class Tile(NamedTuple):
    """The samples and time steps that one call of a command works on."""

    first_sample: int
    samples: int
    first_step: int
    steps: int
    stop: int
    """The step at which the last window of these samples ends."""


TILE = record_type(Tile)


def command(function: Callable[[Any, Tile], None]) -> Native:
    """Decorate a step of a plan, `function(args, tile)`.

    The annotation of `args` is a NamedTuple of integers. Python fills it in by name, and the
    compiled function reads it by name.
    """
    return Native(function, record_type(get_type_hints(function)["args"]), TILE)


generated_command = native(INTEGERS, TILE)
"""Decorates a generated kernel, whose arguments are an array."""


@functools.cache
def load_generated(source: str) -> ModuleType:
    """Return generated source as a module."""
    name = "ntb_kernel_" + hashlib.sha256(source.encode()).hexdigest()[:24]
    module = sys.modules[name] = ModuleType(name)
    exec(compile(source, f"<{name}>", "exec"), vars(module))
    return module
