"""WAV files, labelled by their folders or their names."""

import io
import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import neurobench_temporal as ntb

from ..recordings import files_below
from ..recordings import reading as parsing
from .layout import SOUND_SUFFIX, TRAIN, split_name
from .samples import Array, channel_names, refuse_options, to_forecast, written_targets

_OTHER_SOUNDS = (".mp3", ".flac", ".ogg", ".opus", ".m4a", ".aif", ".aiff")
_MEMORY_PER_BYTE = 8
_EXAMPLE = "--set 'name_pattern={label}_{group}_{}' reads 7_jackson_32.wav as class 7 by jackson"


def read_clips(paths: Sequence[Path], reading: ntb.Reading) -> ntb.Recordings:
    """Read WAV files of one sample rate and number of channels, as recordings without targets."""
    size = 0
    for path in paths:
        with parsing(path):
            size += path.stat().st_size
    ntb.require_memory(_MEMORY_PER_BYTE * size, f"Reading {len(paths):,} sounds", "Use fewer.")
    if reading.schema and not reading.schema.sample_rate:
        raise ntb.UserError(f"{paths[0]} is a sound, and the model was not trained on sounds.")
    rate = reading.schema.sample_rate if reading.schema else None
    clips = []
    for path in paths:
        own, clip = _read_wav(path)
        if own != (rate := rate or own):
            raise ntb.UserError(
                f"{path} has {own:,} samples a second, and "
                f"{'the model' if reading.schema else paths[0]} has {rate:,.0f}. Resample it."
            )
        clips.append(clip)
    places = list(map(str, paths))
    schema = ntb.Schema(channel_names(clips, places, reading), sample_rate=rate)
    return ntb.Recordings(clips, None, schema, places, ids=[path.name for path in paths])


def read_sounds(path: Path, reading: ntb.Reading, name_pattern: str = "") -> ntb.Recordings:
    """Read a folder of WAV files, or one file. With a stored schema, no labels are read."""
    is_forecast = reading.objective == "forecast"
    refuse_options(reading, path, besides=["label_column"] if is_forecast else [])
    files = files_below(path) if path.is_dir() else [path]
    paths = [file for file in files if file.suffix.lower() == SOUND_SUFFIX]
    if not paths:
        raise ntb.UserError(f"{path} holds no {SOUND_SUFFIX} files.")
    names = [file.relative_to(path if path.is_dir() else path.parent) for file in paths]
    marks = {} if reading.schema else _marks(names, path, name_pattern, not is_forecast)
    remarks = []
    if others := [file for file in files if file.suffix.lower() in _OTHER_SOUNDS]:
        remarks.append(f"{len(others):,} sounds are not WAV and are left out, such as {others[0]}.")
    if "label" in marks and "group" not in marks:
        remarks.append(
            "Nothing says who made each sound, so a speaker may be in both the training and the "
            f"test part, which flatters the score. If the file names say it: {_EXAMPLE}."
        )
    found = replace(
        read_clips(paths, reading),
        ids=[name.as_posix() for name in names],
        groups=marks.get("group"),
        parts=marks.get("split"),
        warnings=remarks,
    )
    if is_forecast:
        return to_forecast(found, reading)
    if "label" not in marks:
        return found
    objective = reading.objective or "classify"
    targets = written_targets(marks["label"], found.places, objective)
    return replace(found, targets=targets, objective=objective)


def _read_wav(path: Path) -> tuple[int, Array]:
    """Return the sample rate, and float32 [steps, channels] in which full scale is 1."""
    from scipy.io import wavfile  # Slow to import.

    with parsing(path), warnings.catch_warnings():
        warnings.simplefilter("ignore", wavfile.WavFileWarning)  # Of chunks with metadata.
        warnings.filterwarnings("error", "Reached EOF prematurely")
        content = io.BytesIO(path.read_bytes())
        try:
            rate, values = wavfile.read(content)
        except Exception as error:
            raise ValueError(
                f"it is cut short, or no WAV file of PCM or float samples ({error})"
            ) from None
    if not (values.size and rate and np.isfinite(values).all()):
        raise ntb.UserError(f"{path} is empty, or holds samples that are not finite. Remove it.")
    clip = values.reshape(len(values), -1).astype(np.float32)
    if values.dtype.kind != "f":
        clip /= 2 ** (8 * values.itemsize - 1)
    return rate, clip - 1 if values.dtype.kind == "u" else clip


def _marks(
    names: Sequence[Path], root: Path, pattern: str, needs_labels: bool
) -> dict[str, list[str]]:
    """Return each file's label, group and split, where the folders or the pattern say."""
    marks = _matches(names, root, pattern) if pattern else {}
    folders = [name.parts[: -1 - pattern.count("/")] for name in names]
    while all(own and own[0] == folders[0][0] for own in folders):
        folders = [own[1:] for own in folders]
    parts = _parts([own[0] if own else "" for own in folders])
    if TRAIN in parts and len(set(parts) - {""}) > 1:
        if "" in parts:
            raise ntb.UserError(
                f"{root / names[parts.index('')]} is outside the folders of the train, valid and "
                "test parts. Move it into one, or away."
            )
        marks["split"], folders = parts, [own[1:] for own in folders]
    if needs_labels and "label" not in marks:
        for name, own in zip(names, folders, strict=True):
            if len(own) != 1:
                raise ntb.UserError(
                    f"Cannot tell the label of {root / name}. Expected a folder for each class, "
                    f"with the files directly in it, or a pattern for their names: {_EXAMPLE}, and "
                    "{label}/{group}/{} reads folders."
                )
        marks["label"] = [own[0] for own in folders]
    return marks


def _parts(folders: Sequence[str]) -> list[str]:
    """Return the part that each folder names, if only that word sets it apart from training's."""
    names = [split_name(folder) for folder in folders]
    base = min((rest.casefold() for rest, part in names if part == TRAIN), default=None)
    return [part if part and rest.casefold() == base else "" for rest, part in names]


def _matches(names: Sequence[Path], root: Path, pattern: str) -> dict[str, list[str]]:
    """Return what each named field of the pattern stands for in each file's name."""
    pieces = re.split(r"\{(label|group|)\}", re.sub(r"(?i)\.wav$", "", pattern))
    texts, fields = pieces[::2], pieces[1::2]
    named = list(filter(None, fields))
    if (
        not 0 < len(named) == len(set(named))
        or "" in texts[1:-1]
        or set("{}") & set("".join(texts))
    ):
        raise ntb.UserError(
            f"name_pattern is {pattern!r}. Expected {{label}} or {{group}} or both, and {{}} for "
            f"anything else, with text between them: {_EXAMPLE}."
        )
    shortest, longest = (
        re.compile(field.join(map(re.escape, texts))) for field in ("([^/]+?)", "([^/]+)")
    )
    marks: dict[str, list[str]] = {field: [] for field in named}
    example = {}
    for name in names:
        text = "/".join(name.with_suffix("").parts[-1 - pattern.count("/") :])
        match, other = shortest.fullmatch(text), longest.fullmatch(text)
        if not (match and other):
            raise ntb.UserError(f"{root / name} does not fit the name_pattern {pattern!r}.")
        own = {field: n for n, field in enumerate(fields, 1) if field}
        example[all(match[n] == other[n] for n in own.values())] = root / name
        for field, n in own.items():
            marks[field].append(match[n])
    if len(example) > 1:
        raise ntb.UserError(
            f"{example[False]} fits the name_pattern {pattern!r} in several ways, as it has more "
            f"parts than {example[True].name}. Rename it, or list the files in a table."
        )
    return marks
