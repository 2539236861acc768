"""NumPy archives: an array of series and one of labels, for all samples or for each part."""

import zipfile
import zlib
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

import neurobench_temporal as ntb

from .layout import TRAIN, split_name
from .samples import Samples, without_padding

Array = np.typing.NDArray[Any]
_SERIES = ("x", "inputs", "data", "features", "series", "arr_0")
_LABELS = ("y", "labels", "label", "targets", "target", "arr_1")
_LENGTHS = ("lengths", "length")
_FLOAT64_BYTES = 8


def read_npz(path: Path, axes: str) -> dict[str, Samples]:
    """Return the samples by part. Arrays whose name has no part count as `TRAIN`."""
    arrays = _load(path)
    parts: dict[str, dict[str, Array]] = defaultdict(dict)
    for name, array in arrays.items():
        base, part = split_name(name)
        parts[part or TRAIN][base.lower()] = array
    found = {}
    for part, own in {TRAIN: {}, **parts}.items():
        series, labels, lengths = (_pick(own, names) for names in (_SERIES, _LABELS, _LENGTHS))
        if series is None or labels is None:
            raise ntb.UserError(
                f"{path} has the arrays {', '.join(arrays) or '(none)'}. Expected x and y, "
                "or x_train, y_train, x_test and y_test."
            )
        where = f"{path}, {part}" if len(parts) > 1 else str(path)
        found[part] = _samples(_steps_first(series, axes, where), labels, lengths, where)
    return found


def _load(path: Path) -> dict[str, Array]:
    """Load the arrays with known names. The others are listed, as empty arrays, but not read."""
    arrays = {}
    try:
        with zipfile.ZipFile(path) as packed:
            size = sum(entry.file_size for entry in packed.infolist())
        ntb.require_memory(size, f"Unpacking {path}", "Save fewer samples.")
        with np.load(path, allow_pickle=False) as archive:
            for name in archive.files:
                is_used = split_name(name)[0].lower() in (*_SERIES, *_LABELS, *_LENGTHS)
                arrays[name] = np.asarray(archive[name]) if is_used else np.empty(0)
    except ntb.UserError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError) as error:
        if "allow_pickle" in str(error):
            raise ntb.UserError(
                f"{path} holds Python objects, which are never loaded since that can run code. "
                "Save labels as numbers or str, and pad series of unequal length with NaN."
            ) from None
        raise ntb.UserError(f"{path} is cut short, damaged or no .npz archive: {error}") from None
    return arrays


def _pick(arrays: Mapping[str, Array], names: tuple[str, ...]) -> Array | None:
    return next((arrays[name] for name in names if name in arrays), None)


def _steps_first(series: Array, axes: str, where: str) -> Array:
    if series.ndim not in (2, 3) or series.dtype.kind not in "biuf" or not series.size:
        raise ntb.UserError(
            f"{where}: the series are {series.dtype} of shape {list(series.shape)}. "
            "Expected numbers of shape [samples, steps] or [samples, steps, channels]."
        )
    ntb.require_memory(2 * _FLOAT64_BYTES * series.size, f"Reading {where}", "Save fewer samples.")
    if series.ndim == 2:
        return series[..., None]
    _, first, second = series.shape
    if axes == "auto" and 1 < first < second:
        raise ntb.UserError(
            f"{where}: a sample has the shape [{first}, {second}]. If that is {first} steps of "
            f"{second} channels, add --set axes=steps-first; if it is {first} channels of "
            f"{second} steps, --set axes=channels-first."
        )
    is_channels_first = axes == "channels-first" or (axes == "auto" and first == 1)
    return series.swapaxes(1, 2) if is_channels_first else series


def _samples(series: Array, labels: Array, lengths: Array | None, where: str) -> Samples:
    count, steps, _ = series.shape
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)
    if labels.shape != (count,):
        raise ntb.UserError(
            f"{where}: the labels have the shape {list(labels.shape)}. "
            f"Expected one for each of the {count} samples."
        )
    ends = np.full(count, steps) if lengths is None else lengths
    if ends.shape != (count,) or not np.isin(ends, np.arange(1, steps + 1)).all():
        raise ntb.UserError(f"{where}: lengths must be {count} whole numbers from 1 to {steps}.")
    places = [f"{where}, sample {n}" for n in range(count)]
    return Samples(
        [
            without_padding(one[: int(end)].astype(np.float64), place)
            for one, end, place in zip(series, ends, places, strict=True)
        ],
        [v.decode(errors="backslashreplace") if isinstance(v, bytes) else str(v) for v in labels],
        places,
    )
