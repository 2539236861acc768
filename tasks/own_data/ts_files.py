"""The `.ts` files of the UCR, UEA and Monash archives."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

import neurobench_temporal as ntb

from .samples import (
    MISSING,
    Floats,
    channel_names,
    numbers,
    read_text,
    refuse_options,
    to_forecast,
    without_padding,
    written_targets,
)
from .time_stamps import even_series

_COLON_OUTSIDE_BRACKETS = re.compile(r":(?![^()]*\))")
Header = dict[str, list[str]]


def read_ts(path: Path, reading: ntb.Reading, time_step: float | None = None) -> ntb.Recordings:
    """Read a `.ts` file. `time_step` resamples series that have time stamps."""
    is_forecast = reading.objective == "forecast"
    refuse_options(reading, path, besides=["label_column"] if is_forecast else [])
    lines = (
        (f"{path}, line {number}", text)
        for number, line in enumerate(read_text(path).split("\n"), 1)
        if (text := line.strip()) and text[0] not in "#%"
    )
    header = _header(lines, path)
    is_stamped = _says(header, "timestamps")
    rows = {
        place: _COLON_OUTSIDE_BRACKETS.split(text) if is_stamped else text.split(":")
        for place, text in lines
    }
    if not rows:
        raise ntb.UserError(f"{path} has no samples after @data.")
    places, samples = list(rows), list(rows.values())
    labels = _take_labels(samples, places, header, reading)
    if is_stamped:
        series, layout, reason = even_series(samples, places, time_step, reading.schema)
    elif time_step:
        raise ntb.UserError(f"time_step does not apply to {path}, which has no time stamps.")
    else:
        series, layout, reason = list(map(_series, samples, places)), {}, ""
        if _says(header, "equallength"):
            _check_lengths(series, places)
    channels = channel_names(series, places, reading)
    reasons = {"time stamps": reason} if reason else {}
    schema = ntb.Schema(channels, dict.fromkeys(reasons, "time"), reasons, layout=layout)
    found = ntb.Recordings(series, None, schema, places)
    if is_forecast:
        return to_forecast(found, reading)
    if reading.schema and all(label.lower() in MISSING for label in labels):
        return found
    if not labels:
        raise ntb.UserError(
            f"{path} has no labels, as its header says. Add them, or predict its future with "
            "--set objective=forecast."
        )
    objective = reading.objective or ("regress" if _says(header, "targetlabel") else "classify")
    return replace(
        found,
        targets=written_targets(labels, places, objective),
        objective=objective,
        target_names=("target" if objective == "regress" else "label",),
    )


def _header(lines: Iterator[tuple[str, str]], path: Path) -> Header:
    header: Header = {}
    for place, text in lines:
        tag, *words = text.lower().split()
        if tag == "@data" and words:
            raise ntb.UserError(f"{place} goes on after @data. Start the samples on a new line.")
        if tag == "@data":
            return header
        if tag.startswith("@") and words:
            header[tag[1:]] = words
    raise ntb.UserError(f"{path} has no line @data, which ends the header of a .ts file.")


def _says(header: Header, tag: str) -> bool:
    return header.get(tag, [])[:1] == ["true"]


def _take_labels(
    samples: list[list[str]], places: Sequence[str], header: Header, reading: ntb.Reading
) -> list[str]:
    """Remove the label from the end of each sample's fields, if the file has labels."""
    tags = header.keys() & {"classlabel", "targetlabel"}
    if tags and not any(_says(header, tag) for tag in tags):
        return []
    channels = len(reading.schema.channels) if reading.schema else 0
    if all(len(fields) == channels and "," in fields[-1] for fields in samples):
        return []
    known = set(map(ntb.class_key, header.get("classlabel", [])[1:]))
    labels = [fields.pop().strip() for fields in samples]
    for fields, label, place in zip(samples, labels, places, strict=True):
        is_known = ntb.class_key(label.lower()) in known if known else "," not in label
        if not (fields and (is_known or (reading.schema and label.lower() in MISSING))):
            expected = "one of the labels in @classLabel" if known else "a label"
            raise ntb.UserError(
                f"{place} ends in {label[-20:]!r}, not in a colon and {expected}. "
                "Is the file cut short?"
            )
    return labels


def _series(channels: list[str], place: str) -> Floats:
    values = [numbers(channel.split(","), place) for channel in channels]
    if len(lengths := sorted({len(channel) for channel in values})) > 1:
        raise ntb.UserError(
            f"{place} has channels of {lengths[0]} and of {lengths[-1]} values. "
            "The channels of one sample must be equally long."
        )
    return without_padding(np.stack(values, 1), place)


def _check_lengths(series: Sequence[Floats], places: Sequence[str]) -> None:
    steps = int(np.median([len(one) for one in series]))
    for one, place in zip(series, places, strict=True):
        if len(one) != steps:
            raise ntb.UserError(
                f"{place} has {len(one)} values where others have {steps}, and the header "
                "says @equalLength true. Fill in those that are missing, or change the header."
            )
