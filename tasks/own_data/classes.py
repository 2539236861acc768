"""Turns written labels into class numbers, and draws stratified samples."""

import unicodedata
from collections import Counter
from collections.abc import Sequence

import numpy as np

import neurobench_temporal as ntb

from .samples import MISSING, number

Indices = np.typing.NDArray[np.int64]
_WORDS_THAT_NAME_CLASSES = {"none", "null", "na"}


def class_key(label: str) -> int | float | str:
    """Normalise a label: 1 equals 1.0 and Walk equals walk, but the letters a and A differ."""
    text = " ".join(unicodedata.normalize("NFKC", label).split())
    if text.isdecimal() and len(text) < 100:
        return int(text)
    value = number(text.replace(",", "."))
    if value is not None and np.isfinite(value):
        return int(value) if value.is_integer() else value
    return text.casefold() if len(text) > 1 else text


def number_classes(labels: Sequence[str], places: Sequence[str]) -> tuple[Indices, tuple[str, ...]]:
    """Return each sample's class, and the class names in order: numbers by size, then words."""
    keys = [class_key(label) for label in labels]
    counts = Counter(keys)
    for key, place in zip(keys, places, strict=True):
        if key in MISSING - _WORDS_THAT_NAME_CLASSES:
            raise ntb.UserError(f"{place}: the label is missing. Add it, or remove the sample.")
    if len(counts) == 1:
        raise ntb.UserError(
            f"{places[0]}: this and all later samples have the label {labels[0]!r}. "
            "A single class leaves nothing to learn: at least two are needed."
        )
    for key, label, place in zip(keys, labels, places, strict=True):
        if counts[key] == 1:
            raise ntb.UserError(
                f"{place}: no other sample has the label {label[:40]!r}, so that class cannot be "
                "both learned and tested. Correct or remove it. If it is no label, name the "
                "right column with --set label_column=..."
            )
    ordered = sorted(counts, key=lambda key: (isinstance(key, str), key))
    spelling = dict(zip(reversed(keys), reversed(labels), strict=True))
    names = tuple(spelling[k].strip() if isinstance(k, str) else str(k) for k in ordered)
    index = {key: n for n, key in enumerate(ordered)}
    return np.array([index[key] for key in keys], np.int64), names


def draw(
    pool: Indices, targets: Indices, count: int, random: np.random.Generator, *, spare: bool = False
) -> tuple[Indices, Indices]:
    """Split `pool` into a stratified sample of up to `count` indices, and the rest.

    `spare` leaves at least one sample of each class in the rest.
    """
    shuffled = random.permutation(pool)
    position = np.empty(len(pool))
    for target in np.unique(targets[pool]):
        members = np.flatnonzero(targets[shuffled] == target)
        position[members] = (np.arange(len(members)) + 0.5) / len(members)
        if spare:
            position[members[-1]] = np.inf
    order = shuffled[np.argsort(position, kind="stable")]
    count = min(count, int(np.isfinite(position).sum()))
    return np.sort(order[:count]), np.sort(order[count:])
