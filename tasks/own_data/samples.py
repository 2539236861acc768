"""The samples that every reader returns, and the parsing of numbers in text files."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import neurobench_temporal as ntb

Floats = np.typing.NDArray[np.float64]
MISSING = frozenset({"", "?", "nan", "na", "n/a", "#n/a", "null", "none"})
_BYTES_PER_CHARACTER = 30


@dataclass(frozen=True)
class Samples:
    series: Sequence[Floats]
    """One array [steps, channels] for each sample."""
    labels: Sequence[str]
    places: Sequence[str]
    """Each sample's location for error messages, such as "a.csv, line 3"."""
    channels: tuple[str, ...] = ()
    """The channels' names, if the file gives them."""


def read_text(path: Path) -> str:
    size = path.stat().st_size
    ntb.require_memory(_BYTES_PER_CHARACTER * size, f"Reading {path}", "Save it as .npz.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ntb.UserError(f"{path}, line {line}: not UTF-8. Save it as UTF-8 text.") from None


def numbers(cells: Sequence[str], place: str) -> Floats:
    """Parse cells as numbers, with NaN where a value is missing."""
    try:
        return np.array(cells, np.float64)
    except ValueError:
        values = [number(cell) for cell in cells]
    if None in values:
        raise ntb.UserError(f"{place}: found {cells[values.index(None)][:40]!r}, not a number.")
    return np.array(values, np.float64)


def number(cell: str) -> float | None:
    try:
        return float(cell.replace("−", "-"))
    except ValueError:
        return np.nan if cell.strip().lower() in MISSING else None


def without_padding(series: Floats, place: str) -> Floats:
    """Drop the steps at the end that are missing in all channels. Nothing else may be missing."""
    present = np.flatnonzero(~np.isnan(series).all(1))
    if not len(present):
        raise ntb.UserError(f"{place}: this sample has no values.")
    series = series[: present[-1] + 1]
    if len(bad := np.argwhere(~(np.abs(series) <= np.finfo(np.float32).max))):
        step, channel = bad[0]
        which = f"value {step + 1}" + (f" of channel {channel + 1}" if series.shape[1] > 1 else "")
        state = "missing" if np.isnan(series[step, channel]) else "infinite or too large"
        raise ntb.UserError(f"{place}: {which} is {state}. Fill it in, or remove the sample.")
    return series
