import gzip
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

import neurobench_temporal as ntb

SIDE = 28
_IMAGE_HEADER, _LABEL_HEADER = 16, 8
_SHA256 = {
    "train-images-idx3": "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609",
    "train-labels-idx1": "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c",
    "t10k-images-idx3": "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6",
    "t10k-labels-idx1": "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6",
}
MNIST_FILES = tuple(
    ntb.DataFile(
        f"mnist/MNIST/raw/{name}-ubyte.gz",
        f"https://ossci-datasets.s3.amazonaws.com/mnist/{name}-ubyte.gz",
        sha256,
    )
    for name, sha256 in _SHA256.items()
)


@dataclass(frozen=True)
class Digits:
    images: NDArray[np.uint8]
    labels: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        return self.images[index], self.labels[index]


def read_mnist(files: Sequence[ntb.DataFile], data_dir: Path) -> list[Digits]:
    """Return MNIST's training set and test set."""
    contents = [gzip.decompress(file.fetch(data_dir).read_bytes()) for file in files]
    return [
        Digits(
            np.frombuffer(images, np.uint8, offset=_IMAGE_HEADER).reshape(-1, 1, SIDE, SIDE),
            np.frombuffer(labels, np.uint8, offset=_LABEL_HEADER).astype(np.int64),
        )
        for images, labels in (contents[:2], contents[2:])
    ]


class MNIST(ntb.DatasetTask):
    """Name a handwritten digit, whose picture is the input at every step."""

    name = "mnist"
    citation = "MNIST: LeCun, Cortes and Burges"
    fixed_splits = True
    files = MNIST_FILES
    classes = 10
    methods: ClassVar[Mapping[str, str]] = {"architecture": "conv3"}
    training: ClassVar[Mapping[str, Any]] = {
        "epochs": 100,
        "batch_size": 256,
        "lr": 1e-4,
        "schedule": "cosine",
        "hidden": (32, 32, 128),
    }

    steps: int = ntb.option(10, "Steps that a picture is shown", gt=0, le=10_000)

    def datasets(self, data_dir: Path) -> ntb.Datasets:
        return ntb.Datasets(*read_mnist(self.files, data_dir))

    def transform(self, inputs: Tensor, training: bool) -> Tensor:
        return inputs / 255


@ntb.hookimpl
def register_tasks(register: ntb.Register) -> None:
    register(MNIST)
