from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import neurobench_temporal as ntb

from .recordings import size_caveat
from .spike_files import Extent, SpikeFile

UNITS = 700


def _files(name: str, **md5_of_part: str) -> tuple[ntb.DataFile, ...]:
    return tuple(
        ntb.DataFile(
            f"{name}/{name}_{part}.h5.zip",
            f"https://zenkelab.org/datasets/{name}_{part}.h5.zip",
            md5=md5,
            unpacks_to=f"{name}/{name}_{part}.h5",
        )
        for part, md5 in md5_of_part.items()
    )


@dataclass(frozen=True)
class _Frames:
    file: SpikeFile
    steps: int
    duration: float
    channels: int
    binary: bool

    def __len__(self) -> int:
        return len(self.file)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        counts = self.file.frames(index, self.steps, Extent(UNITS, self.duration))
        if self.channels < UNITS:
            counts = counts.reshape(self.steps, self.channels, -1).sum(2)
        return counts > 0 if self.binary else counts, self.file.labels[index]


class Heidelberg(ntb.DatasetTask):
    citation = "Cramer et al., IEEE Transactions on Neural Networks and Learning Systems 2020"
    fixed_splits = True
    fetched_by_name = True
    methods: ClassVar[Mapping[str, str]] = {"architecture": "bn-mlp"}
    training: ClassVar[Mapping[str, Any]] = {
        "epochs": 200,
        "batch_size": 256,
        "lr": 5e-4,
        "hidden": (128,) * 5,
        "readout": "sum",
    }
    published_size: ClassVar[int]

    steps: int = ntb.option(250, "Bins that the duration is cut into", gt=0, le=10_000)
    duration: float = ntb.option(1.0, "Seconds from the start that are read", gt=0, le=10)
    channels: int = ntb.option(UNITS, "Inputs; at 140, each sums five adjacent units", gt=0)
    binary: bool = ntb.option(True, "A bin says whether a unit fired; false says how often")

    def datasets(self, data_dir: Path) -> ntb.Datasets:
        if UNITS % self.channels:
            raise ntb.UserError(
                f"channels = {self.channels} does not divide the {UNITS} units. Use a number that "
                "does, such as 140."
            )
        paths = [file.fetch(data_dir) for file in self.files]
        binning = (self.steps, self.duration, self.channels, self.binary)
        parts = [_Frames(SpikeFile(path), *binning) for path in paths]
        train, test, *valid = parts
        return ntb.Datasets(
            train,
            test,
            valid=valid[0] if valid else None,
            sources=paths,
            caveat=size_caveat(sum(map(len, parts)), self.published_size),
        )


class SpikingDigits(Heidelberg):
    """Name a spoken digit, English or German, from the spikes of a model of the inner ear."""

    name = "shd"
    files = _files(
        "shd", train="f3252aeb598ac776c1b526422d90eecb", test="1503a5064faa34311c398fb0a1ed0a6f"
    )
    classes = 20
    published_size = 10_420


class SpikingCommands(Heidelberg):
    """Name one of 35 spoken words from the spikes of a model of the inner ear."""

    name = "ssc"
    files = _files(
        "ssc",
        train="d102be95e7144fcc0553d1f45ba94170",
        test="a35ff1e9cffdd02a20eb850c17c37748",
        valid="b4eee3516a4a90dd0c71a6ac23a8ae43",
    )
    classes = 35
    published_size = 105_829


@ntb.hookimpl
def register_tasks(register: ntb.Register) -> None:
    register(SpikingDigits)
    register(SpikingCommands)
