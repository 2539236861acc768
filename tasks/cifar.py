import functools
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

import neurobench_temporal as ntb

from .recordings import files_in, reading, size_caveat

SIDE, CUTOUT_SIDE, IMAGES = 32, 16, 60_000
_URL = "https://www.cs.toronto.edu/~kriz"


class _ArrayUnpickler(pickle.Unpickler):
    """Reads CIFAR's pickles, allowing them to build NumPy arrays and to call nothing else."""

    _ALLOWED = frozenset(
        {("numpy", "ndarray"), ("numpy", "dtype"), ("numpy._core.multiarray", "_reconstruct")}
        | {("numpy._core.numeric", "_frombuffer"), ("_codecs", "encode")}
    )

    def find_class(self, module: str, name: str) -> Any:
        module = module.replace("numpy.core.", "numpy._core.")
        if (module, name) not in self._ALLOWED:
            raise pickle.UnpicklingError(f"it would call {module}.{name}, as no CIFAR file does")
        return super().find_class(module, name)


class Cifar(ntb.DatasetTask):
    citation = "Krizhevsky, Learning Multiple Layers of Features from Tiny Images, 2009"
    fixed_splits = True
    fetched_by_name = True
    methods: ClassVar[Mapping[str, str]] = {"architecture": "resnet18"}
    training: ClassVar[Mapping[str, Any]] = {
        "epochs": 200,
        "batch_size": 128,
        "optimizer": "sgd",
        "momentum": 0.9,
        "lr": 0.1,
        "schedule": "cosine",
        "weight_decay": 5e-5,
        "hidden": (64, 128, 256, 512),
    }
    patterns: ClassVar[tuple[str, str]]
    """The names of the training files and of the test files."""
    label_key: ClassVar[str]
    mean: ClassVar[Tensor]
    deviation: ClassVar[Tensor]

    steps: int = ntb.option(4, "Steps that a picture is shown", gt=0, le=10_000)
    augment: bool = ntb.option(True, "Crop, flip, AutoAugment and Cutout in training")

    def datasets(self, data_dir: Path) -> ntb.Datasets:
        if self.augment:
            _augmentation()  # Report a missing extra before the download starts.
        folder = self.files[0].fetch(data_dir)
        train, test = (
            [item for path in files_in(folder, pattern) for item in self._read(path)]
            for pattern in self.patterns
        )
        return ntb.Datasets(train, test, caveat=size_caveat(len(train) + len(test), IMAGES))

    def _read(self, path: Path) -> list[tuple[Any, int]]:
        with reading(path), path.open("rb") as file:
            content = _ArrayUnpickler(file, encoding="latin1").load()
            batch = {k.decode() if isinstance(k, bytes) else k: v for k, v in content.items()}
            if not {"data", self.label_key} <= batch.keys():
                raise ValueError(f"expected data and {self.label_key}, found {list(batch)}")
            images = np.reshape(batch["data"], (-1, 3, SIDE, SIDE))
            return list(zip(images, batch[self.label_key], strict=True))

    def transform(self, inputs: Tensor, training: bool) -> Tensor:
        if training and self.augment:
            inputs = _augmentation()(inputs.byte())
            # Cutout's hole may hang over the edge, which torchvision's RandomErasing does not do.
            top, left = (torch.randint(SIDE, (2,)) - CUTOUT_SIDE // 2).tolist()
            inputs[:, max(0, top) : top + CUTOUT_SIDE, max(0, left) : left + CUTOUT_SIDE] = 0
        return (inputs / 255 - self.mean[:, None, None]) / self.deviation[:, None, None]


@functools.cache
def _augmentation() -> Any:
    v2 = ntb.import_extra("torchvision.transforms.v2", "vision")
    policy = v2.AutoAugment(v2.AutoAugmentPolicy.CIFAR10)
    return v2.Compose([v2.RandomCrop(SIDE, padding=4), v2.RandomHorizontalFlip(), policy])


class Cifar10(Cifar):
    """Name one of 10 objects in a small photograph, which is the input at every step."""

    name = "cifar10"
    classes = 10
    files = (
        ntb.DataFile(
            "cifar10/cifar-10-python.tar.gz",
            f"{_URL}/cifar-10-python.tar.gz",
            md5="c58f30108f718f92721af3b95e74349a",
            unpacks_to="cifar10/cifar-10-batches-py",
        ),
    )
    patterns, label_key = ("data_batch_[1-5]", "test_batch"), "labels"
    mean = torch.tensor([0.4914, 0.4822, 0.4465])
    deviation = torch.tensor([0.2023, 0.1994, 0.2010])


class Cifar100(Cifar):
    """Name one of 100 objects in a small photograph, which is the input at every step."""

    name = "cifar100"
    classes = 100
    files = (
        ntb.DataFile(
            "cifar100/cifar-100-python.tar.gz",
            f"{_URL}/cifar-100-python.tar.gz",
            md5="eb9058c3a382ffc7106e4002c42a8d85",
            unpacks_to="cifar100/cifar-100-python",
        ),
    )
    training: ClassVar[Mapping[str, Any]] = {**Cifar.training, "weight_decay": 5e-4}
    patterns, label_key = ("train", "test"), "fine_labels"
    mean = torch.tensor([0.5071, 0.4867, 0.4408])
    deviation = torch.tensor([0.2675, 0.2565, 0.2761])


@ntb.hookimpl
def register_tasks(register: ntb.Register) -> None:
    register(Cifar10)
    register(Cifar100)
