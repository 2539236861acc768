"""A split that reads its samples a batch at a time."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..data.batches import Batch, Split
from .cache import CachedSamples
from .samples import PICTURE_AXES, Samples
from .sequences import in_batches, padded


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed the global generators of PyTorch, NumPy and Python, and restore them afterwards."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
        try:
            yield
        finally:
            random.setstate(python_state)
            np.random.set_state(numpy_state)


@dataclass(frozen=True, eq=False)
class StreamedSplit(Split):
    samples: Samples | CachedSamples
    positions: Sequence[int]
    """Which of `samples` belong to this split."""
    content_digest: str
    target_of: Callable[[Any], Tensor]
    per_step: bool
    transform: Callable[[Tensor], Tensor]
    steps: int
    """The number of steps for which a still picture is repeated."""

    def __len__(self) -> int:
        return len(self.positions)

    def digest(self) -> str:
        return self.content_digest

    def batches(self, size: int, shuffle: torch.Generator | None = None) -> Iterator[Batch]:
        order = in_batches(len(self), size, shuffle)
        # Drawn from the shuffling generator, so that every method sees the same augmentations.
        seed = 0 if shuffle is None else int(torch.randint(2**31, (), generator=shuffle))
        for number, positions in enumerate(order):
            with seeded(seed + number):
                batch = self._batch(positions.tolist())
            yield batch

    def _batch(self, positions: list[int]) -> Batch:
        arrays, labels = zip(*(self.samples[self.positions[n]] for n in positions), strict=True)
        inputs = [self.transform(torch.from_numpy(array)) for array in arrays]
        targets = [self.target_of(label) for label in labels]
        if inputs[0].dim() == PICTURE_AXES:
            pictures = torch.stack(inputs).flatten(1).expand(self.steps, -1, -1)
            return Batch(pictures, torch.stack(targets))
        return padded([sequence.flatten(1) for sequence in inputs], targets, self.per_step)
