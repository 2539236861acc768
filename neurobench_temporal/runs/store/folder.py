"""Writes and reads the files of one run."""

import csv
import io
import json
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import tomli_w
import torch

from ...base.checkpoints import (
    CHECKPOINT_FILE,
    FORMAT,
    DamagedCheckpoint,
    parse_checkpoint,
)
from ...base.errors import UserError
from ...base.sources import digest
from ..config.settings import Settings
from ..config.stored import stored_settings
from .files import FileAccess
from .identity import code_of, folder_name, names_with_settings
from .results import CONFIG_FILE, HISTORY_FILE, RESULT_FILE, Result


class RunFolder:
    """The folder of the run with these settings and data, which `Data.describe` gives."""

    def __init__(
        self, out: Path, settings: Settings, data: Mapping[str, Any], files: FileAccess
    ) -> None:
        self.path = out / folder_name(settings, data)
        self.settings, self.config, self.files = settings, settings.config(), files
        self.data = json.loads(json.dumps(data))
        self.code = code_of(settings)
        self.sources: list[dict[str, Any]] = []
        """Each version of the code that has trained this run, with its first and last epoch."""

    def result(self) -> Result | None:
        return self.files.result(self.path)

    def epochs_done(self) -> int:
        return len((self.files.read(self.path / HISTORY_FILE) or b"").splitlines()[1:])

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.files.lock(self.path)
        with closing(self.files):
            yield

    def with_other_code(self) -> tuple[Path, bool] | None:
        """Return the newest folder that differs from this in code alone, and if it has finished."""
        name, config = names_with_settings(self.settings), tomllib.loads(tomli_w.dumps(self.config))
        components = [choice.component for choice in self.settings.choices]
        for path, stored in self.files.find_runs(self.path.parent, name, config):
            with suppress(UserError, DamagedCheckpoint, KeyError):  # Pass over a damaged folder.
                if stored_settings(stored, components).config() == self.config:
                    result = self.files.result(path)
                    content = result or self._checkpoint_of(path) or {}
                    if not self.changes_in_data(content) and self._has_same_start(content):
                        return path, result is not None
        return None

    def _has_same_start(self, stored: Mapping[str, Any]) -> bool:
        start = self.settings.start
        return start is None or stored["init_from"]["digest"] == start.digest

    def changes_in_data(self, stored: Mapping[str, Any]) -> list[str]:
        """Return the entries in which a result's or checkpoint's data differ from this run's."""
        data = stored.get("data", {})
        recorded = [key for key in data if data[key] and key not in ("caveat", "summary")]
        return [key for key in recorded if data[key] != self.data.get(key)]

    def write_config(self) -> None:
        self.files.write(self.path / CONFIG_FILE, tomli_w.dumps(self.config).encode())

    def write_history(self, history: Sequence[Mapping[str, float]]) -> None:
        text = io.StringIO()
        writer = csv.DictWriter(text, list(history[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(history)
        self.files.write(self.path / HISTORY_FILE, text.getvalue().encode())

    def write_checkpoint(self, content: Mapping[str, Any]) -> None:
        """Store the state after an epoch that today's code has just trained."""
        epoch = len(content["history"])
        if not (self.sources and self.code.items() <= self.sources[-1].items()):
            self.sources.append(self.code | {"first_epoch": epoch})
        self.sources[-1]["last_epoch"] = epoch
        if start := self.settings.start:
            content = {**content, "init_from": start.stored()}
        serialized = io.BytesIO()
        torch.save(self._with_provenance(content), serialized)
        self.files.write(self.path / CHECKPOINT_FILE, serialized.getvalue())

    def write_result(self, content: Mapping[str, Any]) -> Result:
        content = {**content, **self.code}
        if not all(self.code.items() <= entry.items() for entry in self.sources):
            # Reports must not average this run with those that one version trained alone.
            content["source"] = digest(self.code, self.sources)
            changed_after = self.sources[0]["last_epoch"]
            warning = f"The code changed after epoch {changed_after}: see sources in {RESULT_FILE}."
            content["warnings"] = [*content["warnings"], warning]
        text = json.dumps(self._with_provenance(content), indent=2)
        # A row of counts takes one line. No string is touched, since none has a raw line break.
        text = re.sub(r"\[\n[\d\s,]+\]", lambda row: json.dumps(json.loads(row[0])), text)
        self.files.write(self.path / RESULT_FILE, f"{text}\n".encode())
        return Result(json.loads(text), self.path)

    def read_checkpoint(self) -> dict[str, Any] | None:
        """Return this run's checkpoint, if it has one, and take over its record of sources."""
        if checkpoint := self._checkpoint_of(self.path):
            epochs = {"first_epoch": 1, "last_epoch": len(checkpoint["history"])}
            unrecorded: dict[str, Any] = {"source": None, "plugin_sources": {}, **epochs}
            self.sources = checkpoint.get("sources", [unrecorded])
        return checkpoint

    def set_checkpoint_aside(self) -> Path:
        aside = (self.path / CHECKPOINT_FILE).with_suffix(".damaged")
        self.files.rename(self.path / CHECKPOINT_FILE, aside)
        return aside

    def _checkpoint_of(self, folder: Path) -> dict[str, Any] | None:
        stored = self.files.read(folder / CHECKPOINT_FILE)
        return None if stored is None else parse_checkpoint(stored, folder / CHECKPOINT_FILE)

    def _with_provenance(self, content: Mapping[str, Any]) -> dict[str, Any]:
        provenance = {"data": self.data, "sources": self.sources}
        return {"format": FORMAT, "config": self.config, **content, **provenance}
