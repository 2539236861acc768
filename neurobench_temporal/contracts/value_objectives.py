"""The objectives of predicting real values, now or ahead."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from ..data.schema import Scaling
from .objective import Metric, Objective, as_tensor_like, known_mean, known_share

MOST_TALLIED_COLUMNS = 8
_BINS = 32


@dataclass(frozen=True)
class Values(Objective):
    """Real values, learned by the squared error of scaled targets and scored in their own units."""

    gives_logits = False

    @property
    def metrics(self) -> tuple[Metric, ...]:
        rmse, mae, *scaled = (
            Metric(name, False, perfect=0) for name in ("rmse", "mae", "scaled_mse", "scaled_mae")
        )
        in_units = rmse, mae, Metric("r2", True, perfect=1)
        return (*in_units, *scaled) if self.target.horizon or self.target.names[1:] else in_units

    @property
    def scaling(self) -> Scaling:
        columns = len(self.target.names)
        return self.target.scaling or ((0.0,) * columns, (1.0,) * columns)

    def loss(self, outputs: Tensor, targets: Tensor, label_smoothing: float) -> Tensor:
        targets = targets.reshape(outputs.shape)
        return known_mean((outputs - targets.nan_to_num()).square(), targets)

    def labelled(self, targets: Tensor) -> Tensor:
        return known_share(targets)

    def score(self, outputs: Tensor, targets: Tensor) -> Tensor:
        # Relative to the largest unit, so that no square leaves the range of a float32.
        scales, targets = self.scaling[1], targets.reshape(outputs.shape)
        largest = max(scales)
        relative = as_tensor_like(tuple(scale / largest for scale in scales), outputs)
        errors = (outputs - targets).unflatten(1, (-1, len(scales))) * relative
        return known_mean(errors.flatten(1).square(), targets, 1)

    def metric_from(self, mean_score: float) -> float:
        return math.sqrt(mean_score) * max(self.scaling[1])

    def decide(self, outputs: Tensor) -> Tensor:
        return outputs

    def measure(self, name: str, predictions: Tensor, targets: Tensor) -> float:
        columns = [*self._columns(predictions, targets, in_units=name in ("rmse", "mae"))]
        if name == "r2":
            from sklearn import metrics  # Slow to import.

            scores = [metrics.r2_score(truth, said) for _, truth, said in columns if len(truth) > 1]
            return float(sum(scores)) / max(1, len(scores))
        power = 1 if name.endswith("mae") else 2
        total = sum((abs(said - truth) ** power).sum() for _, truth, said in columns)
        mean = float(total) / sum(len(truth) for _, truth, _ in columns)
        return math.sqrt(mean) if name == "rmse" else mean

    def best_constants(self, targets: Tensor) -> Mapping[str, Tensor]:
        columns = targets.reshape(-1, len(self.target.names)).double()
        mean, median = (
            centre.nan_to_num().float().repeat(max(1, self.target.horizon))
            for centre in (columns.nanmean(0), columns.nanmedian(0).values)
        )
        return {m.name: median if m.name.endswith("mae") else mean for m in self.metrics}

    def tally(self, predictions: Tensor, targets: Tensor) -> dict[str, Any]:
        grids: list[dict[str, Any]] = []
        for name, truth, said in self._columns(predictions, targets, in_units=True):
            both = np.concatenate([truth, said])
            if len(grids) == MOST_TALLIED_COLUMNS or not np.isfinite(both).all():
                break
            edges = _round_edges(both.min(), both.max())
            counts = np.histogram2d(truth, said, edges)[0].astype(int).tolist()
            grids.append({"name": name, "range": edges[[0, -1]].tolist(), "counts": counts})
        return {"against_truth": grids}

    def _columns(
        self, predictions: Tensor, targets: Tensor, in_units: bool
    ) -> Iterator[tuple[str, NDArray[np.float64], NDArray[np.float64]]]:
        """Yield each labelled column's name, its known targets and their predictions."""
        names = self.target.names
        truths, saids = (values.reshape(-1, len(names)).T for values in (targets, predictions))
        for name, truth, said, *scaling in zip(names, truths, saids, *self.scaling, strict=True):
            shift, scale = scaling if in_units else (0.0, 1.0)
            if (known := ~truth.isnan()).any():
                truth, said = (values[known].double() * scale + shift for values in (truth, said))
                yield name, truth.numpy(), said.numpy()


def _round_edges(low: float, high: float) -> NDArray[Any]:
    """Return the edges of about `_BINS` bins. They are round, so that none is a sample's value."""
    span = max(high - low, 1e-9 * abs(high)) or 1
    width = float(f"{span / _BINS:.0e}")
    return width * np.arange(math.floor(low / width - 0.5), math.ceil(high / width + 0.5) + 1)
