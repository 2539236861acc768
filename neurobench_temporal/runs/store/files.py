"""File access under `--out`. Workers reach it through a proxy, so only the command writes there."""

import contextlib
import functools
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import filelock

from ...base.checkpoints import CHECKPOINT_FILE
from ...base.errors import RunError, UserError
from ...base.files import replacing
from .results import CONFIG_FILE, RESULT_FILE, Result, read_result

_LOCK_FILE = ".lock"


class FolderLocked(RunError):
    """Another process holds the lock of a folder, which is this error's one argument."""

    def __str__(self) -> str:
        return f"Another process is training {self.args[0]}."

    def is_still_locked(self) -> bool:
        try:
            with filelock.FileLock(self.args[0] / _LOCK_FILE, blocking=False):
                return False
        except OSError as error:
            return isinstance(error, filelock.Timeout)


class FileAccess:
    """The file operations of one run, and the lock of its folder."""

    def __init__(self) -> None:
        self.held: filelock.BaseFileLock | None = None

    def lock(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.held = filelock.FileLock(folder / _LOCK_FILE)
            self.held.acquire(blocking=False)
        except filelock.Timeout:
            raise FolderLocked(folder) from None
        except OSError as error:
            raise UserError(
                f"Cannot write to {folder.parent}: {error.strerror}. Change --out."
            ) from None

    def close(self) -> None:
        """Release the lock."""
        if self.held:
            self.held.release()

    def result(self, folder: Path) -> Result | None:
        return read_result(folder) if (folder / RESULT_FILE).is_file() else None

    def read(self, path: Path) -> bytes | None:
        return path.read_bytes() if path.exists() else None

    def write(self, path: Path, content: bytes) -> None:
        try:
            with replacing(path) as draft:
                draft.write_bytes(content)
        except OSError as error:
            raise RunError(f"Cannot write {path}: {error.strerror}.") from None

    def rename(self, path: Path, target: Path) -> None:
        path.replace(target)

    def find_runs(
        self, out: Path, name: re.Pattern[str], config: Mapping[str, Any]
    ) -> list[tuple[Path, dict[str, Any]]]:
        """Return the trained folders of this name, newest first, each with its stored config.

        That must agree with `config`, but may lack keys that are newer than the run.
        """
        found = []
        for folder in map(out.joinpath, filter(name.fullmatch, os.listdir(out))):  # noqa: PTH208
            with contextlib.suppress(OSError, ValueError):
                if _is_part_of(stored := _config_of(folder), config):
                    found.append(((folder / CHECKPOINT_FILE).stat().st_mtime, folder, stored))
        return [(folder, stored) for _, folder, stored in sorted(found, reverse=True)]


@functools.cache  # Each cell of a grid may ask about the same folders.
def _config_of(folder: Path) -> dict[str, Any]:
    return tomllib.loads((folder / CONFIG_FILE).read_text(encoding="utf-8"))


def _is_part_of(part: Any, whole: Any) -> bool:
    if isinstance(part, dict) and isinstance(whole, dict):
        return all(_is_part_of(value, whole.get(key)) for key, value in part.items())
    return part == whole
