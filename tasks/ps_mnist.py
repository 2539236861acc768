from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

import neurobench_temporal as ntb

from .mnist import MNIST_FILES, Digits, read_mnist

PIXELS = 784
TRAINING_IMAGES = 60_000
PERMUTATION_SEED = 1234


class PermutedMNIST(ntb.Task):
    """Name a digit from its 784 pixels, given one at a time in a fixed random order.

    The last training images are held out for validation.
    """

    name = "ps-mnist"
    citation = "MNIST: LeCun, Cortes and Burges"
    files = MNIST_FILES
    training: ClassVar[Mapping[str, Any]] = {
        "epochs": 100,
        "batch_size": 256,
        "lr": 5e-3,
        "schedule": "step",
        "hidden": (64, 256, 256),
        "readout": "mean",
    }

    train_size: int | None = ntb.option(None, "Training images; by default all that are left", gt=0)
    valid_size: int = ntb.option(5_000, "Validation images", gt=0, lt=TRAINING_IMAGES)
    test_size: int = ntb.option(10_000, "Test images", gt=0, le=10_000)

    def load(self, data_dir: Path) -> ntb.Data:
        left = TRAINING_IMAGES - self.valid_size
        if (self.train_size or left) > left:
            raise ntb.UserError(
                f"train_size = {self.train_size}, but {left:,} images are left beside the "
                f"{self.valid_size:,} for validation."
            )
        training, test = read_mnist(self.files, data_dir)
        order = np.random.RandomState(PERMUTATION_SEED).permutation(PIXELS)

        def split(digits: Digits, part: slice) -> ntb.TensorSplit:
            pixels = digits.images[part].reshape(-1, PIXELS, 1).take(order, axis=1)
            labels = torch.from_numpy(digits.labels[part])
            return ntb.TensorSplit(torch.from_numpy(pixels), labels, divisor=255)

        return ntb.Data(
            train=split(training, slice(self.train_size or left)),
            valid=split(training, slice(left, None)),
            test=split(test, slice(self.test_size)),
            features=1,
            classes=10,
            steps=PIXELS,
        )


@ntb.hookimpl
def register_tasks(register: ntb.Register) -> None:
    register(PermutedMNIST)
