"""The contract of an objective: the loss, the metrics and chance for one kind of target."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from ..base.errors import UserError
from ..data.schema import Target


class Metric(NamedTuple):
    """The name of a score, its direction and its unit."""

    name: str
    higher_is_better: bool
    unit: str = ""
    perfect: float | None = None
    """The score of predictions without error, where it is known."""


@dataclass(frozen=True)
class Objective(ABC):
    """How a network learns one kind of `Target`, and how it is scored.

    Methods take the network's outputs [n, outputs] and their n targets, with steps and samples on
    one axis. Unlabelled targets count for nothing. `loss`, `score` and the weights never wait for
    the device, so a CUDA graph can replay them.
    """

    target: Target
    outputs: int
    """The number of values that the network gives for one prediction."""
    gives_logits: ClassVar[bool] = True
    """Whether a common factor on the outputs changes only the confidence of a prediction."""

    @property
    @abstractmethod
    def metrics(self) -> tuple[Metric, ...]:
        """What `measure` offers. The first is also what `score` and `metric_from` give."""

    @property
    def is_cross_entropy(self) -> bool:
        """Whether `loss` is unweighted cross-entropy, which kernels can compute by themselves."""
        return False

    @abstractmethod
    def loss(self, outputs: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
        """Return the mean loss, weighted by `loss_weights`. It is 0 if nothing is labelled."""

    @abstractmethod
    def labelled(self, targets: Tensor) -> Tensor:
        """Return the share [n] of each target that is known, which is its weight in a score."""

    def loss_weights(self, targets: Tensor) -> Tensor:
        """Return each target's weight [n] in the loss, by which the losses of parts add up."""
        return self.labelled(targets)

    def least_squares(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs [n, outputs] that a regression should fit, and the weight of each."""
        targets = targets.reshape(len(targets), self.outputs).float()
        return targets.nan_to_num(), (~targets.isnan()).float()

    def balanced(self, targets: Tensor) -> "Objective":
        """Return this objective with a loss in which all classes of these targets weigh alike."""
        raise UserError(
            f"class_weights=balanced needs classes, and the objective is {self.target.objective}. "
            "Leave it out."
        )

    @abstractmethod
    def score(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """Return a score [n] for each prediction."""

    def metric_from(self, mean_score: float) -> float:
        """Return the first of `metrics`, given the mean of `score` over a split."""
        return 100 * mean_score

    @abstractmethod
    def decide(self, outputs: Tensor) -> Tensor:
        """Return the predictions that these outputs stand for, in the form of targets."""

    @abstractmethod
    def measure(self, name: str, predictions: Tensor, targets: Tensor) -> float:
        """Return one of `metrics` for a whole split's predictions from `decide`, on the CPU."""

    @abstractmethod
    def best_constants(self, targets: Tensor) -> Mapping[str, Tensor]:
        """Return, for each metric, the one output [outputs] that scores best on these targets."""

    @abstractmethod
    def tally(self, predictions: Tensor, targets: Tensor) -> dict[str, Any]:
        """Count predictions against the truth, as entries of `result.json` for a report to draw."""


def as_tensor_like(values: tuple[float, ...], like: Tensor) -> Tensor:
    """Return constants on the device of `like`. They are copied there once, since a copy waits."""
    return _constant(values, like.device, like.dtype if like.is_floating_point() else torch.float32)


@functools.lru_cache(256)
def _constant(values: tuple[float, ...], device: torch.device, dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):
        return torch.tensor(values, dtype=dtype, device=device)


def known_share(targets: Tensor) -> Tensor:
    """Return the share [n] of each row of float targets that is not NaN."""
    return (~targets.isnan()).reshape(len(targets), -1).float().mean(1)


def known_mean(terms: Tensor, targets: Tensor, dim: int | None = None) -> Tensor:
    """Return the mean of the terms whose target is not NaN, or 0 if there are none."""
    known = ~targets.isnan()
    return terms.where(known, 0).sum(dim) / known.sum(dim).clamp(min=1)
