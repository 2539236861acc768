"""What data mean: which column had which role, and what is to be predicted.

A run stores both, so that a trained model reads a new file as it read its training file.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

ObjectiveName = Literal["classify", "multi-label", "regress", "forecast"]
Scaling = tuple[tuple[float, ...], tuple[float, ...]]
"""What was subtracted from each column, and what it was then divided by."""

UNLABELLED = -100
"""The class index of a step without a label. Other kinds of target are NaN there."""


@dataclass(frozen=True)
class Target:
    """What a task predicts, which decides the shape of a batch's targets.

    With K names, targets are class indices [B] to classify, floats [B, K] of 0 and 1 for several
    labels, scaled floats [B, K] to regress, and scaled floats [B, horizon × K] to forecast, with
    each future step's K values together. `per_step` puts an axis T in front.
    """

    objective: ObjectiveName
    names: tuple[str, ...]
    """The classes, the labels or the predicted columns, in the order of the outputs."""
    per_step: bool = False
    horizon: int = 0
    """The steps that a forecast looks ahead."""
    scaling: Scaling | None = None
    """Of real-valued targets, for each name."""

    @property
    def outputs(self) -> int:
        """The number of values that the network gives for one prediction."""
        return len(self.names) * max(1, self.horizon)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Target":
        """Rebuild a target from `data.target` in a run's `result.json`."""
        scaling: Any = stored["scaling"] and tuple(map(tuple, stored["scaling"]))
        return cls(**{**stored, "names": tuple(stored["names"]), "scaling": scaling})


@dataclass(frozen=True)
class Schema:
    """How a user's file was read."""

    channels: tuple[str, ...]
    """The name of each input feature, in the order of the file and of the network's input."""
    roles: Mapping[str, str] = field(default_factory=dict)
    """For a table, each column's role: input, label, sample, time, group, split, or ignored."""
    reasons: Mapping[str, str] = field(default_factory=dict)
    """Why a column has its role, where the user did not name it."""
    sample_rate: float | None = None
    """Steps in a second, for sound."""
    layout: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else the reader settled and needs for a new file, as values that JSON can hold."""

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "Schema":
        """Rebuild a schema from `data.schema` in a run's `result.json`."""
        return cls(**{**stored, "channels": tuple(stored["channels"])})
