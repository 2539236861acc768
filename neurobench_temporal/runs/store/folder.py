"""A run's folder: its name, its lock and its files."""

import csv
import hashlib
import io
import json
import re
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import filelock
import tomli_w
import torch

from ...base.errors import RunError, UserError
from ...base.files import replacing
from ...layers.backend_choice import candidates
from ...plugin.component import code_digests
from ..config.settings import Settings
from .results import FORMAT, RESULT_FILE, Result, check_format, read_result

_LOCK_FILE = ".lock"


def source_digest(settings: Settings) -> str:
    """A digest of a run's code that is the same on any backend, and on tasks of one package."""
    methods = [choice.component for choice in settings.methods.values()]
    sources = code_digests(methods), code_digests([settings.task.component])[1]
    return hashlib.sha256(json.dumps(sources).encode()).hexdigest()


def identity(settings: Settings, data_hash: str) -> str:
    """A digest of all that decides a run's numbers: settings, data and source code."""
    components = [choice.component for choice in settings.choices]
    components += [type(backend) for backend in candidates(settings.keys.backend)]
    text = json.dumps([settings.config(), data_hash, code_digests(components)], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


def folder_name(settings: Settings, data_hash: str) -> str:
    readable = re.sub(r"[^a-z0-9]+", "-", settings.label().lower()).strip("-")[:80]
    return f"{readable}-{identity(settings, data_hash)[:12]}"


class Busy(RunError):
    """Another process holds the lock of a folder, which is this error's one argument."""

    def __str__(self) -> str:
        return f"Another process is training {self.args[0]}."

    def lasts(self) -> bool:
        try:
            with filelock.FileLock(self.args[0] / _LOCK_FILE, blocking=False):
                return False
        except OSError as error:
            return isinstance(error, filelock.Timeout)


class Disk:
    """All that a run does to files. A worker has the command do it."""

    def __init__(self) -> None:
        self.held: filelock.BaseFileLock | None = None

    def lock(self, folder: Path) -> None:
        try:
            folder.mkdir(parents=True, exist_ok=True)
            self.held = filelock.FileLock(folder / _LOCK_FILE)
            self.held.acquire(blocking=False)
        except filelock.Timeout:
            raise Busy(folder) from None
        except OSError as error:
            raise UserError(
                f"Cannot write to {folder.parent}: {error.strerror}. Change --out."
            ) from None

    def close(self) -> None:
        """Give up the lock."""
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


class DamagedCheckpoint(RunError):
    pass


def parse_checkpoint(stored: bytes, path: Path) -> dict[str, Any]:
    try:
        # PyTorch writes checksums, but loads a tensor without looking at them.
        if entry := zipfile.ZipFile(io.BytesIO(stored)).testzip():
            raise zipfile.BadZipFile(entry)
        content = torch.load(io.BytesIO(stored), map_location="cpu", weights_only=True)
    except Exception as error:
        raise DamagedCheckpoint(f"{path} is damaged.") from error
    check_format(content, path)
    return content


class RunFolder:
    def __init__(
        self, out: Path, settings: Settings, data_hash: str, disk: Disk | None = None
    ) -> None:
        self.path = out / folder_name(settings, data_hash)
        self.config = settings.config()
        self.source = source_digest(settings)
        self.checkpoint_path = self.path / "checkpoint.pt"
        self.disk = disk or Disk()

    def result(self) -> Result | None:
        return self.disk.result(self.path)

    def epochs_done(self) -> int:
        return len((self.disk.read(self.path / "history.csv") or b"").splitlines()[1:])

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.disk.lock(self.path)
        with closing(self.disk):
            yield

    def write_config(self) -> None:
        self.disk.write(self.path / "config.toml", tomli_w.dumps(self.config).encode())

    def write_history(self, history: Sequence[Mapping[str, float]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(history[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(history)
        self.disk.write(self.path / "history.csv", text.getvalue().encode())

    def write_checkpoint(self, content: Mapping[str, Any]) -> None:
        serialized = io.BytesIO()
        torch.save({"format": FORMAT, "config": self.config, **content}, serialized)
        self.disk.write(self.checkpoint_path, serialized.getvalue())

    def write_result(self, content: Mapping[str, Any]) -> Result:
        content = {**content, "source": self.source}
        text = json.dumps({"format": FORMAT, "config": self.config, **content}, indent=2)
        self.disk.write(self.path / RESULT_FILE, f"{text}\n".encode())
        return Result(json.loads(text), self.path)

    def read_checkpoint(self) -> dict[str, Any] | None:
        stored = self.disk.read(self.checkpoint_path)
        if stored is None:
            return None
        return parse_checkpoint(stored, self.checkpoint_path)

    def set_checkpoint_aside(self) -> Path:
        aside = self.checkpoint_path.with_suffix(".damaged")
        self.disk.rename(self.checkpoint_path, aside)
        return aside
