"""Scores with a part of the test split left out, from which a jackknife gets its sampling error."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ..data.batches import Batch, Split
from ..network.network import Network
from ..runs.train.evaluation import metric_and_loss

PARTS = 10


def scores_without_each_part(
    network: Network, test: Split, batch_size: int, metric: str
) -> list[float]:
    """Return the metric on `test` without each of its `PARTS`, which are every tenth sample."""
    size = max(1, batch_size // PARTS) * PARTS
    splits = (_WithoutPart(test, part, network.task.per_step) for part in range(PARTS))
    return [metric_and_loss(network, split, size, None, metric)[0] for split in splits]


@dataclass(frozen=True)
class _WithoutPart(Split):
    split: Split
    part: int
    per_step: bool

    def __len__(self) -> int:
        return len(self.split) - len(range(self.part, len(self.split), PARTS))

    def batches(self, size: int, shuffle: torch.Generator | None = None) -> Iterator[Batch]:
        for inputs, targets, lengths in self.split.batches(size, shuffle):
            if kept := [n for n in range(inputs.shape[1]) if n % PARTS != self.part]:
                targets = targets[:, kept] if self.per_step else targets[kept]
                yield Batch(inputs[:, kept], targets, None if lengths is None else lengths[kept])

    def digest(self) -> str:
        return f"{self.split.digest()} without part {self.part}"
