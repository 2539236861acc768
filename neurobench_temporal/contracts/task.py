"""The contract of a task."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch import Tensor, nn

from ..base.errors import UserError
from ..data.batches import Data
from ..data.downloads import DataFile
from ..data.schema import Target
from ..plugin.component import Component, option
from .class_objectives import Classes, Labels
from .objective import Metric, Objective
from .value_objectives import Values

_OBJECTIVES = {"classify": Classes, "multi-label": Labels, "regress": Values, "forecast": Values}


class Task(Component, ABC):
    """Base of tasks: data, a loss and a metric. By default, a class a sequence and accuracy.

    For another objective, `load` sets `Data.target`. For a loss or a metric of your own, override
    `loss`, or `score` and `metric_from` together with `metric` and `higher_is_better`.
    """

    kind = "task"
    takes_path: ClassVar[bool] = False
    """True for a `PathTask`, which is asked whether it reads the file in `--task PATH`."""
    metric: str = "accuracy"
    higher_is_better: bool = True
    per_step: bool = False
    """True if each step has a target, which makes them [T, B]. `Data.target` overrides it."""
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
    target_objective: Objective = Classes(Target("classify", ()), 0)
    """The loss and metrics that suit the data's targets, once `adopt` has been called."""
    _has_target = False

    label_smoothing: float = option(0.0, "Share of the target spread over all classes", ge=0, lt=1)

    @classmethod
    def needed_files(cls, data_dir: Path) -> tuple[DataFile, ...]:
        """`files`, or a choice among them for a data set that is published in several forms."""
        return cls.files

    @abstractmethod
    def load(self, data_dir: Path) -> Data:
        """Read or generate the three splits. The result must depend on the options alone."""

    def adopt(self, target: Target | None, outputs: int) -> None:
        """Take the objective of loaded data, from their `target` and `classes`. Runs call this."""
        self._has_target = target is not None
        target = target or Target("classify", (), self.per_step)
        self.target_objective = _OBJECTIVES[target.objective](target, outputs)
        self.per_step = target.per_step
        if self._has_target and not self.defines("score", "metric_from"):
            self.metric, self.higher_is_better, *_ = self.target_objective.metrics[0]
        if target.names and target.outputs != outputs:
            raise UserError(
                f"{self.name} gives Data.classes = {outputs}, and a target of {target.outputs} "
                "values. Set classes to target.outputs."
            )
        if self.label_smoothing and isinstance(self.target_objective, Values):
            raise UserError(
                f"label_smoothing needs classes, and the objective is {target.objective}. "
                "Leave it out."
            )

    def defines(self, *methods: str) -> bool:
        """Whether the task replaces any of these methods, such as "loss", with its own."""
        return any(
            getattr(getattr(self, name), "__func__", None) is not getattr(Task, name)
            for name in methods
        )

    @property
    def follows_objective(self) -> bool:
        """False if the task declares no target, and only its own `loss` and `score` can read it."""
        return self._has_target or not (self.defines("loss") and self.defines("score"))

    def offered_metrics(self) -> dict[str, Metric]:
        """The task's `metric` and those of its objective, by name: the choices of `select_by`."""
        standard = self.target_objective.metrics
        is_standard = self.metric == standard[0].name or not self.defines("score", "metric_from")
        own = standard[0] if is_standard else Metric(self.metric, self.higher_is_better)
        own = own._replace(name=self.metric, higher_is_better=self.higher_is_better)
        others = standard if self.follows_objective else ()
        return {own.name: own} | {m.name: m for m in others if m.name != own.name}

    def encoder(self, data: Data, hidden: tuple[int, ...]) -> nn.Module | None:
        """A module from a batch's inputs to [T, B, its `out_features`], as tokens need."""
        return None

    def decoder(self, data: Data, features: int, encoder: nn.Module | None) -> nn.Linear:
        """The map from the body's output to logits.

        One with a `forward` of its own gets whole sequences, unless it sets `spans_time = False`.
        """
        return nn.Linear(features, data.classes)

    def given_steps(self) -> int | None:
        """How many inputs of a held-out sequence are read; by default all.

        After them, each output is the next input. Training always gets the true inputs.
        """
        return None

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        """The mean loss of logits [n, classes] against n targets."""
        return self.target_objective.loss(logits, targets, self.label_smoothing)

    def score(self, logits: Tensor, targets: Tensor) -> Tensor:
        """Return a score [n] for logits [n, classes]; `metric_from` gets the mean over a split."""
        return self.target_objective.score(logits, targets)

    def metric_from(self, mean_score: float) -> float:
        """The metric, given the mean of `score` over a split."""
        return self.target_objective.metric_from(mean_score)

    def score_sums(
        self, logits: Tensor, targets: Tensor, repeats: Tensor | int = 1
    ) -> tuple[Tensor, Tensor]:
        """Return the sum of `score` over the labelled targets, and their number."""
        weights = repeats * self.target_objective.labelled(targets)
        scores = self.score(logits, targets).reshape(len(targets), -1).sum(1)
        return (scores * weights).where(weights > 0, 0).sum(), weights.sum()
