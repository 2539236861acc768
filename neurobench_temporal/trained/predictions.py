"""Predicts the samples of a new file, as a table whose rows can be matched with the file's."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..base.errors import UserError
from ..data.recordings import Recordings
from ..data.schema import Target

PREDICTION = "prediction"
_BETWEEN_LABELS = ";"

Columns = dict[str, NDArray[Any]]
Predictor = Callable[[Tensor, Tensor], Tensor]
"""From padded inputs [T, B, F] and their lengths, predictions in the form of targets."""


def prediction_table(
    found: Recordings, target: Target, predict: Predictor, batch_size: int
) -> pd.DataFrame:
    """Return a row for each prediction, in the order of the file."""
    decided, counts = _in_batches(found, target, predict, batch_size)
    owners = np.repeat(np.arange(len(counts)), counts)
    steps = np.arange(len(owners)) - np.repeat(counts.cumsum() - counts, counts)
    if target.horizon:  # A forecast is made at the last step of its window.
        steps = np.array([len(one) - 1 for one in found.inputs])
    order, theirs, ours = _identifiers(found, target, owners, steps)
    values = _values(decided[order], target)
    repeats = len(values[PREDICTION]) // len(order)
    # A column of the file may have the name of one of ours.
    theirs = {f"{k} (file)" if k in ours or k in values else k: v for k, v in theirs.items()}
    names = {name: np.repeat(own[order], repeats) for name, own in (theirs | ours).items()}
    return pd.DataFrame(names | values)


def _in_batches(
    found: Recordings, target: Target, predict: Predictor, size: int
) -> tuple[NDArray[Any], NDArray[np.int64]]:
    """Return the predictions of one sample after another, and how many each has."""
    pieces = []
    counts: list[int] = []
    for start in range(0, len(found.places), size):
        chosen = range(start, min(start + size, len(found.places)))
        samples = [torch.from_numpy(np.array(found.inputs[n], np.float64)) for n in chosen]
        lengths = torch.tensor([len(sample) for sample in samples])
        try:
            decided = predict(pad_sequence(samples), lengths)
        except UserError as error:
            where = found.places[start + int(lengths.argmax())]
            raise UserError(f"In the batch whose longest sample is {where}: {error}") from None
        if target.per_step:
            decided = decided.transpose(0, 1)[torch.arange(len(decided)) < lengths[:, None]]
        pieces.append(decided.numpy())
        counts += lengths.tolist() if target.per_step else [1] * len(samples)
    return np.concatenate(pieces), np.array(counts)


def _identifiers(
    found: Recordings, target: Target, owners: NDArray[Any], steps: NDArray[Any]
) -> tuple[NDArray[Any], Columns, Columns]:
    """Return the file's order of the predictions, its own columns that name them, and ours."""
    roles, theirs, ours = found.schema.roles, {}, {}
    is_timed = target.per_step or found.starts is not None
    order = np.arange(len(owners))
    if found.rows is not None:
        sizes = np.array([len(own) for own in found.rows])
        within = np.minimum(steps, sizes[owners] - 1)  # One row may hold all steps.
        rows = np.concatenate(list(found.rows))[(sizes.cumsum() - sizes)[owners] + within]
        order = np.argsort(rows, kind="stable")
        for name, cells in found.row_names.items():
            if is_timed or roles.get(name) != "time":
                theirs[name] = cells[rows]
    given = {roles.get(name) for name in theirs}
    ids = np.arange(len(found.places)) if found.ids is None else np.array(found.ids, object)
    if found.schema.sample_rate or not given & {"sample", "time"}:
        ours["file" if found.schema.sample_rate else "sample"] = ids[owners]
    if is_timed and "time" not in given:
        ours["step"] = steps if found.starts is None else np.array(found.starts)[owners] + steps
    return order, theirs, ours


def _values(decided: NDArray[Any], target: Target) -> Columns:
    """Return the predictions, with a row for each real value, and the columns that say which."""
    names = np.array(target.names, object)
    if target.objective == "classify":
        return {PREDICTION: names[decided]}
    if target.objective == "multi-label":
        return {PREDICTION: np.array([_BETWEEN_LABELS.join(names[row]) for row in decided], object)}
    place, columns = np.arange(decided.size) % target.outputs, {}
    if target.horizon:
        columns["ahead"] = place // len(names) + 1
    if len(names) > 1:
        columns["target"] = names[place % len(names)]
    return columns | {PREDICTION: decided.ravel()}
