"""A component under check, and small networks that hold it."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from ..base.errors import Incompatible
from ..base.files import PathLike
from ..contracts.task import Task
from ..data.batches import Data, TensorSplit
from ..data.schema import Schema
from ..plugin.component import option
from ..plugin.registry import Claim
from ..runs.config.grid import expand
from ..runs.train.runner import prepare
from ..runs.train.training import Trainer

_FRAME, _FEATURES, _CLASSES = (2, 32, 32), 6, 3
_SAMPLE_RATE = 8000


class Noise(Task):
    """Random inputs, with a random target at every step."""

    name = "noise-for-checks"
    per_step = True

    steps: int = option(24, "Sequence length", gt=1)
    samples: int = option(8, "In each split", gt=1)
    pictures: bool = option(False, "Whether a step is a picture")

    def load(self, data_dir: Path) -> Data:
        features = torch.Size(_FRAME).numel() if self.pictures else _FEATURES
        # Strong, so that every layer of an untrained network fires.
        inputs = 4 * torch.randn(self.samples, self.steps, features)
        split = TensorSplit(inputs, torch.randint(_CLASSES, (self.samples, self.steps)))
        frame = _FRAME if self.pictures else None
        schema = Schema(tuple(map(str, range(features))), sample_rate=_SAMPLE_RATE)
        return Data(split, split, split, features, _CLASSES, self.steps, frame, schema=schema)


class LabelledNoise(Noise):
    """Random inputs, with one random label for each sequence."""

    name = "labelled-noise-for-checks"
    per_step = False

    def load(self, data_dir: Path) -> Data:
        data = super().load(data_dir)
        assert isinstance(data.train, TensorSplit)
        split = TensorSplit(data.train.inputs, data.train.targets[:, 0])
        return replace(data, train=split, valid=split, test=split)


@dataclass(frozen=True, eq=False)
class Subject:
    """A component under check, with the user's settings for it."""

    component: Any
    settings: Mapping[str, Any]
    data_dir: PathLike | None

    def trainer(
        self, task: type[Task] = LabelledNoise, width: int = 16, **settings: Any
    ) -> Trainer:
        """A trainer of a small new network with this method. May raise `Incompatible`."""
        depth = len(getattr(self.component, "training_keys", {}).get("hidden", range(2)))
        values = {"hidden": (width,) * depth, "backend": "torch", "device": "cpu", **settings}
        if self.component.kind == "synapses" and self.component.acts_on == "recurrent":
            values["recurrent"] = True

        def build(**more: Any) -> Trainer:
            grid = expand([task], [self.component], {**values, **more, **self.settings})
            return prepare(grid.cells[0], self.data_dir)

        try:
            return build()
        except Incompatible:
            if self.component.kind != "architecture":
                raise
        return build(pictures=True, steps=6, samples=3, hidden=(8,) * depth)

    @property
    def reference(self) -> Any:
        """What `--task` takes for this task: its class, or the path that it has claimed."""
        return self.component.path if isinstance(self.component, Claim) else self.component

    @functools.cached_property
    def task_trainer(self) -> Trainer:
        """A trainer for this task with its default methods."""
        grid = expand([self.reference], [], {"device": "cpu", **self.settings})
        return prepare(grid.cells[0], self.data_dir)
