"""Scans a data set's samples once, and keeps a copy on disk that later runs stream from."""

import hashlib
import json
import sys
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import track

from ..base.errors import UserError
from ..base.files import cache_directory, replacing
from .events import tallied
from .samples import Sample, Samples

_READ_TWICE = 200
"""Held-out samples that are tried for a random transform."""


class Entry(NamedTuple):
    """A sample's label and shape, and how its inputs are stored."""

    label: Any
    shape: list[int]
    dtype: str
    nonzero: int | None
    """The number of non-zero values if they are stored sparsely, after their positions."""
    start: int
    stop: int


class Survey(NamedTuple):
    entries: list[Entry]
    digest: str
    tally: dict[str, int]
    """What binning the samples' events left out."""
    prints: list[int]
    """For each sample, a hash that its copies share within this process."""


def survey(samples: Samples, write: Callable[[bytes], object] = len) -> Survey:
    """Read each sample once, pass its packed bytes to `write`, and return entries and a digest."""
    entries, prints, digest, start = [], [], hashlib.sha256(), 0
    tally = Counter[str]()
    console = Console(stderr=True)
    quiet = not console.is_terminal
    for n in track(range(len(samples)), "Reading", console=console, transient=True, disable=quiet):
        with tallied() as own:
            inputs, label = samples[n]
        tally.update(own)
        if samples.is_held_out and n < _READ_TWICE:
            samples.require_repeatable(n, inputs)
        content, dtype, nonzero = _pack(inputs.reshape(-1))
        entries.append(
            Entry(label, list(inputs.shape), dtype, nonzero, start, start + len(content))
        )
        prints.append(_fingerprint(entries[-1], content))
        digest.update(repr(entries[-1]).encode() + content)
        write(content)
        start += len(content)
    return Survey(entries, digest.hexdigest(), tally, prints)


def _fingerprint(entry: Entry, content: bytes) -> int:
    return hash((*entry.shape, entry.dtype, content))


def _pack(values: NDArray[np.float32]) -> tuple[bytes, str, int | None]:
    """Return the smaller exact encoding, sparse or dense, as (bytes, dtype, `Entry.nonzero`)."""
    positions = np.flatnonzero(values != 0)
    present = values[positions]
    dtype = "u1" if (present.clip(0, 255).round() == present).all() else "f4"
    sparse = positions.astype(np.uint32).tobytes() + present.astype(dtype).tobytes()
    if len(sparse) < values.size * np.dtype(dtype).itemsize:
        return sparse, dtype, len(positions)
    return values.astype(dtype).tobytes(), dtype, None


class CachedSamples:
    """A copy of `samples` in the cache folder, under `key`. The first run to need it writes it."""

    def __init__(self, samples: Samples, key: str) -> None:
        self.path = cache_directory() / "frames" / f"{key}.bin"
        index = self.path.with_suffix(".json")
        if self._open(index):  # Without the lock, so that a filled cache may be read-only.
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self.path.with_suffix(".lock")):
                if not self._open(index):
                    self._bytes = np.empty(0, np.uint8)  # Windows cannot replace a mapped file.
                    self.survey = self._write(samples, index)
                    self._bytes = self._map()
        except OSError as error:
            raise UserError(
                f"Cannot keep frames in {self.path.parent}: {error}. "
                "Set NTB_CACHE_DIR to a folder that you can write."
            ) from None

    def __len__(self) -> int:
        return len(self.survey.entries)

    def __getitem__(self, position: int) -> Sample:
        entry = self.survey.entries[position]
        content = self._bytes[entry.start : entry.stop].tobytes()
        inputs = np.zeros(entry.shape, np.float32)
        if entry.nonzero is None:
            inputs.reshape(-1)[:] = np.frombuffer(content, entry.dtype)
        else:
            positions = np.frombuffer(content, np.uint32, entry.nonzero)
            inputs.put(positions, np.frombuffer(content[positions.nbytes :], entry.dtype))
        return Sample(inputs, entry.label)

    def _open(self, index: Path) -> bool:
        """Open the copy on disk. Return False if it is missing or does not match its digest."""
        try:
            entries, digest, tally = json.loads(index.read_bytes())
            self.survey = Survey([Entry(*entry) for entry in entries], digest, tally, [])
            self._bytes, found = self._map(), hashlib.sha256()
            for entry in self.survey.entries:
                content = self._bytes[entry.start : entry.stop].tobytes()
                found.update(repr(entry).encode() + content)
                self.survey.prints.append(_fingerprint(entry, content))
        except (OSError, ValueError, TypeError):
            return False
        return found.hexdigest() == digest

    def _map(self) -> NDArray[np.uint8]:
        is_empty = not self.path.stat().st_size  # An empty file cannot be mapped.
        return np.empty(0, np.uint8) if is_empty else np.memmap(self.path, mode="r")

    def _write(self, samples: Samples, index: Path) -> Survey:
        print(f"Caching {len(samples):,} samples of {samples.name}", file=sys.stderr)
        with replacing(self.path) as draft, draft.open("wb") as file:
            found = survey(samples, file.write)
        with replacing(index) as draft:
            draft.write_text(json.dumps(found[:-1]), encoding="utf-8")
        return found
