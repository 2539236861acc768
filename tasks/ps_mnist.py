import gzip
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

import neurobench_temporal as ntb

PIXELS = 784
TRAINING_IMAGES = 60_000
PERMUTATION_SEED = 1234
_IMAGE_HEADER, _LABEL_HEADER = 16, 8
_SHA256 = {
    "train-images-idx3": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}


class PermutedMNIST(ntb.Task):
    """Name a digit from its 784 pixels, given one at a time in a fixed random order.

    The last training images are held out for validation.
    """

    name = "ps-mnist"
    citation = "MNIST: LeCun, Cortes and Burges"
    files = tuple(
        ntb.DataFile(
            f"mnist/MNIST/raw/{name}-ubyte.gz",
            f"https://ossci-datasets.s3.amazonaws.com/mnist/{name}-ubyte.gz",
            sha256,
        )
        for name, sha256 in _SHA256.items()
    )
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
        contents = [gzip.decompress(file.fetch(data_dir).read_bytes()) for file in self.files]
        order = np.random.RandomState(PERMUTATION_SEED).permutation(PIXELS)

        def split(images: bytes, labels: bytes, part: slice) -> ntb.TensorSplit:
            pixels = np.frombuffer(images, np.uint8, offset=_IMAGE_HEADER).reshape(-1, PIXELS, 1)
            digits = np.frombuffer(labels, np.uint8, offset=_LABEL_HEADER)[part].astype(np.int64)
            inputs = torch.from_numpy(pixels[part].take(order, axis=1))
            return ntb.TensorSplit(inputs, torch.from_numpy(digits), divisor=255)

        return ntb.Data(
            train=split(contents[0], contents[1], slice(self.train_size or left)),
            valid=split(contents[0], contents[1], slice(left, None)),
            test=split(contents[2], contents[3], slice(self.test_size)),
            features=1,
            classes=10,
            steps=PIXELS,
        )


@ntb.hookimpl
def register_tasks(register: ntb.Register) -> None:
    register(PermutedMNIST)
