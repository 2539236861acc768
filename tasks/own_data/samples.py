"""What the readers share: parsing numbers, and checking samples, targets and options."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import neurobench_temporal as ntb

Array = np.typing.NDArray[Any]
Floats = np.typing.NDArray[np.float64]
MISSING = frozenset({"", "?", "nan", "na", "n/a", "#n/a", "null", "none"})
_BYTES_PER_CHARACTER = 30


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


def refuse_options(reading: ntb.Reading, path: Path, *, besides: Sequence[str] = ()) -> None:
    """Refuse the options that name a table's columns, `besides` those that a format has."""
    for key in ("label_column", "input_columns", "sample_columns", "time_column", "group_column"):
        if key not in besides and getattr(reading, key):
            raise ntb.UserError(f"{key} does not apply to {path}. Leave it out.")


def channel_names(
    series: Sequence[Array], places: Sequence[str], reading: ntb.Reading
) -> tuple[str, ...]:
    """Name channels that a file only numbers. All samples, and a stored schema, must agree."""
    names = tuple(f"channel_{n + 1}" for n in range(series[0].shape[1]))
    names, model = (reading.schema.channels, "the model") if reading.schema else (names, places[0])
    for one, place in zip(series, places, strict=True):
        if one.shape[1] != len(names):
            raise ntb.UserError(
                f"{place} has {one.shape[1]} channels, and {model} has {len(names)}. "
                "Save every sample with the same channels."
            )
    return names


def written_targets(labels: Sequence[str], places: Sequence[str], objective: str) -> list[Array]:
    """Return one target for each sample, from a class or a real value as it was written."""
    if objective == "classify":
        return list(np.array(labels, str)[:, None])
    if objective != "regress":
        raise ntb.UserError(
            f"{places[0]} has one label, so objective={objective} does not apply. "
            "Choose classify or regress."
        )
    values = [number(label) for label in labels]
    for value, label, place in zip(values, labels, places, strict=True):
        if value is None or not np.isfinite(value):
            raise ntb.UserError(
                f"{place}: the target is {label[:40]!r}, and regression needs a number. "
                "Correct it, or remove the sample."
            )
    return list(np.array(values, np.float64)[:, None])


def to_forecast(recordings: ntb.Recordings, reading: ntb.Reading) -> ntb.Recordings:
    """Make the channels that `label_column` names or numbers the targets; by default all."""
    channels = recordings.schema.channels
    index = {key: n for n, name in enumerate(channels) for key in (name, str(n + 1))}
    if unknown := [name for name in reading.label_column if name not in index]:
        raise ntb.UserError(
            f"label_column is {unknown[0]!r}. To forecast {recordings.places[0]}, give channels "
            f"by their number, from 1 to {len(channels)}."
        )
    chosen = [index[name] for name in reading.label_column] or list(range(len(channels)))
    return replace(
        recordings,
        targets=[one[:, chosen] for one in recordings.inputs],
        objective="forecast",
        target_names=tuple(channels[n] for n in chosen),
        per_step=True,
    )
