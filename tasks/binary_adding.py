from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

import neurobench_temporal as ntb

MARKS = 9
CLASSES = MARKS + 1


class BinaryAdding(ntb.Task):
    """Count the ones among nine marked bits of a long sequence.

    Channel 0 holds random bits and channel 1 the marks. Classes are balanced, so chance is 10 %.
    """

    name = "binary-adding"
    citation = "Ma et al., Spiking Neural Networks for Temporal Processing"
    training: ClassVar[Mapping[str, Any]] = {
        "epochs": 50,
        "batch_size": 250,
        "lr": 5e-4,
        "schedule": "step",
        "hidden": (128, 128),
        "readout": "last",
    }

    label_smoothing = 0.2
    steps: int = ntb.option(100, "Sequence length", ge=MARKS)
    train_size: int = ntb.option(50_000, "Training samples", gt=0)
    valid_size: int = ntb.option(2_000, "Validation samples", gt=0)
    test_size: int = ntb.option(2_000, "Test samples", gt=0)
    data_seed: int = ntb.option(0, "Seed of the data, which the run's seed leaves alone", ge=0)

    def load(self, data_dir: Path) -> ntb.Data:
        sizes = (self.train_size, self.valid_size, self.test_size)
        ntb.require_memory(
            sum(sizes) * (2 * self.steps + 16 * MARKS),
            f"{sum(sizes):,} samples of {self.steps:,} steps",
            "Lower steps or train_size.",
        )
        # Each split has its own generator, so that `train_size` does not change the test samples.
        streams = np.random.default_rng(self.data_seed).spawn(len(sizes))
        train, valid, test = map(self._generate, sizes, streams)
        return ntb.Data(train, valid, test, features=2, classes=CLASSES, steps=self.steps)

    def _generate(self, count: int, random: np.random.Generator) -> ntb.TensorSplit:
        labels = random.permutation(np.arange(count) % CLASSES)
        inputs = random.integers(256, size=(count, self.steps, 2), dtype=np.uint8)
        inputs[..., 0] &= 1
        inputs[..., 1] = 0
        samples = np.arange(count)
        # The first `label` marks get a one. Their positions are random, so the ones' are too.
        for mark in range(MARKS):
            position = random.integers(self.steps, size=count)
            taken = samples[inputs[samples, position, 1] == 1]
            while len(taken):
                position[taken] = random.integers(self.steps, size=len(taken))
                taken = taken[inputs[taken, position[taken], 1] == 1]
            inputs[samples, position, 0] = mark < labels
            inputs[samples, position, 1] = 1
        return ntb.TensorSplit(torch.from_numpy(inputs), torch.from_numpy(labels))


@ntb.hookimpl
def register_tasks(register: ntb.Register) -> None:
    register(BinaryAdding)
