"""The objectives of naming one class, and of naming several labels."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..data.schema import UNLABELLED
from .objective import Metric, Objective, as_tensor_like, known_mean, known_share

MOST_AVERAGED_CLASSES = 1000
"""Beyond this, as in a vocabulary, too many classes are rare for a mean over classes."""
MOST_TALLIED_CLASSES = 100


def _percentages(*names: str) -> tuple[Metric, ...]:
    return tuple(Metric(name, True, "%", 100) for name in names)


@dataclass(frozen=True)
class Classes(Objective):
    """One class of several, learned by cross-entropy. Targets may also be probabilities."""

    class_weights: tuple[float, ...] = ()

    @property
    def metrics(self) -> tuple[Metric, ...]:
        if self.outputs > MOST_AVERAGED_CLASSES:
            return _percentages("accuracy")
        return _percentages("accuracy", "balanced_accuracy", "macro_f1")

    @property
    def is_cross_entropy(self) -> bool:
        return not self.class_weights

    def loss(self, outputs: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
        weight = as_tensor_like(self.class_weights, outputs) if self.class_weights else None
        loss = functional.cross_entropy(outputs, targets, weight, label_smoothing=label_smoothing)
        return loss.where((targets != UNLABELLED).any(), 0)

    def labelled(self, targets: Tensor) -> Tensor:
        return (targets != UNLABELLED).reshape(len(targets), -1).all(1).float()

    def loss_weights(self, targets: Tensor) -> Tensor:
        weights = self.labelled(targets)
        if not self.class_weights or targets.is_floating_point():  # As PyTorch's mean has it.
            return weights
        return weights * as_tensor_like(self.class_weights, targets)[targets.clamp(min=0)]

    def least_squares(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        is_index = not targets.is_floating_point()
        shares = (
            functional.one_hot(targets.clamp(min=0).long(), self.outputs) if is_index else targets
        )
        return 2 * shares.float() - 1, self.loss_weights(targets)[:, None].expand_as(shares)

    def balanced(self, targets: Tensor) -> "Classes":
        counts = self._counts(targets)
        weights = counts.sum() / ((counts > 0).sum() * counts)
        return replace(self, class_weights=tuple(weights.where(counts > 0, 1).tolist()))

    def score(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return self.decide(outputs) == _indices(targets)

    def decide(self, outputs: Tensor) -> Tensor:
        return outputs.argmax(-1)

    def measure(self, name: str, predictions: Tensor, targets: Tensor) -> float:
        truth, said = _labelled_pairs(predictions, targets)
        if name == "accuracy":
            return 100 * float((truth == said).double().mean())
        if name == "macro_f1":
            return _macro_f1((truth == n, said == n) for n in torch.cat([truth, said]).unique())
        weights = truth.bincount().double().reciprocal()[truth]  # Each class weighs the same.
        return 100 * float((truth == said).double() @ weights / weights.sum())

    def best_constants(self, targets: Tensor) -> Mapping[str, Tensor]:
        counts = self._counts(targets)
        counts = counts.where(counts > 0, 0.5)  # Keeps the perplexity of an unseen class finite.
        return {metric.name: (counts / counts.sum()).log().float() for metric in self.metrics}

    def tally(self, predictions: Tensor, targets: Tensor) -> dict[str, Any]:
        if (size := self.outputs) > MOST_TALLIED_CLASSES:
            return {}
        truth, said = _labelled_pairs(predictions, targets)
        counts = torch.bincount(truth * size + said, minlength=size**2).view(size, size)
        names = list(self.target.names or map(str, range(size)))
        return {"confusion": {"rows": names, "columns": names, "counts": counts.tolist()}}

    def _counts(self, targets: Tensor) -> Tensor:
        if targets.dim() > 1:
            return targets.double().sum(0)
        return targets[targets != UNLABELLED].long().bincount(minlength=self.outputs).double()


def _macro_f1(pairs: Iterable[tuple[Tensor, Tensor]]) -> float:
    """The mean F1 in percent, given where each class is true and where it is predicted."""
    # F1 is Dice's coefficient. SciPy's imports in a fraction of the time of scikit-learn's.
    from scipy.spatial.distance import dice

    scores = [1 - dice(true.numpy(), said.numpy()) for true, said in pairs if (true | said).any()]
    return 100 * float(sum(scores)) / max(1, len(scores))


def _indices(targets: Tensor) -> Tensor:
    return targets.argmax(-1) if targets.dim() > 1 else targets


def _labelled_pairs(predictions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    truth = _indices(targets).long()
    return truth[truth != UNLABELLED], predictions[truth != UNLABELLED]


@dataclass(frozen=True)
class Labels(Objective):
    """Any number of labels at once, each learned by binary cross-entropy."""

    positive_weights: tuple[float, ...] = ()

    @property
    def metrics(self) -> tuple[Metric, ...]:
        return _percentages("accuracy", "label_accuracy", "macro_f1")

    def loss(self, outputs: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
        weight = as_tensor_like(self.positive_weights, outputs) if self.positive_weights else None
        wanted = targets.nan_to_num().to(outputs.dtype)
        terms = functional.binary_cross_entropy_with_logits(
            outputs,
            wanted * (1 - label_smoothing) + label_smoothing / 2,
            pos_weight=weight,
            reduction="none",
        )
        return known_mean(terms, targets)

    def labelled(self, targets: Tensor) -> Tensor:
        return known_share(targets)

    def least_squares(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        present, weights = super().least_squares(targets)
        if self.positive_weights:
            weights = weights.where(present == 0, as_tensor_like(self.positive_weights, weights))
        return 2 * present - 1, weights

    def balanced(self, targets: Tensor) -> "Labels":
        present, absent = (targets == 1).sum(0), (targets == 0).sum(0)
        weights = (absent / present).where(present * absent > 0, 1)
        return replace(self, positive_weights=tuple(weights.tolist()))

    def score(self, outputs: Tensor, targets: Tensor) -> Tensor:
        return ((self.decide(outputs) == targets) | targets.isnan()).all(1)

    def decide(self, outputs: Tensor) -> Tensor:
        return outputs > 0

    def measure(self, name: str, predictions: Tensor, targets: Tensor) -> float:
        if name == "accuracy":
            weights = self.labelled(targets).double()
            return 100 * float(self.score(predictions, targets).double() @ weights / weights.sum())
        if name == "label_accuracy":
            return 100 * float(known_mean((predictions == targets).double(), targets))
        return _macro_f1(zip((targets == 1).T, (predictions & ~targets.isnan()).T, strict=True))

    def best_constants(self, targets: Tensor) -> Mapping[str, Tensor]:
        rows = targets[self.labelled(targets) > 0].nan_to_num().float()
        sets, counts = rows.unique(dim=0, return_counts=True)
        return {
            "accuracy": sets[counts.argmax()] - 0.5,
            "label_accuracy": known_mean(targets.float(), targets, 0) - 0.5,
            "macro_f1": torch.ones(self.outputs),
        }

    def tally(self, predictions: Tensor, targets: Tensor) -> dict[str, Any]:
        if self.outputs > MOST_TALLIED_CLASSES:
            return {}
        cases = {"found": (1, 1), "missed": (1, 0), "false alarm": (0, 1), "rightly absent": (0, 0)}
        counts = [((targets == t) & (predictions == p)).sum(0) for t, p in cases.values()]
        table = torch.stack(counts, 1).tolist()
        return {"confusion": {"rows": [*self.target.names], "columns": [*cases], "counts": table}}
