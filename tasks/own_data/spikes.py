"""A user's HDF5 files of spikes, as frames that are read from disk on access."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import neurobench_temporal as ntb

from ..spike_files import LABELS, TIMES, UNITS, Extent, SpikeFile
from .array_targets import as_words
from .layout import TRAIN
from .samples import Array, refuse_options, written_targets

STEPS = 100
_SPEAKERS, _CLASS_NAMES = "extra/speaker", "extra/keys"
_FRAME_BYTES = 12
_CLOCK_RATIO = 100
"""Times that begin this many sample lengths after 0 are read off a clock."""
_FAR = 5
"""A window this many times longer than its spikes need is mostly empty."""
Sample = tuple[SpikeFile, int]


@dataclass(frozen=True)
class _Frames(Sequence[Array]):
    samples: Sequence[Sample]
    steps: int
    window: Extent

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: Any) -> Any:
        file, n = self.samples[index]
        return file.frames(n, self.steps, self.window).astype(np.float32)


@dataclass(frozen=True)
class _Span:
    """The times of one sample's spikes."""

    place: str
    first: float
    bulk: float
    """The time by which nearly all have come."""
    last: float
    count: int
    units: int


def read_spikes(
    files: Path | Mapping[str, Path],
    reading: ntb.Reading,
    steps: int | None = None,
    duration: float | None = None,
    time_origin: str = "auto",
) -> ntb.Recordings:
    """Read a spike file, or the files of several parts, which then share their bins and units."""
    paths = {TRAIN: files} if isinstance(files, Path) else files
    opened = {part: SpikeFile(path, not reading.schema) for part, path in paths.items()}
    first = next(iter(opened.values()))
    refuse_options(reading, first.path, besides=["group_column"])
    samples = [(file, n) for file in opened.values() for n in range(len(file))]
    places = [f"{file.path}, sample {n}" for file, n in samples]
    spans = [span for span in map(_span, samples, places) if span]
    if reading.schema:
        stored = reading.schema.layout
        if "duration" not in stored:
            raise ntb.UserError(f"{first.path} holds spikes, and the model was not trained on any.")
        steps = stored["steps"]
        window = Extent(len(reading.schema.channels), stored["duration"], stored["start"])
    elif spans:
        window = _window(spans, duration, time_origin)
    else:
        raise ntb.UserError(f"{first.path} has no spike to train on.")
    steps = steps or STEPS
    ntb.require_memory(
        _FRAME_BYTES * steps * window.units,
        f"A sample of {steps:,} steps and {window.units:,} units",
        "Number the units from 0 without gaps, or lower steps.",
    )
    group = reading.group_column or _SPEAKERS
    groups = _groups(
        list(opened.values()), group, bool(reading.group_column and not reading.schema)
    )
    roles = dict.fromkeys(first.arrays, "ignored") | {TIMES: "time", UNITS: "input"}
    roles |= {name: "label" for name in (LABELS, _CLASS_NAMES) if name in roles}
    roles |= {group: "group"} if groups else {}
    origin = "each sample's first spike" if window.start is None else f"{window.start:g}"
    schema = ntb.Schema(
        tuple(f"unit_{n}" for n in range(window.units)),
        roles,
        {TIMES: f"{steps:,} bins cover {window.duration:g} from {origin}"},
        layout={"steps": steps, "duration": window.duration, "start": window.start},
    )
    parts = [part for part, file in opened.items() for _ in range(len(file))]
    found = ntb.Recordings(
        _Frames(samples, steps, window),
        None,
        schema,
        places,
        groups=groups,
        parts=parts if len(opened) > 1 else None,
        is_spikes=True,
        warnings=_dropped(samples, sum(span.count for span in spans), steps, window),
    )
    if not len(first.labels):
        return found
    objective = reading.objective or "classify"
    labels = [w for file in opened.values() for w in as_words(file.labels, str(file.path)).tolist()]
    names = first.values(_CLASS_NAMES).tolist() if _CLASS_NAMES in first.arrays else []
    return replace(
        found,
        targets=written_targets(labels, places, objective),
        objective=objective,
        class_names={str(n): name for n, name in enumerate(names) if isinstance(name, str)},
    )


def _span(sample: Sample, place: str) -> _Span | None:
    times, units = sample[0].spikes(sample[1])
    if not len(times):
        return None
    first, bulk, last = np.sort(times)[[0, round(0.95 * (len(times) - 1)), -1]].tolist()
    return _Span(place, first, bulk, last, len(times), int(units.max()) + 1)


def _window(spans: Sequence[_Span], duration: float | None, time_origin: str) -> Extent:
    """Return the window, which without `duration` holds every spike."""
    start = _start(spans, duration, time_origin)
    origins = [span.first if start is None else start for span in spans]
    ends = [span.last - origin for span, origin in zip(spans, origins, strict=True)]
    bulks = [span.bulk - origin for span, origin in zip(spans, origins, strict=True)]
    usual = np.quantile(bulks, 0.9, method="lower")
    if not duration and max(ends) > _FAR * usual > 0:
        late = spans[ends.index(max(ends))]
        kept = max(end for end in [usual, *ends] if end <= _FAR * usual)
        raise ntb.UserError(
            f"{late.place} has a spike {max(ends):g} after the start, and nearly "
            f"all others come within {usual:g}, so they would share a few bins. To drop late "
            f"spikes, add --set duration={kept}; to keep them, --set duration={max(ends)}."
        )
    return Extent(max(span.units for span in spans), duration or max(ends) or 1, start)


def _start(spans: Sequence[_Span], duration: float | None, time_origin: str) -> float | None:
    """Return the time at which every sample starts, or None if each starts at its first spike."""
    earliest, latest = min(span.first for span in spans), max(span.last for span in spans)
    longest = max(span.last - span.first for span in spans)
    if time_origin == "first-spike":
        return None
    if time_origin == "auto" and longest:
        if earliest > _CLOCK_RATIO * longest:
            return None
        late = max(spans, key=lambda span: span.first)
        if late.first - earliest > _FAR * longest:
            raise ntb.UserError(
                f"{late.place} starts at {late.first:g} and another at {earliest:g}, though none "
                f"lasts longer than {longest:g}. If they were cut from one long recording, add "
                "--set time_origin=first-spike; if a late start means something, "
                "--set time_origin=shared."
            )
    return 0 if 0 <= earliest <= (duration or _FAR * (latest - earliest)) else earliest


def _dropped(samples: Sequence[Sample], total: int, steps: int, window: Extent) -> list[str]:
    """Bin every sample once, and describe the spikes that the window leaves out."""
    kept = sum(len(file.cells(n, steps, window)) for file, n in samples)
    remark = (
        f"{total - kept:,} of the {total:,} spikes in {samples[0][0].path} lie outside the bins, "
        f"whose duration is {window.duration:g}"
    )
    if total and not kept:
        raise ntb.UserError(f"{remark}. Check the unit and the start of the times.")
    return [f"{remark}, and are dropped."] if kept < total else []


def _groups(files: Sequence[SpikeFile], name: str, is_needed: bool) -> list[str] | None:
    if not (is_needed or any(name in file.arrays for file in files)):
        return None
    groups: list[str] = []
    for file in files:
        own = as_words(file.values(name), str(file.path)).tolist() if name in file.arrays else []
        if len(own) != len(file):
            raise ntb.UserError(
                f"{file.path} needs an array {name!r} with the group of each of its {len(file):,} "
                f"samples. It has {len(own):,}, and the arrays {', '.join(file.arrays)}."
            )
        groups += own
    return groups
