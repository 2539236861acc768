"""NumPy archives: an array of series, and others of labels, lengths, groups and splits."""

import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import numpy as np

import neurobench_temporal as ntb

from .array_targets import as_words, is_per_step, to_targets
from .layout import TRAIN, split_name
from .samples import Array, channel_names, refuse_options, to_forecast, without_padding

_PEOPLE = ("group", "subject", "speaker", "user", "participant", "patient", "person")
_NAMES = {
    "input": ("x", "inputs", "data", "features", "series", "arr_0"),
    "label": ("y", "labels", "label", "targets", "target", "arr_1"),
    "length": ("lengths", "length"),
    "group": tuple(name + end for name in _PEOPLE for end in ("", "s", "_id", "_ids")),
    "split": ("split", "splits"),
}
_OPTIONS = {"input": "input_columns", "label": "label_column", "group": "group_column"}
_UNKNOWN = "its name has no meaning here; label_column or group_column can name it"
_FLOAT64_BYTES = 8
_FEW_CHANNELS, _STEPS_PER_CHANNEL = 16, 50


@dataclass(frozen=True)
class _Samples:
    """The samples of one part of an archive. Labels are [steps, columns] or [columns]."""

    series: list[Array]
    places: list[str]
    labels: list[Array]
    groups: list[str]
    parts: list[str]


def read_npz(
    path: Path, reading: ntb.Reading, axes: str = "auto", label_per: str = "auto"
) -> ntb.Recordings:
    """Read an archive. `axes` orders the inputs' axes, and `label_per` is "sample" or "step"."""
    refuse_options(reading, path, besides=list(_OPTIONS.values()))
    stored = reading.schema.layout if reading.schema else {}
    axes, label_per = stored.get("axes", axes), stored.get("label_per", label_per)
    with _opened(path) as archive:
        names = _roles(archive.files, reading, path)
        arrays = {
            part: {role: np.asarray(archive[name]) for role, name in own.items()}
            for part, own in names.items()
        }
        roles = dict.fromkeys(archive.files, "ignored")
    roles |= {name: role for own in names.values() for role, name in own.items()}
    why = "a forecast predicts the inputs" if reading.objective == "forecast" else _UNKNOWN
    reasons = {name: why for name, role in roles.items() if role == "ignored"}
    found = _Samples([], [], [], [], [])
    for part, own in arrays.items():
        where = f"{path}, {part}" if len(arrays) > 1 else str(path)
        series, order = _as_samples(own, axes, reading, where)
        shape = " × ".join(
            f"{n:,} {axis}" for n, axis in zip(own["input"].shape, order, strict=True)
        )
        reasons[names[part]["input"]] = f"read as {shape}"
        more = _samples(series, order, own, label_per, reading, where)
        for key, values in vars(more).items():
            getattr(found, key).extend(values)
        if len(arrays) > 1:
            found.parts.extend([part] * len(more.series))
    if "channels" in order:
        axes = "channels-first" if order[-1] == "steps" else "steps-first"
    channels = channel_names(found.series, found.places, reading)
    recordings = ntb.Recordings(
        found.series,
        None,
        ntb.Schema(channels, roles, reasons, layout={"axes": axes}),
        found.places,
        groups=found.groups or None,
        parts=found.parts or None,
    )
    if reading.objective == "forecast":
        return to_forecast(recordings, reading)
    if not found.labels:
        return recordings
    return to_targets(recordings, found.labels, next(iter(names.values()))["label"], reading)


@contextmanager
def _opened(path: Path) -> Iterator[np.lib.npyio.NpzFile]:
    try:
        with zipfile.ZipFile(path) as packed:
            size = sum(entry.file_size for entry in packed.infolist())
        ntb.require_memory(size, f"Unpacking {path}", "Save fewer samples.")
        with np.load(path, allow_pickle=False) as archive:
            yield archive
    except ntb.UserError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, MemoryError) as error:
        if "allow_pickle" in str(error):
            raise ntb.UserError(
                f"{path} holds Python objects, which are never loaded since that can run code. "
                "Save labels as numbers or str, and pad series of unequal length with NaN."
            ) from None
        raise ntb.UserError(f"{path} is cut short, damaged or no .npz archive: {error}") from None


