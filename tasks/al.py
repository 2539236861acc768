from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray

import neurobench_temporal as ntb

FORWARD, LEFT, RIGHT, WAIT = range(4)
"""The commands. The first three are also the input's channels."""
_X_OF_HEADING = np.array([0, 1, 0, -1], np.int8)
_WORKING_BYTES = 12
"""For each command, while a split is generated."""


def final_x(commands: NDArray[np.integer]) -> NDArray[np.int64]:
    """Return where commands [n, T] leave a robot that starts at the origin and faces +y."""
    turns = (commands == RIGHT).astype(np.int8) - (commands == LEFT)
    heading = turns.cumsum(1, dtype=np.int8) & 3  # An overflow keeps the last two bits.
    return (_X_OF_HEADING[heading] * (commands == FORWARD)).sum(1, dtype=np.int64)


class Localization(ntb.Task):
    """Say whether a robot ends to the right of its start, from its commands to move and turn.

    The channels are forward, left and right, and waiting is all zeros. Chance is about 50.7 %.
    """

    name = "al"
    citation = "Neuromorphic Sequential Arena: Chen et al., IJCAI 2025"
    methods: ClassVar[Mapping[str, str]] = {"surrogate": "triangle"}
    training: ClassVar[Mapping[str, Any]] = {
        "epochs": 100,
        "batch_size": 256,
        "lr": 5e-3,
        "schedule": "step",
        "grad_clip": 1.0,
        "hidden": (128, 256, 256),
        "readout": "mean",
    }

    steps: int = ntb.option(400, "Commands in a sequence", ge=2)
    turn_share: float = ntb.option(
        0.1, "Share of commands that turn, left or right alike; the rest wait or move", gt=0, lt=1
    )
    train_size: int = ntb.option(50_000, "Training samples", gt=0)
    valid_size: int = ntb.option(5_000, "Validation samples", gt=0)
    test_size: int = ntb.option(5_000, "Test samples", gt=0)
    data_seed: int = ntb.option(0, "Seed of the data, which the run's seed leaves alone", ge=0)

    def load(self, data_dir: Path) -> ntb.Data:
        sizes = (self.train_size, self.valid_size, self.test_size)
        ntb.require_memory(
            sum(sizes) * self.steps * _WORKING_BYTES,
            f"{sum(sizes):,} samples of {self.steps:,} steps",
            "Lower steps or train_size.",
        )
        # Each split has its own generator, so that `train_size` does not change the test samples.
        streams = np.random.default_rng(self.data_seed).spawn(len(sizes))
        train, valid, test = map(self._generate, sizes, streams)
        return ntb.Data(train, valid, test, features=3, classes=2, steps=self.steps)

    def _generate(self, count: int, random: np.random.Generator) -> ntb.TensorSplit:
        draws = random.random((count, self.steps), np.float32)
        commands = np.zeros(draws.shape, np.uint8)
        for edge in (1 - self.turn_share) / 2, 0.5, (1 + self.turn_share) / 2:
            commands += draws >= edge
        inputs = np.stack([commands == channel for channel in (FORWARD, LEFT, RIGHT)], -1)
        labels = torch.from_numpy(final_x(commands) > 0).long()
        return ntb.TensorSplit(torch.from_numpy(inputs), labels)


@ntb.hookimpl
def register_tasks(register: ntb.Register) -> None:
    register(Localization)
