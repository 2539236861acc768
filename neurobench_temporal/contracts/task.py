"""The contract of a task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.nn import functional

from ..data.batches import Data
from ..data.downloads import DataFile
from ..plugin.component import Component, option


class Task(Component, ABC):
    """Base of tasks: data, a loss and a metric. By default, a class a sequence and accuracy."""

    kind = "task"
    takes_path: ClassVar[bool] = False
    """True for a `PathTask`, which is asked whether it reads the file in `--task PATH`."""
    metric: ClassVar[str] = "accuracy"
    higher_is_better: ClassVar[bool] = True
    per_step: ClassVar[bool] = False
    """True if each step has a target: targets are then [T, B], not [B]."""
    continuous: ClassVar[bool] = False
    """True if each batch of a per-step task goes on from the state that the last one left."""
    files: ClassVar[tuple[DataFile, ...]] = ()
    """What `ntb data` fetches. `load` gets each with `file.fetch(data_dir)`."""
    fetched_by_name: ClassVar[bool] = False
    """True for large or licensed data, which `ntb data` fetches only if it is given the name."""
    methods: ClassVar[Mapping[str, str]] = {}
    """Default methods by kind, such as `{"architecture": "resnet18"}`."""
    training: ClassVar[Mapping[str, Any]] = {}
    """Defaults for training keys such as `lr`, `hidden` and `readout`."""

    label_smoothing: float = option(0.0, "Share of the target spread over all classes", ge=0, lt=1)

    @classmethod
    def needed_files(cls, data_dir: Path) -> tuple[DataFile, ...]:
        """`files`, or a choice among them for a data set that is published in several forms."""
        return cls.files

    @abstractmethod
    def load(self, data_dir: Path) -> Data:
        """Read or generate the three splits. The result must depend on the options alone."""

    def encoder(self, data: Data, hidden: tuple[int, ...]) -> nn.Module | None:
        """A module from a batch's inputs to [T, B, its `out_features`], as tokens need."""
        return None

    def decoder(self, data: Data, features: int, encoder: nn.Module | None) -> nn.Linear:
        """The map from the body's output to logits.

        One with a `forward` of its own gets whole sequences, unless it sets `spans_time = False`.
        """
        return nn.Linear(features, data.classes)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The mean loss of logits [n, classes] against n targets."""
        return functional.cross_entropy(logits, targets, label_smoothing=self.label_smoothing)

    def score(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return a score [n] for logits [n, classes]; `metric_from` gets the mean over a split."""
        return logits.argmax(-1) == targets

    def metric_from(self, mean_score: float) -> float:
        """The metric, given the mean of `score` over a split."""
        return 100 * mean_score
