"""Drives Numba's compiler, so that LLVM optimises a kernel once, together with its helpers.

`numba.njit` would optimise and assemble each helper too, once for each constant that it is given.
"""

import ctypes
import functools
import hashlib
import pickle
from collections.abc import Callable
from typing import Any

import llvmlite
import numba
from llvmlite import binding, ir
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Flags, compile_extra
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.typing.ctypes_utils import to_ctypes

from .disk_cache import cached
from .simd import llvm_call

_ON_ERROR = "ntb_kernel_raised"


class _Unoptimized(JITCodeLibrary):
    """LLVM code that is linked into other code, and never runs by itself."""

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._codegen._data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _Kernel(JITCodeLibrary):
    """Exports the function of its own name alone, so that LLVM drops what it has inlined."""

    _optimize_functions = _Unoptimized._optimize_functions

    def _optimize_final_module(self) -> None:
        module = self._final_module
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name != self.name:
                value.linkage = "internal"
        passes, builder = self._codegen._module_pass_manager()
        passes.run(module, builder)


@functools.cache
def lowered(function: Callable[..., Any], argument_types: tuple[Any, ...]) -> Any:
    """Return Numba's `CompileResult` of a function that is to be inlined. It cannot allocate."""
    flags, target = Flags(), cpu_target.target_context
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.forceinline = flags.no_rewrites = True
    flags.error_model = "numpy"
    library = _Unoptimized(target.codegen(), function.__name__)
    return compile_extra(
        cpu_target.typing_context, target, function, argument_types, None, flags, {}, library
    )


@ctypes.CFUNCTYPE(None)
def _on_error() -> None:
    raise RuntimeError("A kernel has stopped early.")  # ctypes prints it.


binding.add_symbol(_ON_ERROR, ctypes.cast(_on_error, ctypes.c_void_p).value)


def _assemble(function: Callable[..., None], argument_types: tuple[Any, ...], name: str) -> bytes:
    """Compile a function, with a C function of that name to call it."""
    body, target = lowered(function, argument_types), cpu_target.target_context
    module = target.create_module(name)
    signature = ir.FunctionType(ir.VoidType(), [*map(target.get_value_type, argument_types)])
    entry = ir.Function(module, signature, name)
    builder = ir.IRBuilder(entry.append_basic_block())
    status, _ = target.call_internal_no_propagate(builder, body.fndesc, body.signature, entry.args)
    with builder.if_then(status.is_error, likely=False):
        llvm_call(builder, _ON_ERROR, ir.VoidType(), [])
    builder.ret_void()
    library = _Kernel(target.codegen(), name)
    library.enable_object_caching()
    library.add_ir_module(module)
    library.add_linking_library(body.library)
    return pickle.dumps(library.serialize_using_object_code())


class MachineCode:
    """A function without a result, compiled for this processor or taken from the cache."""

    def __init__(self, function: Callable[..., None], argument_types: tuple[Any, ...]) -> None:
        self._types = argument_types
        with global_compiler_lock:
            codegen = cpu_target.target_context.codegen()
            versions = numba.__version__, llvmlite.__version__, codegen.magic_tuple()
            digest = hashlib.sha256(repr(versions).encode()).hexdigest()[:12]
            name = f"{function.__module__.rpartition('.')[2]}.{function.__name__}.{digest}"
            code = cached(name, lambda: _assemble(function, argument_types, name))
            self._library = codegen.unserialize_library(pickle.loads(code))
            self.address: int = self._library.get_pointer_to_function(name)

    @functools.cached_property
    def ctypes(self) -> Any:
        """The function, for Python to call."""
        return ctypes.CFUNCTYPE(None, *map(to_ctypes, self._types))(self.address)
