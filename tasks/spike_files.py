"""Reads HDF5 spike files in the layout of the Spiking Heidelberg Digits, and bins them."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import neurobench_temporal as ntb

_ENTRIES = ("spikes/times", "spikes/units", "labels")


class Extent(NamedTuple):
    """The window that frames cover."""

    units: int
    """The number of units, which count from 0."""
    duration: float
    """The end of the last bin. A spike at exactly this time is counted."""


class SpikeFile:
    """An HDF5 file of spikes, which are read from disk one sample at a time.

    For each sample, `spikes/times` and `spikes/units` hold an array, and `labels` a number or word.
    """

    def __init__(self, path: Path) -> None:
        import h5py  # Slow to import, and few tasks need it.

        self.path = path
        try:
            file = h5py.File(path, "r", locking="best-effort")
            entries = [file.get(name) for name in _ENTRIES]
            for name, entry in zip(_ENTRIES, entries, strict=True):
                if not isinstance(entry, h5py.Dataset) or not entry.shape:
                    raise ntb.UserError(
                        f"{path} has no array {name!r}. A spike file holds "
                        f"{', '.join(_ENTRIES)}; this one has {', '.join(file) or 'nothing'}."
                    )
            self._times, self._units, labels = entries
            is_text = h5py.check_string_dtype(labels.dtype)
            self.labels: NDArray[Any] = (
                labels.asstr("utf-8", "replace")[()].astype(str) if is_text else labels[()]
            ).ravel()
        except OSError as error:
            raise ntb.UserError(
                f"Cannot read {path} as an HDF5 file: {error}. It may be cut short or still zipped."
            ) from None
        counts = len(self._times), len(self._units), len(self.labels)
        if len(set(counts)) > 1 or not len(self):
            found = ", ".join(f"{n:,} in {name}" for n, name in zip(counts, _ENTRIES, strict=True))
            raise ntb.UserError(f"{path} must have one entry for each sample, but has {found}.")

    def __len__(self) -> int:
        return len(self.labels)

    def spikes(self, index: int) -> tuple[NDArray[np.float64], NDArray[np.int64]]:
        """Return the spike times and units of one sample."""
        where = f"{self.path}, sample {index}"
        try:
            # SHD's times are 16-bit floats, too coarse to do arithmetic in.
            times, units = (np.asarray(a[index], np.float64) for a in (self._times, self._units))
        except (OSError, TypeError, ValueError) as error:
            raise ntb.UserError(f"Cannot read {where}: {error}.") from None
        if times.ndim != 1 or times.shape != units.shape:
            raise ntb.UserError(
                f"{where}: expected two lists of equal length, found times of shape "
                f"{list(times.shape)} and units of shape {list(units.shape)}."
            )
        if len(bad := times[~np.isfinite(times) | (times < 0)]):
            raise ntb.UserError(f"{where} has the time {bad[0]:g}; expected times from 0 on.")
        if len(bad := units[~((units >= 0) & (units < 2**31) & (units == units.round()))]):
            raise ntb.UserError(f"{where} has the unit {bad[0]:g}; expected 0, 1, 2 and so on.")
        return times, units.astype(np.int64)

    def frames(self, index: int, steps: int, window: Extent) -> NDArray[np.int64]:
        """Return spike counts [steps, units] in equal bins from 0 to the window's end."""
        times, units = self.spikes(index)
        if units.max(initial=0) >= window.units:
            raise ntb.UserError(
                f"{self.path}, sample {index} has the unit {units.max()}; "
                f"expected 0 to {window.units - 1}."
            )
        inside = times <= window.duration
        bins = (times[inside] * (steps / (window.duration or 1))).astype(np.int64)
        cells = np.minimum(bins, steps - 1) * window.units + units[inside]
        return np.bincount(cells, minlength=steps * window.units).reshape(steps, window.units)
