"""Pointing at the line of a plugin where something went wrong."""

import inspect
import linecache
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch

from .errors import UserError
from .torch_private import RecomputationDone


class PluginError(UserError):
    """A plugin's own code failed. The message has its file and line."""

    def __init__(self, problem: str, file: str, line: int) -> None:
        super().__init__(problem, file, line)
        self.where = f"{file}, line {line}"

    def __str__(self) -> str:
        problem, file, line = self.args
        linecache.checkcache(file)
        return f"{self.where}: {problem}\n    {linecache.getline(file, line).strip()}".rstrip()


def bad_return(method: Callable[..., Any], problem: str) -> PluginError:
    """The error for what a method returned, at its last `return`."""
    code = inspect.unwrap(method).__code__
    line = code.co_firstlineno
    with suppress(OSError):  # Code typed at a prompt has no source.
        lines, first = inspect.getsourcelines(code)
        returns = [n for n, text in enumerate(lines, first) if text.lstrip().startswith("return")]
        line = max(returns, default=line)
    return PluginError(f"{method.__qualname__} {problem}", code.co_filename, line)


@contextmanager
def blaming(*components: type) -> Iterator[None]:
    """Turn an exception that passed through these classes' own files into a `PluginError`."""
    try:
        yield
    except (UserError, MemoryError, torch.OutOfMemoryError, RecomputationDone):
        raise
    except Exception as error:
        libraries = (__name__.partition(".")[0], torch.__name__)
        modules = {cls.__module__ for component in components for cls in component.__mro__}
        own = {module for module in modules if module.partition(".")[0] not in libraries}
        for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
            if frame.f_globals.get("__name__") in own:
                raise PluginError(_explained(error), frame.f_code.co_filename, line) from error
        raise


def _explained(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0]
    if "Boolean value of Tensor" in text:
        return "Python cannot branch on a tensor of many neurons. Use torch.where(condition, a, b)."
    return f"{type(error).__name__}: {text}"
