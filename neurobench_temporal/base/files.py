"""The cache folder, and atomic writing of files."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

PathLike = str | os.PathLike[str]


def cache_directory() -> Path:
    """Return the folder for files that can be rebuilt, such as kernels and preprocessed samples.

    It is `NTB_CACHE_DIR`, or else the user's cache folder. It may not exist yet.
    """
    return Path(os.environ.get("NTB_CACHE_DIR") or platformdirs.user_cache_dir("ntb"))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file atomically: yield a temporary path, which replaces `path` when the block ends.

    After an exception, `path` is unchanged. If several processes may write it, hold a lock.

        with ntb.replacing(path) as draft:
            draft.write_bytes(content)
    """
    draft = path.with_name(f".{path.name}.part")
    try:
        yield draft
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
