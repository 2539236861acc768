"""A run's folder: its name, its lock and its files."""

import csv
import hashlib
import io
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock
import tomli_w
import torch

from ..component import Component
from ..dispatch import candidates
from ..errors import RunError, UserError
from ..files import replacing
from ..sources import package_digest
from .results import FORMAT, RESULT_FILE, Result, check_format, read_result
from .settings import Settings


def _sources(components: Sequence[type[Component]]) -> tuple[list[str], list[str]]:
    """The digests of these classes' modules, and of the packages that hold them."""
    classes = [c for component in components for c in component.__mro__ if issubclass(c, Component)]
    packages = sorted({c.__module__.partition(".")[0] for c in classes})
    return [c.source_digest for c in classes], sorted(map(package_digest, packages))


def source_digest(settings: Settings) -> str:
    """A digest of a run's code that is the same on any backend, and on tasks of one package."""
    methods = [choice.component for choice in settings.methods.values()]
    sources = _sources(methods), _sources([settings.task.component])[1]
    return hashlib.sha256(json.dumps(sources).encode()).hexdigest()


def identity(settings: Settings, data_hash: str) -> str:
    """A digest of all that decides a run's numbers: settings, data and source code."""
    components = [choice.component for choice in settings.choices]
    components += [type(backend) for backend in candidates(settings.keys.backend)]
    text = json.dumps([settings.config(), data_hash, _sources(components)], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()


class RunFolder:
    def __init__(self, out: Path, settings: Settings, data_hash: str) -> None:
        readable = re.sub(r"[^a-z0-9]+", "-", settings.label().lower()).strip("-")[:80]
        self.path = out / f"{readable}-{identity(settings, data_hash)[:12]}"
        self.config = settings.config()
        self.source = source_digest(settings)
        self.checkpoint_path = self.path / "checkpoint.pt"

    def result(self) -> Result | None:
        return read_result(self.path) if (self.path / RESULT_FILE).is_file() else None

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = filelock.FileLock(self.path / ".lock").acquire(blocking=False)
        except filelock.Timeout:
            raise RunError(f"Another process is training {self.path}.") from None
        except OSError as error:
            raise UserError(
                f"Cannot write to {self.path.parent}: {error.strerror}. Change --out."
            ) from None
        with held:
            yield

    def write_config(self) -> None:
        self._write("config.toml", tomli_w.dumps(self.config).encode())

    def write_history(self, history: Sequence[Mapping[str, float]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(history[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(history)
        self._write("history.csv", text.getvalue().encode())

    def write_checkpoint(self, content: Mapping[str, Any]) -> None:
        serialized = io.BytesIO()
        torch.save({"format": FORMAT, "config": self.config, **content}, serialized)
        self._write(self.checkpoint_path.name, serialized.getvalue())

    def write_result(self, content: Mapping[str, Any]) -> Result:
        content = {**content, "source": self.source}
        text = json.dumps({"format": FORMAT, "config": self.config, **content}, indent=2)
        self._write(RESULT_FILE, f"{text}\n".encode())
        return read_result(self.path)

    def read_checkpoint(self) -> dict[str, Any] | None:
        if not self.checkpoint_path.exists():
            return None
        try:
            content = torch.load(self.checkpoint_path, map_location="cpu", weights_only=True)
        except Exception as error:
            raise RunError(
                f"{self.checkpoint_path} is damaged. Delete it to train this run from the start."
            ) from error
        check_format(content, self.checkpoint_path)
        return content

    def _write(self, name: str, content: bytes) -> None:
        try:
            with replacing(self.path / name) as draft:
                draft.write_bytes(content)
        except OSError as error:
            raise RunError(f"Cannot write {self.path / name}: {error.strerror}.") from None