def _roles(names: list[str], reading: ntb.Reading, path: Path) -> dict[str, dict[str, str]]:
    """Return the name of the array that has each role, by part."""
    given = {
        "input": reading.input_columns,
        "label": () if reading.objective == "forecast" else reading.label_column,
        "group": (reading.group_column,) if reading.group_column else (),
    }
    if reading.schema:
        for name, role in reading.schema.roles.items():
            if role in given and not given[role] and _base(name) in map(_base, names):
                given[role] = (name,)
    role_of = {base: role for role in _NAMES if not given.get(role) for base in _NAMES[role]}
    for role, asked in given.items():
        if len(asked) > 1:
            raise ntb.UserError(f"For {path}, {_OPTIONS[role]} takes the name of one array.")
        if asked and _base(asked[0]) not in map(_base, names) and not reading.schema:
            raise ntb.UserError(
                f"{_OPTIONS[role]} is {asked[0]!r}, and {path} has the arrays {', '.join(names)}."
            )
        role_of |= {_base(name): role for name in asked}
    parts: dict[str, dict[str, str]] = defaultdict(dict)
    for name in names:
        role = role_of.get(_base(name), "")
        if not role or (role == "label" and reading.objective == "forecast"):
            continue
        other = parts[split_name(name)[1] or TRAIN].setdefault(role, name)
        if other != name:
            remedy = (
                f"Choose with --set {_OPTIONS[role]}=NAME" if role in _OPTIONS else "Remove one"
            )
            raise ntb.UserError(f"{path}: both {other} and {name} could be the {role}. {remedy}.")
    needed = {"input"} if reading.schema or reading.objective == "forecast" else {"input", "label"}
    first = next(iter(parts.values()), {})
    if not needed <= first.keys() or any(not needed <= own.keys() for own in parts.values()):
        raise ntb.UserError(
            f"{path} has the arrays {', '.join(names) or '(none)'}. Expected x and y, or x_train, "
            "y_train, x_test and y_test. Name others with input_columns and label_column."
        )
    for part, own in parts.items():
        if odd := (own.keys() ^ first.keys()) - {"length"}:
            raise ntb.UserError(f"{path} has a {min(odd)} array for only some parts. Add the rest.")
        if "split" in own and len(parts) > 1:
            raise ntb.UserError(f"{path} has a {part} part, and {own['split']} too. Remove one.")
    return parts


def _base(name: str) -> str:
    return split_name(name)[0].lower()


def _as_samples(
    arrays: Mapping[str, Array], axes: str, reading: ntb.Reading, where: str
) -> tuple[Array, tuple[str, ...]]:
    """Return the inputs as [samples, steps, channels], and the meaning of their axes as saved."""
    x = arrays["input"]
    is_cut = reading.windowed or reading.objective == "forecast" or reading.schema is not None
    if x.ndim not in (1 if is_cut else 2, 2, 3) or x.dtype.kind not in "biuf" or not x.size:
        raise ntb.UserError(
            f"{where}: the series are {x.dtype} of shape {list(x.shape)}. Expected numbers of "
            "shape [samples, steps] or [samples, steps, channels], or one recording to cut with "
            "--set window=STEPS."
        )
    ntb.require_memory(2 * _FLOAT64_BYTES * x.size, f"Reading {where}", "Save fewer samples.")
    if x.ndim == 1:
        return x[None, :, None], ("steps",)
    if x.ndim == 2 and not _is_one_recording(arrays, axes, reading, where):
        return x[..., None], ("samples", "steps")
    first, second = x.shape[-2:]
    if axes in ("auto", "samples-first"):
        if reading.schema:
            is_swapped = second != len(reading.schema.channels) == first
        elif 1 < first < second:
            raise ntb.UserError(
                f"{where}: a sample has the shape [{first}, {second}]. If that is {first} steps of "
                f"{second} channels, add --set axes=steps-first; if it is {first} channels of "
                f"{second} steps, --set axes=channels-first."
            )
        else:
            is_swapped = first == 1
    else:
        is_swapped = axes == "channels-first"
    order = ("samples", "channels", "steps") if is_swapped else ("samples", "steps", "channels")
    series = x.reshape(-1, first, second)
    return series.swapaxes(1, 2) if is_swapped else series, order[-x.ndim :]


def _is_one_recording(
    arrays: Mapping[str, Array], axes: str, reading: ntb.Reading, where: str
) -> bool:
    """Say whether inputs with two axes are steps and channels, rather than samples and steps."""
    rows, columns = shape = arrays["input"].shape
    if reading.schema:
        has_several_labels = "label" in arrays and arrays["label"].size > 1
        if has_several_labels and reading.schema.layout.get("label_per") == "sample":
            return False
        count = len(reading.schema.channels)
        return count > 1 or (rows if axes == "channels-first" else columns) == 1
    if not (reading.windowed or reading.objective == "forecast"):
        return False
    if axes != "auto":
        return axes != "samples-first"
    if "length" in arrays or ("label" in arrays and arrays["label"].shape == shape and columns > 1):
        return False
    if 1 in shape or (columns <= _FEW_CHANNELS and rows >= _STEPS_PER_CHANNEL * columns):
        return True
    raise ntb.UserError(
        f"{where}: the series have the shape [{rows}, {columns}]. If that is {rows} recordings, "
        f"add --set axes=samples-first. If it is one, add --set axes=steps-first for {rows} steps, "
        f"or --set axes=channels-first for {rows} channels."
    )


