"""All samples of a data set, whatever its format, and how they become a network's inputs."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import neurobench_temporal as ntb

from ..spike_files import Extent, SpikeFile
from .classes import Indices, number_classes
from .layout import TRAIN
from .npz_files import read_npz
from .samples import Samples
from .tables import read_samples
from .ts_files import read_ts

_FRAME_BYTES = 12


class Inputs(NamedTuple):
    of: Callable[[int], np.typing.NDArray[np.float32]]
    features: int
    steps: int
    scaling: tuple[tuple[float, ...], tuple[float, ...]] | None = None


class Corpus(ABC):
    def __init__(self, parts: list[str], labels: Sequence[str], places: Sequence[str]) -> None:
        self.parts = parts
        """For each sample, the split that the files assign it to."""
        self.targets, self.class_names = number_classes(labels, places)
        known = set(self.targets[np.array(parts) == TRAIN].tolist())
        for target, place in zip(self.targets, places, strict=True):
            if target not in known:
                raise ntb.UserError(
                    f"{place}: no training sample has the label {self.class_names[target]!r}. "
                    f"Theirs are {', '.join(self.class_names[n] for n in sorted(known)[:20])}."
                )

    @abstractmethod
    def inputs(self, train: Indices) -> Inputs:
        """Return the network's inputs. Scaling and time bins are fitted to `train` alone."""


class SeriesCorpus(Corpus):
    def __init__(self, files: Mapping[str, Path], label_column: str, axes: str) -> None:
        by_part: dict[str, Samples] = {}
        for part, path in files.items():
            found = _read(path, label_column, axes)
            if len(files) > 1 and len(found) > 1:
                raise ntb.UserError(f"{path} is the {part} part, and has parts of its own.")
            by_part |= found if len(found) > 1 else {part: next(iter(found.values()))}
        if TRAIN not in by_part:
            raise ntb.UserError(f"{files[TRAIN]} names its parts, and none is {TRAIN}.")
        for own in by_part.values():
            _check_channels(by_part[TRAIN], own)
        self.series = [one for own in by_part.values() for one in own.series]
        super().__init__(
            [part for part, own in by_part.items() for _ in own.labels],
            [label for own in by_part.values() for label in own.labels],
            [place for own in by_part.values() for place in own.places],
        )

    def inputs(self, train: Indices) -> Inputs:
        values = np.concatenate([self.series[n] for n in train])
        is_spikes = np.isin(values, (0, 1)).all(0)
        mean = np.where(is_spikes, 0, values.mean(0))
        deviation = np.where(is_spikes | (np.ptp(values, axis=0) == 0), 1, values.std(0))
        scaled = [((one - mean) / deviation).astype(np.float32) for one in self.series]
        scaling = tuple(mean.tolist()), tuple(deviation.tolist())
        return Inputs(scaled.__getitem__, values.shape[1], max(map(len, scaled)), scaling)


class SpikeCorpus(Corpus):
    def __init__(self, files: Mapping[str, Path], steps: int, duration: float | None) -> None:
        self.steps, self.duration = steps, duration
        opened = {part: SpikeFile(path) for part, path in files.items()}
        self.samples = [(file, n) for file in opened.values() for n in range(len(file))]
        super().__init__(
            [part for part, file in opened.items() for _ in range(len(file))],
            [str(label) for file in opened.values() for label in file.labels],
            [f"{file.path}, sample {n}" for file, n in self.samples],
        )
        keys = _class_keys(files[TRAIN])
        self.class_names = tuple(keys.get(name, name) for name in self.class_names)

    def inputs(self, train: Indices) -> Inputs:
        spikes = (file.spikes(n) for file, n in self.samples)
        ends = np.array([(t.max(initial=0), units.max(initial=-1)) for t, units in spikes])
        if ends[train, 1].max() < 0:
            raise ntb.UserError(f"{self.samples[0][0].path} has no spike to train on.")
        window = Extent(int(ends[:, 1].max()) + 1, self.duration or ends[train, 0].max())
        ntb.require_memory(
            _FRAME_BYTES * self.steps * window.units,
            f"A sample of {self.steps:,} steps and {window.units:,} units",
            "Number the units from 0 without gaps, or lower steps.",
        )

        def frames(index: int) -> np.typing.NDArray[np.float32]:
            file, n = self.samples[index]
            return file.frames(n, self.steps, window).astype(np.float32)

        return Inputs(frames, window.units, self.steps)


def _read(path: Path, label_column: str, axes: str) -> dict[str, Samples]:
    try:
        status = path.stat()
        version = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        return _read_version(path, version, label_column, axes)
    except OSError as error:
        raise ntb.UserError(f"Cannot read {path}: {error.strerror}.") from None


@functools.lru_cache(maxsize=3)  # Every run of a grid reads the same files.
def _read_version(path: Path, _: object, label_column: str, axes: str) -> dict[str, Samples]:
    if path.suffix.lower() not in (".npz", ".ts"):
        return read_samples(path, label_column)
    reading = ntb.Reading("classify")
    found = (
        read_ts(path, reading) if path.suffix.lower() == ".ts" else read_npz(path, reading, axes)
    )
    parts = found.parts or [TRAIN] * len(found.places)
    columns = found.inputs, [str(own[0]) for own in found.targets or ()], found.places
    series, labels, places = (
        {part: [v for v, p in zip(column, parts, strict=True) if p == part] for part in parts}
        for column in columns
    )
    return {part: Samples(series[part], labels[part], places[part]) for part in series}  # type: ignore[arg-type]


def _check_channels(first: Samples, own: Samples) -> None:
    count = first.series[0].shape[1]
    for one, place in zip(own.series, own.places, strict=True):
        if one.shape[1] != count:
            raise ntb.UserError(
                f"{place} has {one.shape[1]} channels, and {first.places[0]} has {count}."
            )
    if own.channels and first.channels and own.channels != first.channels:
        raise ntb.UserError(
            f"{own.places[0]} has the channels {', '.join(own.channels)}, "
            f"and {first.places[0]} has {', '.join(first.channels)}."
        )


def _class_keys(path: Path) -> dict[str, str]:
    """Return the names that SHD's `extra/keys` gives to the labels 0, 1, 2 and so on."""
    import h5py  # Slow to import, and few tasks need it.

    with h5py.File(path, "r", locking="best-effort") as file:
        keys = file.get("extra/keys")
        if not (isinstance(keys, h5py.Dataset) and h5py.check_string_dtype(keys.dtype)):
            return {}
        return {str(n): key for n, key in enumerate(np.ravel(keys.asstr("utf-8", "replace")[()]))}
