"""What encoders measure on the training samples."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

_DEVIATIONS_IN_RANGE = 3


class Statistics(NamedTuple):
    """Of each channel, over all steps of all samples."""

    mean: Tensor
    deviation: Tensor
    low: Tensor
    high: Tensor

    @classmethod
    def of(cls, sequences: Iterable[Tensor]) -> "Statistics":
        """Measure sequences [T, channels], one at a time."""
        count, total, squares = 0, torch.tensor(0.0), torch.tensor(0.0)
        low, high = torch.tensor(torch.inf), torch.tensor(-torch.inf)
        for x in map(Tensor.double, sequences):
            count, total, squares = count + len(x), total + x.sum(0), squares + x.square().sum(0)
            low, high = low.minimum(x.amin(0)), high.maximum(x.amax(0))
        mean = total / count
        deviation = (squares / count - mean.square()).clamp(min=0).sqrt() * (high > low)
        return cls(mean, deviation, low, high)

    def usual_range(self) -> tuple[Tensor, Tensor]:
        """The low end and the width of each channel's range, without outliers."""
        reach = _DEVIATIONS_IN_RANGE * self.deviation
        low, high = self.low.maximum(self.mean - reach), self.high.minimum(self.mean + reach)
        return low, (high - low).where(high > low, 1)
