"""The `.ts` files of the UCR and UEA archives."""

from pathlib import Path

import numpy as np

import neurobench_temporal as ntb

from .classes import class_key
from .samples import Floats, Samples, numbers, read_text, without_padding

_UNSUPPORTED = {
    ("timestamps", "true"): "has time stamps. Resample the series to even steps",
    ("targetlabel", "true"): "is for regression, and only classes can be learned",
    ("classlabel", "false"): "has no class labels",
}


def read_ts(path: Path) -> Samples:
    lines = (
        (f"{path}, line {number}", text)
        for number, line in enumerate(read_text(path).split("\n"), 1)
        if (text := line.strip()) and text[0] not in "#%"
    )
    header: dict[str, list[str]] = {}
    for place, text in lines:
        tag, *words = text.lower().split()
        if tag == "@data":
            break
        if tag.startswith("@") and words:
            header[tag[1:]] = words
            if problem := _UNSUPPORTED.get((tag[1:], words[0])):
                raise ntb.UserError(f"{place}: this file {problem}.")
    else:
        raise ntb.UserError(f"{path} has no line @data, which ends the header of a .ts file.")

    declared = header.get("classlabel", [])[1:]
    known = set(map(class_key, declared))
    equal = header.get("equallength") == ["true"]
    series: list[Floats] = []
    labels, places = [], []
    for place, text in lines:
        *channels, label = text.split(":")
        if not channels or (known and class_key(label.lower()) not in known):
            raise ntb.UserError(
                f"{place} ends in {label[-20:]!r}, not in a colon and one of the labels in "
                "@classLabel. Is the file cut short?"
            )
        series.append(_series(channels, place))
        labels.append(label)
        places.append(place)
    if not series:
        raise ntb.UserError(f"{path} has no samples after @data.")
    if equal:
        steps = int(np.median([len(one) for one in series]))
        for one, place in zip(series, places, strict=True):
            if len(one) != steps:
                raise ntb.UserError(
                    f"{place} has {len(one)} values where others have {steps}, and the header "
                    "says @equalLength true. Fill in those that are missing, or change the header."
                )
    return Samples(series, labels, places)


def _series(channels: list[str], place: str) -> Floats:
    values = [numbers(channel.split(","), place) for channel in channels]
    if len(lengths := sorted({len(channel) for channel in values})) > 1:
        raise ntb.UserError(
            f"{place} has channels of {lengths[0]} and of {lengths[-1]} values. "
            "The channels of one sample must be equally long."
        )
    return without_padding(np.stack(values, 1), place)
