"""The cache folder, and writing files so that a crash never leaves half of one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

PathLike = str | os.PathLike[str]


def cache_directory() -> Path:
    """Where what is derived from the data goes, since the data folder may be read-only."""
    return Path(os.environ.get("NTB_CACHE_DIR") or platformdirs.user_cache_dir("ntb"))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write, which then replaces `path`. The caller keeps other writers out."""
    draft = path.with_name(f".{path.name}.part")
    try:
        yield draft
        with draft.open("r+b") as written:
            os.fsync(written.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
