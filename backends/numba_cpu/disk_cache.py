"""Keeps compiled kernels in the cache folder. A damaged entry is rebuilt.

Numba's own cache would lie in the installed package, and loads machine code without checking it.
So each function gets a folder of its own here, with a checksum of the files that Numba wrote.
"""

import functools
import hashlib
import logging
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from numba import config

import neurobench_temporal as ntb

_config_lock = threading.Lock()


def _digest(paths: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(paths))).hexdigest()[:16]


# Numba notices an edit to a function's own file only, not to the files of what it calls.
_BACKEND_DIGEST = _digest(Path(__file__).parent.glob("*.py"))


def _kernel_folder() -> Path:
    return ntb.cache_directory() / "kernels" / _BACKEND_DIGEST


def _lock(path: Path) -> FileLock:
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(f"{path}.lock")


def _holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == text.encode()


def store_source(name: str, source: str) -> Path:
    """Write generated source to a file, without which Numba cannot cache it. Return its path."""
    path = _kernel_folder() / f"{name}.py"
    # If this fails, so will `compile_cached`, which reports it.
    with suppress(OSError), _lock(path):
        if not _holds(path, source):
            path.write_bytes(source.encode())
    return path


def compile_cached(decorator: Callable[..., Any], function: Callable[..., Any]) -> Any:
    """Return `decorator(cache=True)(function)`, or bypass a cache that cannot be written."""
    folder = _kernel_folder() / f"{function.__module__.rpartition('.')[2]}.{function.__name__}"
    checksum = Path(f"{folder}.checksum")
    try:
        with _lock(folder):
            if not _holds(checksum, _digest(folder.rglob("*.nb?"))) and folder.exists():
                shutil.rmtree(folder)
            with _numba_cache_in(folder):
                compiled = decorator(cache=True)(function)
            if not _holds(checksum, found := _digest(folder.rglob("*.nb?"))):
                checksum.write_text(found, encoding="ascii")
            return compiled
    except (OSError, RuntimeError):  # The latter is Numba's, for a folder that it cannot write.
        compiled = decorator(cache=False)(function)
        _warn_once(ntb.cache_directory())
        return compiled


@contextmanager
def _numba_cache_in(folder: Path) -> Iterator[None]:
    """Make Numba cache in `folder` or nowhere, and then restore the user's own settings."""
    with _config_lock:
        config.reload_config()  # Or a changed environment would undo the settings midway.
        before = config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES
        config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = str(folder), "UserProvidedCacheLocator"
        try:
            yield
        finally:
            config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = before


@functools.cache
def _warn_once(folder: Path) -> None:
    logging.getLogger("neurobench_temporal").warning(
        "Cannot keep kernels in %s, so every process compiles them anew. "
        "Set NTB_CACHE_DIR to a writable folder.",
        folder,
    )
