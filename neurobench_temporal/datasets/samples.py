"""Reads the items of a PyTorch-style data set as arrays and labels."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from ..base.errors import UserError
from .events import bin_events, tallied

PICTURE_AXES = 3
_MOST_CHANNELS = 4


class Sample(NamedTuple):
    inputs: NDArray[np.float32]
    """A picture [C, H, W], or a sequence [T, F] or [T, C, H, W]."""
    label: Any
    """A whole number or a word, or a list of real values. On a per-step task, a list of those."""


@dataclass(frozen=True)
class Samples:
    """The items of a data set at `indices`. Each is read and validated on every access."""

    dataset: Any
    indices: Sequence[int]
    name: str
    steps: int
    per_step: bool
    has_values: bool = False
    """Whether labels are real values and not classes."""
    is_held_out: bool = False
    """Whether they are taken from a training set to be scored, and so must not be augmented."""

    def __len__(self) -> int:
        return len(self.indices)

    @tallied()  # The task reports on the events once, not at every access.
    def __getitem__(self, position: int) -> Sample:
        item = self.dataset[self.indices[position]]
        try:
            if not isinstance(item, tuple | list) or len(item) < 2:
                raise UserError(f"Expected (inputs, label), found a {type(item).__name__}.")
            inputs = self._inputs(item[0])
            return Sample(inputs, self._label(item[1], len(inputs)))
        except (TypeError, ValueError) as error:
            raise UserError(f"{self.where(position)}: {error}") from None

    def require_repeatable(self, position: int, inputs: NDArray[np.float32]) -> None:
        if not np.array_equal(self[position].inputs, inputs):
            raise UserError(
                f"{self.where(position)} differs each time it is read, so held-out samples would "
                "be augmented. Move the augmentation to the task's `transform`, or give the same "
                "samples without it: ntb.Datasets(train, test, unaugmented=...)."
            )

    def where(self, position: int) -> str:
        return f"{self.name}, sample {self.indices[position]}"

    def _inputs(self, value: Any) -> NDArray[np.float32]:
        if isinstance(value, Image.Image):
            if value.mode.startswith(("I", "F")):  # Converting would clip these at 255.
                raise UserError(f"Expected 8 bits a channel, found {value.mode}. Pass a tensor.")
            picture = np.asarray(value if value.mode == "L" else value.convert("RGB"))
            return (np.atleast_3d(picture).transpose(2, 0, 1) / 255).astype(np.float32)
        array = np.asarray(value)
        if array.dtype.names:
            frames = bin_events(array, _sensor_size(self.dataset), self.steps)
            return frames.reshape(self.steps, -1) if frames.shape[2] == 1 else frames
        if array.dtype.kind not in "biuf" or not 1 <= array.ndim <= 4 or not array.size:
            raise UserError(
                f"Expected a picture, events or numbers with 1 to 4 axes, found {array.dtype} of "
                f"shape {list(array.shape)}."
            )
        is_picture = array.ndim == PICTURE_AXES and min(array.shape[1:]) > 1
        if array.ndim < 4 and not (is_picture and len(array) <= _MOST_CHANNELS):
            if is_picture and array.shape[2] in (1, 3) and array.shape[0] == array.shape[1]:
                raise UserError(
                    f"The shape {list(array.shape)} may be a picture or a sequence. "
                    "Make it [channels, height, width] or [steps, features]."
                )
            array = array.reshape(len(array), -1)
        if array.dtype.kind == "f" and not np.isfinite(array).all():
            raise UserError("The inputs hold a missing or infinite value.")
        # A copy, since a transform may work in place.
        return array.astype(np.float32)

    def _label(self, value: Any, steps: int) -> Any:
        label = np.asarray(value)
        if self.has_values:
            return self._values(label, steps)
        if label.size != (steps if self.per_step else 1):
            expected = f"one for each of {steps} steps" if self.per_step else "one"
            raise UserError(f"Found {label.size} labels, and expected {expected}.")
        if label.dtype.kind in "SU":
            label = label.astype(str)
        elif label.dtype.kind in "biuf" and (label % 1 == 0).all():
            label = label.astype(np.int64)
        else:
            raise UserError(
                f"Expected a whole number or a word as the label, found {value!r}. "
                'For real values, set objective = "regress".'
            )
        return label.ravel().tolist() if self.per_step else label.item()

    def _values(self, label: NDArray[Any], steps: int) -> Any:
        if label.dtype.kind not in "biuf" or not label.size or np.isinf(label).any():
            raise UserError(f"Expected finite numbers or NaN as the target, found {label!r}.")
        if self.per_step and label.shape[:1] != (steps,):
            raise UserError(f"Found targets {list(label.shape)} for {steps} steps.")
        return label.astype(np.float64).reshape((steps, -1) if self.per_step else -1).tolist()


def _sensor_size(dataset: Any) -> Sequence[int]:
    if size := getattr(dataset, "sensor_size", None):
        return size
    if hasattr(dataset, "dataset"):  # PyTorch's Subset and tonic's caches wrap one.
        return _sensor_size(dataset.dataset)
    raise UserError("To bin events, set the data set's sensor_size = (width, height, polarities).")