def _samples(
    series: Array,
    order: tuple[str, ...],
    arrays: Mapping[str, Array],
    label_per: str,
    reading: ntb.Reading,
    where: str,
) -> _Samples:
    """Return the samples without padding. One recording is cut where its group or split changes."""
    count, steps, _ = series.shape
    is_one = order[0] != "samples"
    labels = arrays.get("label")
    if labels is not None:
        labels = _aligned(
            labels[None] if is_one else labels, series, order, label_per, reading, where
        )
    marks = {
        role: _marks(arrays[role], role, steps if is_one else count, where)
        for role in ("group", "split")
        if role in arrays
    }
    if is_one:
        changes = {
            int(n) + 1 for own in marks.values() for n in np.flatnonzero(own[1:] != own[:-1])
        }
        spans = [(0, *span) for span in pairwise([0, *sorted(changes), steps])]
        places = [f"{where}, from step {start}" if start else where for _, start, _ in spans]
    else:
        spans = [(n, 0, steps) for n in range(count)]
        places = [f"{where}, sample {n}" for n in range(count)]
    if (ends := arrays.get("length")) is not None:
        if is_one or ends.shape != (count,) or not np.isin(ends, np.arange(1, steps + 1)).all():
            raise ntb.UserError(
                f"{where}: lengths must be {count} whole numbers from 1 to {steps}, one for each "
                "of several samples."
            )
        spans = [(n, 0, int(end)) for n, end in enumerate(ends)]
    firsts = [start if is_one else n for n, start, _ in spans]
    each = {role: values[firsts].tolist() for role, values in marks.items()}
    found = _Samples([], places, [], each.get("group", []), each.get("split", []))
    for (n, start, end), place in zip(spans, places, strict=True):
        found.series.append(without_padding(series[n, start:end].astype(np.float64), place))
        if labels is not None:
            end = start + len(found.series[-1])
            found.labels.append(labels[n, start:end] if labels.ndim == 3 else labels[n])
    return found


def _aligned(
    labels: Array,
    series: Array,
    order: tuple[str, ...],
    label_per: str,
    reading: ntb.Reading,
    where: str,
) -> Array:
    """Return labels as [samples, columns] or [samples, steps, columns]."""
    count, steps, _ = series.shape
    shape = list(labels.shape[order[0] != "samples" :])
    if labels.ndim == 3 and order[-2:] == ("channels", "steps") and labels.shape[2] == steps:
        labels = labels.swapaxes(1, 2)
    if order[0] != "samples":
        label_per = "step"
    if labels.shape[:1] == (count,) and labels.ndim <= 3 and labels.size:
        has_steps = labels.shape[1:2] == (steps,)
        if label_per == "auto":
            label_per = "step" if has_steps and is_per_step(labels, reading, where) else "sample"
        if label_per == "step" and has_steps:
            return labels.reshape(count, steps, -1)
        if label_per == "sample" and labels.ndim < 3:
            return labels.reshape(count, -1)
    expected = f"{steps} steps" if label_per == "step" else f"{count} samples, or of their steps"
    raise ntb.UserError(
        f"{where}: the labels have the shape {shape}. Expected one for each of the {expected}."
    )


def _marks(values: Array, role: str, count: int, where: str) -> Array:
    """Return the group or the part of each sample, or of each step of one recording."""
    if values.shape not in ((count,), (count, 1)):
        raise ntb.UserError(
            f"{where}: the {role} array has the shape {list(values.shape)}. Expected [{count}]."
        )
    words, index = np.unique(as_words(values.ravel(), where), return_inverse=True)
    names = [split_name(word)[1] if role == "split" else word for word in words.tolist()]
    for n, name in enumerate(names):
        if not name:
            raise ntb.UserError(
                f"{where}: entry {(index == n).argmax()} of the {role} array is {str(words[n])!r}. "
                f"Expected {'train, valid or test' if role == 'split' else 'a name or a number'}."
            )
    return np.array(names)[index]
