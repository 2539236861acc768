"""Reads the samples of PyTorch-style data sets once, to check them and to learn what they hold."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..base.errors import UserError
from ..data.schema import UNLABELLED
from .cache import CachedSamples, Entry, Survey
from .classes import number_classes
from .pool import Indices, Pool
from .samples import PICTURE_AXES, Samples


@dataclass(frozen=True)
class Scan:
    """Some samples of one data set."""

    numbers: Indices
    """Their places among the samples of all the task's data sets."""
    samples: Samples
    store: Samples | CachedSamples
    survey: Survey


def step_shape(entry: Entry) -> list[int]:
    return entry.shape if len(entry.shape) == PICTURE_AXES else entry.shape[1:]


def check_shapes(scans: Sequence[Scan]) -> None:
    first = scans[0].survey.entries[0]
    for scan in scans:
        for n, entry in enumerate(scan.survey.entries):
            if len(entry.shape) != len(first.shape) or step_shape(entry) != step_shape(first):
                raise UserError(
                    f"{scan.samples.where(n)} has the shape {entry.shape}, and another has "
                    f"{first.shape}. Samples may differ only in their number of steps."
                )
            if scan.samples.has_values and value_count(entry) != value_count(first):
                raise UserError(
                    f"{scan.samples.where(n)} has {value_count(entry)} targets, and another has "
                    f"{value_count(first)}."
                )


def value_count(entry: Entry) -> int:
    return np.shape(entry.label)[-1]


def classes_of(
    scans: Sequence[Scan], declared: int | None, owner: str
) -> tuple[dict[Any, int], tuple[str, ...]]:
    """Return each label's class, and the classes' names."""
    found: dict[Any, str] = {}
    for scan in scans:
        for n, entry in enumerate(scan.survey.entries):
            for label in _labels(entry).keys() - found.keys():
                found[label] = scan.samples.where(n)
    if declared:
        for label in found:
            if label not in range(declared):
                raise UserError(
                    f"{found[label]} has the label {label!r}, "
                    f"and the {declared} classes count from 0."
                )
        return {n: n for n in range(declared)}, tuple(map(str, range(declared)))
    class_of, names = number_classes(sorted(found, key=str))
    if len(names) < 2:
        raise UserError(f"Every sample of {owner} has the label {next(iter(found), None)!r}.")
    return class_of, names


def pool_of(
    scans: Sequence[Scan],
    counts: Mapping[str, int],
    class_of: Mapping[Any, int],
    names: tuple[str, ...],
    groups: Collection[Any] | None,
) -> Pool:
    """Describe data sets of these sizes. Samples that were not read have no labels or copies."""
    parts = np.repeat(list(counts), list(counts.values()))
    originals, rows = np.arange(len(parts)), []
    first: dict[int, int] = {}
    for scan in scans:
        found = zip(scan.numbers.tolist(), scan.survey.entries, scan.survey.prints, strict=True)
        for number, entry, fingerprint in found:
            originals[number] = first.setdefault(fingerprint, number)
            own = _labels(entry).items() if class_of else ()
            rows += [(number, class_of[label], count) for label, count in own]
    labels = np.array(rows, np.int64).reshape(-1, 3)
    if groups is None:
        return Pool(parts, originals, labels, names)
    written = [str(group.item() if hasattr(group, "item") else group) for group in groups]
    number_of, group_names = number_classes(written)
    numbers = np.full(len(parts), -1)
    numbers[: len(written)] = [number_of[group] for group in written]
    return Pool(parts, originals, labels, names, numbers, group_names)


def _labels(entry: Entry) -> Mapping[Any, int]:
    if isinstance(entry.label, list):
        return {label: n for label, n in Counter(entry.label).items() if label != UNLABELLED}
    return {entry.label: 1}
