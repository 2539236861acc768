"""A split whose samples have lost the order of their steps."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from .batches import Batch, Split, padding_mask


@dataclass(frozen=True, eq=False)
class ShuffledSteps(Split):
    """Gives each sample's steps in a random order of its own. Padding stays at the end.

    A target at each step moves with its step. Shuffled batches, as in training, draw new orders
    for each seed of their generator; otherwise the orders are fixed.
    """

    split: Split
    per_step: bool

    def __len__(self) -> int:
        return len(self.split)

    def batches(self, size: int, shuffle: torch.Generator | None = None) -> Iterator[Batch]:
        random = torch.Generator().manual_seed(0 if shuffle is None else shuffle.initial_seed() ^ 1)
        for inputs, targets, lengths in self.split.batches(size, shuffle):
            steps, samples = inputs.shape[:2]
            keys = torch.rand(steps, samples, generator=random).to(inputs.device)
            if (mask := padding_mask(lengths, steps)) is not None:
                keys = keys.masked_fill(~mask.to(keys.device), 1)
            taken = keys.argsort(dim=0, stable=True), torch.arange(samples, device=keys.device)
            yield Batch(inputs[taken], targets[taken] if self.per_step else targets, lengths)

    def batch_count(self, size: int) -> int:
        return self.split.batch_count(size)

    def to(self, device: torch.device, room: float) -> "ShuffledSteps":
        return replace(self, split=self.split.to(device, room))

    def digest(self) -> str:
        return hashlib.sha256(f"shuffled {self.split.digest()}".encode()).hexdigest()
