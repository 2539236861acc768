"""Compiles kernels, and keeps them on disk."""

import functools
import hashlib
import importlib.util
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numba
from filelock import FileLock
from numba import types

import neurobench_temporal as ntb

from .simd import INTEGERS

# Numba notices an edit to a function's own file only, not to the files of what it calls.
_BACKEND_DIGEST = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()[:12]

helper = numba.njit(error_model="numpy", forceinline=True, no_cpython_wrapper=True)


def versioned(function: Callable[..., Any]) -> Callable[..., Any]:
    """Name the function's cache files after this backend's source."""
    function.__qualname__ += f"_{_BACKEND_DIGEST}"
    return function


def native(*argument_types: Any) -> Callable[[Callable[..., None]], Any]:
    """Compile a function that other kernels call through its `address`."""
    compile_function = numba.cfunc(types.void(*argument_types), cache=True, error_model="numpy")
    return lambda function: compile_function(versioned(function))


command = native(INTEGERS, INTEGERS)
"""A step of a plan: `function(arguments, tile)`."""


@functools.cache
def load_generated(source: str) -> ModuleType:
    """Import generated source from a file, which Numba needs in order to cache it."""
    name = "ntb_kernel_" + hashlib.sha256((_BACKEND_DIGEST + source).encode()).hexdigest()[:24]
    path = ntb.cache_directory() / "kernels" / f"{name}.py"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(path.with_suffix(".lock")).acquire()
    except OSError as error:
        raise ntb.UserError(
            f"Cannot keep kernels in {path.parent}: {error.strerror}. Set NTB_CACHE_DIR."
        ) from None
    with held:
        if not path.exists():
            with ntb.replacing(path) as draft:
                draft.write_text(source, encoding="utf-8")
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec and spec.loader
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
    return module
