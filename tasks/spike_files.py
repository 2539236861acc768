"""Reads HDF5 spike files in the layout of the Spiking Heidelberg Digits, and bins them."""

import weakref
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import neurobench_temporal as ntb

TIMES, UNITS, LABELS = _ENTRIES = ("spikes/times", "spikes/units", "labels")


class Extent(NamedTuple):
    """The window that frames cover."""

    units: int
    """The number of units, which count from 0."""
    duration: float
    """The time that the bins cover. A spike exactly at their end is counted."""
    start: float | None = 0
    """The start of the first bin, or None for each sample's first spike."""


class SpikeFile:
    """An HDF5 file of spikes, which are read from disk one sample at a time.

    For each sample, `spikes/times` and `spikes/units` hold an array, and `labels` a number or word.
    """

    def __init__(self, path: Path, needs_labels: bool = True) -> None:
        import h5py  # Slow to import, and few tasks need it.

        self.path = path
        self.arrays: dict[str, Any] = {}
        """The file's arrays by name, unread."""

        def note(name: str, entry: Any) -> None:
            if isinstance(entry, h5py.Dataset) and entry.shape:
                self.arrays[name] = entry

        held = ExitStack()
        weakref.finalize(self, held.close)
        try:
            # Had HDF5 opened the file by its name, nobody could save it anew while we hold it.
            file = held.enter_context(h5py.File(held.enter_context(path.open("rb", 0)), "r"))
            file.visititems(note)
            for name in _ENTRIES:  # Links are not visited.
                note(name, file.get(name))
        except (OSError, RuntimeError) as error:
            raise ntb.UserError(
                f"Cannot read {path} as an HDF5 file: {error}. It may be cut short or still zipped."
            ) from None
        for name in _ENTRIES if needs_labels else (TIMES, UNITS):
            if name not in self.arrays:
                raise ntb.UserError(
                    f"{path} has no array {name!r}. A spike file holds "
                    f"{', '.join(_ENTRIES)}; this one has {', '.join(file) or 'nothing'}."
                )
        self.labels = self.values(LABELS) if LABELS in self.arrays else np.empty(0)
        counts = {name: len(self.arrays[name]) for name in _ENTRIES if name in self.arrays}
        if LABELS in counts:
            counts[LABELS] = len(self.labels)
        if len(set(counts.values())) > 1 or not len(self):
            found = ", ".join(f"{count:,} in {name}" for name, count in counts.items())
            raise ntb.UserError(f"{path} must have one entry for each sample, but has {found}.")

    def __len__(self) -> int:
        return len(self.arrays[TIMES])

    def values(self, name: str) -> NDArray[Any]:
        """Return a whole array of numbers or words, flattened."""
        entry = self.arrays[name]
        try:
            is_text = entry.dtype.kind in "OS"
            return (
                entry.asstr("utf-8", "replace")[()].astype(str) if is_text else entry[()]
            ).ravel()
        except (OSError, TypeError) as error:
            raise ntb.UserError(f"Cannot read {name} in {self.path}: {error}.") from None

    def spikes(self, index: int) -> tuple[NDArray[Any], NDArray[np.int64]]:
        """Return the spike times and units of one sample."""
        where = f"{self.path}, sample {index}"
        try:
            times = np.asarray(self.arrays[TIMES][index])
            units = np.asarray(self.arrays[UNITS][index], np.float64)
            # SHD's 16-bit times count as exact: their rounding would span much of a bin.
            if times.dtype.kind not in "iuf" or times.dtype == np.float16:
                times = times.astype(np.float64)
        except (OSError, TypeError, ValueError) as error:
            raise ntb.UserError(f"Cannot read {where}: {error}.") from None
        if times.ndim != 1 or times.shape != units.shape:
            raise ntb.UserError(
                f"{where}: expected two lists of equal length, found times of shape "
                f"{list(times.shape)} and units of shape {list(units.shape)}."
            )
        if len(bad := times[~np.isfinite(times)]):
            raise ntb.UserError(f"{where} has the time {bad[0]:g}; expected finite times.")
        if len(bad := units[~((units >= 0) & (units < 2**31) & (units == units.round()))]):
            raise ntb.UserError(f"{where} has the unit {bad[0]:g}; expected 0, 1, 2 and so on.")
        return times, units.astype(np.int64)

    def frames(self, index: int, steps: int, window: Extent) -> NDArray[np.int64]:
        """Return spike counts [steps, units] in equal bins of the window."""
        cells = self.cells(index, steps, window)
        return np.bincount(cells, minlength=steps * window.units).reshape(steps, window.units)

    def cells(self, index: int, steps: int, window: Extent) -> NDArray[np.int64]:
        """Return the place of each spike inside the window in the flattened frames."""
        times, units = self.spikes(index)
        if not len(times):
            return units
        try:
            if units.max() >= window.units:
                raise ntb.UserError(f"Found the unit {units.max()}, not 0 to {window.units - 1}.")
            start = times.min().item() if window.start is None else window.start
            bins = ntb.bin_times(times, steps, start, window.duration)
        except ntb.UserError as error:
            raise ntb.UserError(f"{self.path}, sample {index}: {error}") from None
        elapsed = times.astype(np.float64 if times.dtype.kind == "f" else np.int64) - start
        bins[(bins == steps) & (elapsed <= window.duration)] = steps - 1
        return (bins * window.units + units)[(bins >= 0) & (bins < steps)]
