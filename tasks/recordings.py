"""Listing and reading the files of a data set, lazily or into memory."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import neurobench_temporal as ntb


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn any error from parsing `path` into a `UserError` that names the file."""
    try:
        yield
    except Exception as error:
        raise ntb.UserError(f"Cannot read {path}: {str(error).rstrip('.')}.") from error


def files_in(folder: Path, pattern: str) -> list[Path]:
    """Return the sorted matches, without the hidden files that macOS leaves beside copies."""
    found = sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))
    if not found:
        raise ntb.UserError(f"{folder} holds no {pattern}. Move it away to fetch the data anew.")
    return found


def files_below(folder: Path) -> list[Path]:
    """Return the sorted files at any depth, without hidden ones. A linked folder is read once."""

    def refuse(error: OSError) -> None:
        raise ntb.UserError(f"Cannot list {error.filename}: {error.strerror}.")

    found, seen = [], set()
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(found)


def size_caveat(found: int, published: int) -> str:
    if found == published:
        return ""
    return f"The data folder holds {found:,} samples, and the published set {published:,}."


def in_memory(data: ntb.Data) -> ntb.Data:
    """Return small data of one length with each split as tensors, which gives batches faster."""

    def held(split: ntb.Split) -> ntb.TensorSplit:
        ((inputs, targets, _),) = split.batches(len(split))
        return ntb.TensorSplit(inputs.transpose(0, 1).contiguous(), targets.t().contiguous())

    return replace(data, train=held(data.train), valid=held(data.valid), test=held(data.test))


class Recording(NamedTuple):
    path: Path
    label: Any = None
    span: tuple[int, int] | None = None
    """The start and end of the sample, if the file holds several."""


@dataclass(frozen=True)
class Recordings:
    """A data set that makes each item on access, by calling `read` on its recording."""

    recordings: Sequence[Recording]
    read: Callable[[Recording], tuple[Any, Any]]

    def __len__(self) -> int:
        return len(self.recordings)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        recording = self.recordings[index]
        with reading(recording.path):
            return self.read(recording)
