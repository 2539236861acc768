"""Keeps machine code in the cache folder. A damaged entry is rebuilt.

Numba's own cache loads machine code without checking it, and first imports its whole compiler.
"""

import functools
import hashlib
import logging
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock

import neurobench_temporal as ntb

_CHECKSUM_BYTES = hashlib.sha256().digest_size
# A function's machine code includes that of the helpers which it calls.
_BACKEND_DIGEST = hashlib.sha256(
    b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
).hexdigest()[:16]


def cached(name: str, build: Callable[[], bytes]) -> bytes:
    """Return what `build` gives, which one process calls for all. Bypass an unwritable cache."""
    path = ntb.cache_directory() / "kernels" / _BACKEND_DIGEST / f"{name}.bin"
    content = _read(path)
    if content is None:
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(path.with_suffix(".lock")):
                if (content := _read(path)) is None:
                    content = build()
                    path.write_bytes(hashlib.sha256(content).digest() + content)
        except OSError:
            _warn_once(ntb.cache_directory())
    return build() if content is None else content


def _read(path: Path) -> bytes | None:
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
    return content if hashlib.sha256(content).digest() == checksum else None


@functools.cache
def _warn_once(folder: Path) -> None:
    logging.getLogger("neurobench_temporal").warning(
        "Cannot keep kernels in %s, so every process compiles them anew. "
        "Set NTB_CACHE_DIR to a writable folder.",
        folder,
    )
