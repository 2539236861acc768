"""Settles what an array of labels is for: classes, several labels or real values."""

from dataclasses import replace
from typing import Literal

import numpy as np

import neurobench_temporal as ntb

from .samples import Array

_FEW_CLASSES = 10


def as_words(values: Array, where: str) -> Array:
    """Return numbers or text as str, with "" for NaN."""
    if values.dtype.kind not in "biufSU":
        raise ntb.UserError(f"{where}: expected numbers or words, found {values.dtype}.")
    distinct, index = np.unique(values, return_inverse=True)
    if values.dtype.kind == "S":
        distinct = np.char.decode(distinct, "utf-8", "backslashreplace")
    words = ["" if value != value else str(value).strip() for value in distinct]
    if values.dtype.kind == "f":
        words = [word.removesuffix(".0") for word in words]
    return np.array(words)[index].reshape(values.shape)


def is_per_step(labels: Array, reading: ntb.Reading, where: str) -> bool:
    """Say whether the labels' second axis, which is as long as the steps, is time."""
    if labels.ndim == 3 or labels.dtype.kind in "SU":
        return labels.ndim == 3 or labels.shape[1] > 1
    if labels.shape[1] == 1 or reading.objective == "multi-label":
        return False
    if reading.objective == "classify" and not _is_one_hot(labels):
        return True
    if reading.objective is None and _is_whole(labels) and not _is_binary(labels):
        return True
    steps = labels.shape[1]
    raise ntb.UserError(
        f"{where}: the labels have the shape {list(labels.shape)}, and a sample has {steps} steps. "
        f"For a label at each step, add --set label_per=step; for {steps} targets or one-hot "
        "classes of a whole sample, --set label_per=sample."
    )


def to_targets(
    recordings: ntb.Recordings, labels: list[Array], name: str, reading: ntb.Reading
) -> ntb.Recordings:
    """Add targets from array `name`: each recording's `labels`, [columns] or [steps, columns]."""
    schema, where = recordings.schema, recordings.places[0]
    for own, place in zip(labels, recordings.places, strict=True):
        if (own.ndim, own.shape[-1]) != (labels[0].ndim, labels[0].shape[-1]):
            raise ntb.UserError(f"{place} has labels of another shape than those of {where}.")
    per_step = labels[0].ndim == 2
    rows = np.concatenate(labels) if per_step else np.stack(labels)
    has_classes = per_step and rows.dtype.kind == "i" and reading.objective != "regress"
    if has_classes and (rows == ntb.UNLABELLED).any():
        rows = np.where(rows == ntb.UNLABELLED, np.nan, rows)
    objective = reading.objective or (reading.schema and reading.schema.layout.get("objective"))
    objective, reason = (objective, "") if objective else _objective(rows, name, where)
    if objective == "classify":
        rows = as_words(_classes(rows, name, where), where)
    elif rows.dtype.kind not in "biuf" or (objective == "multi-label" and not _is_binary(rows)):
        expected = "numbers" if objective == "regress" else "only 0 and 1"
        raise ntb.UserError(f"{where}: for objective={objective}, {name} must hold {expected}.")
    else:
        rows = rows.astype(np.float64)
    ends = np.cumsum([len(own) for own in labels])
    targets = np.split(rows, ends[:-1]) if per_step else list(rows)
    if objective != "classify":
        for own, place in zip(targets, recordings.places, strict=True):
            if np.isinf(own).any() or (not per_step and np.isnan(own).any()):
                raise ntb.UserError(
                    f"{place}: a target is missing or infinite. Fill it in, or remove the sample."
                )
    columns = rows.shape[1]
    settled = {"objective": objective, "label_per": "step" if per_step else "sample"}
    reasons = {**schema.reasons, name: reason} if reason else schema.reasons
    return replace(
        recordings,
        targets=targets,
        schema=replace(schema, reasons=reasons, layout={**schema.layout, **settled}),
        objective=objective,
        target_names=tuple(f"y_{n}" for n in range(columns)) if columns > 1 else ("y",),
        per_step=per_step,
    )


def _objective(
    rows: Array, name: str, where: str
) -> tuple[Literal["classify", "multi-label", "regress"], str]:
    """Return the only objective that suits the labels, and why."""
    if rows.dtype.kind not in "biuf":
        return "classify", "words are classes"
    if rows.shape[1] > 1 and _is_binary(rows):
        if _is_one_hot(rows):
            return "classify", "each row has a single 1, which marks the class"
        return "multi-label", "rows of 0 and 1 are several labels"
    values, counts = np.unique(_present(rows), return_counts=True)
    if rows.shape[1] == 1 and _is_whole(values):
        return "classify", "whole numbers are classes, unless objective=regress"
    if rows.shape[1] == 1 and len(values) <= _FEW_CLASSES and counts.min() > 1:
        return "classify", "a few repeated numbers are classes, unless objective=regress"
    if not _is_whole(values):
        return "regress", "fractions are real values"
    raise ntb.UserError(
        f"{where}: {name} has {rows.shape[1]} columns of whole numbers. If they are real values, "
        "add --set objective=regress. Classes need a single column."
    )


def _classes(rows: Array, name: str, where: str) -> Array:
    """Return the class in each row, as one column."""
    if rows.shape[1] == 1:
        return rows
    if rows.dtype.kind not in "biuf" or not _is_one_hot(rows):
        raise ntb.UserError(
            f"{where}: {name} has {rows.shape[1]} columns, and is not one-hot. Save one class in "
            "each row, or set objective to multi-label or regress."
        )
    unlabelled, classes = np.isnan(rows).any(1), rows.argmax(1)
    return (np.where(unlabelled, np.nan, classes) if unlabelled.any() else classes)[:, None]


def _present(values: Array) -> Array:
    return values[values == values]


def _is_whole(values: Array) -> bool:
    return values.dtype.kind != "f" or bool((np.floor(own := _present(values)) == own).all())


def _is_binary(values: Array) -> bool:
    return bool(np.isin(_present(values), (0, 1)).all())


def _is_one_hot(rows: Array) -> bool:
    return _is_binary(rows) and bool((_present(rows.sum(1)) == 1).all())
