"""What a reader is asked for, and what it hands to the data pipeline."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .schema import ObjectiveName, Schema


@dataclass(frozen=True)
class Reading:
    """The user's instructions for reading a file. What is left empty, the reader must settle."""

    objective: ObjectiveName | None = None
    label_column: tuple[str, ...] = ()
    input_columns: tuple[str, ...] = ()
    sample_columns: tuple[str, ...] = ()
    time_column: str = ""
    group_column: str = ""
    windowed: bool = False
    """Whether recordings will be cut into windows, so that a table needs no sample column."""
    schema: Schema | None = None
    """To predict: the training file's schema, which the file must fit. Labels may be missing."""


class Joined(Sequence[NDArray[Any]]):
    """A sequence of arrays with these `lengths`, which lie one after another in `values`.

    As the inputs or targets of `Recordings`, it is used without a copy or a loop over its arrays.
    """

    def __init__(self, values: NDArray[Any], lengths: NDArray[np.int64]) -> None:
        self.values, self.lengths, self._stops = values, lengths, np.cumsum(lengths)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[n] for n in range(len(self))[index]]
        return self.values[self._stops[index] - self.lengths[index] : self._stops[index]]

    def __iter__(self) -> Iterator[NDArray[Any]]:
        return (self.values[a:b] for a, b in pairwise([0, *self._stops.tolist()]))


@dataclass(frozen=True)
class Recordings:
    """A file's sequences in its own units, before splitting, windowing and scaling.

    Every sequence field has one entry for each recording.
    """

    inputs: Sequence[NDArray[Any]]
    """Each [steps, channels], finite and without padding. The sequence may read them lazily."""
    targets: Sequence[NDArray[Any]] | None
    """Each [columns], or [steps, columns] if `per_step`; None if the file has no labels.

    Classes are strings as written, and "" at an unlabelled step. All else is floats, with NaN
    there. A forecast's are the predicted columns at each step, which the pipeline shifts.
    """
    schema: Schema
    places: Sequence[str]
    """Where each is, for messages, such as "a.csv, line 3"."""
    objective: ObjectiveName = "classify"
    target_names: tuple[str, ...] = ("label",)
    """The name of each column of the targets."""
    per_step: bool = False
    ids: Sequence[str] | None = None
    """What the file calls each recording."""
    groups: Sequence[str] | None = None
    """Who or what each comes from. A group is never on two sides of a split that we draw."""
    parts: Sequence[str] | None = None
    """Each one's split, train, valid or test, where the file says."""
    class_names: Mapping[str, str] = field(default_factory=dict)
    """The names that a file gives to numbered classes, which keep the order of their numbers."""
    is_spikes: bool = False
    """Whether the inputs are counts of spikes, which are never scaled."""
    warnings: Sequence[str] = ()
    """What the user must be told, such as how many spikes the bins leave out."""
    sources: Sequence[Path] = ()
    """Further files that were read, such as those that a table lists."""
    starts: Sequence[int] | None = None
    """From `PathTask.read`, for windows: the step of its recording where each starts."""
    rows: Sequence[NDArray[Any]] | None = None
    """To predict from a table: the row of each step, or the one row of all. They count from 0."""
    row_names: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    """With `rows`: the cells of the columns that identify a row, such as its sample and time."""
