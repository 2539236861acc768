"""A split that reads its samples a batch at a time."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..data.batches import Batch, Split
from .cache import CachedSamples
from .samples import PICTURE_AXES, Samples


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
    content_digest: str
    class_of: Mapping[Any, int]
    transform: Callable[[Tensor], Tensor]
    steps: int
    """The number of steps for which a still picture is repeated."""

    def __len__(self) -> int:
        return len(self.samples)

    def digest(self) -> str:
        return self.content_digest

    def batches(self, size: int, shuffle: torch.Generator | None = None) -> Iterator[Batch]:
        count = len(self)
        order = torch.arange(count) if shuffle is None else torch.randperm(count, generator=shuffle)
        # Drawn from the shuffling generator, so that every method sees the same augmentations.
        seed = 0 if shuffle is None else int(torch.randint(2**31, (), generator=shuffle))
        for number, positions in enumerate(order.split(size)):
            with seeded(seed + number):
                batch = self._batch(positions.tolist())
            yield batch

    def _batch(self, positions: list[int]) -> Batch:
        arrays, labels = zip(*(self.samples[n] for n in positions), strict=True)
        inputs = [self.transform(torch.from_numpy(array)) for array in arrays]
        if isinstance(labels[0], list):
            targets = pad_sequence([torch.tensor([self.class_of[k] for k in s]) for s in labels])
        else:
            targets = torch.tensor([self.class_of[label] for label in labels])
        if inputs[0].dim() == PICTURE_AXES:
            return Batch(torch.stack(inputs).flatten(1).expand(self.steps, -1, -1), targets)
        lengths = torch.tensor([len(sequence) for sequence in inputs])
        if (lengths == lengths[0]).all():
            return Batch(torch.stack(inputs, 1).flatten(2), targets)
        return Batch(pad_sequence(inputs).flatten(2), targets, lengths)
