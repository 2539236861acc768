import re
import zipfile
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import IO, Any, ClassVar, Literal

import numpy as np
from numpy.typing import NDArray

import neurobench_temporal as ntb

from .recordings import in_memory, reading

ACTIVITIES = "ABCDEFGHIJKLMOPQRS"
PEOPLE = 51
_PUBLISHED_TEST_SHARE, _PUBLISHED_SEED = 0.2, 42
_MEMBER = re.compile(r"(?:.*/)?raw/watch/gyro/data_(\d+)_gyro_watch\.txt")
_LEAK = (
    "split=published leaks: every person is in all parts, and neighbouring windows share half "
    "their rows. The score does not tell how the network does on new people."
)


def read_person(file: IO[bytes]) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    """Return a person's rows [n, 3], with each axis standardised, and their classes [n]."""
    import pandas as pd  # Slow to import.

    columns = {"activity": "category", "x": "float64", "y": "float64", "z": "float64"}
    names = ["person", "activity", "time", "x", "y", "z"]
    # Each line ends in a semicolon.
    table = pd.read_csv(file, names=names, usecols=list(columns), dtype=columns, comment=";")
    classes = pd.Index(list(ACTIVITIES)).get_indexer(pd.Index(table.pop("activity")))
    values = table.to_numpy()
    for row in np.flatnonzero((classes < 0) | ~np.isfinite(values).all(1))[:1]:
        raise ValueError(f"row {row + 1} needs an activity of {ACTIVITIES} and three numbers")
    if not len(values) or not values.std(0).all():
        raise ValueError("it holds no movement")
    return ((values - values.mean(0)) / values.std(0)).astype(np.float32), classes.astype(np.int64)


def read_people(archive: Path) -> dict[str, tuple[NDArray[np.float32], NDArray[np.int64]]]:
    """Read the watch's gyroscope from WISDM's archive, in the order of the people's numbers."""
    with reading(archive):
        opened = zipfile.ZipFile(archive)
    people = {}
    with opened:
        for member in filter(None, map(_MEMBER.fullmatch, sorted(opened.namelist()))):
            with reading(archive / member[0]), opened.open(member[0]) as file:
                people[member[1]] = read_person(file)
    if not people:
        raise ntb.UserError(
            f"{archive} holds no file like raw/watch/gyro/data_1600_gyro_watch.txt. "
            "If it holds another wisdm-dataset.zip, put that one in its place."
        )
    return people


class Activities(ntb.DatasetTask):
    """Name one of 18 activities from ten seconds of a watch's gyroscope. You supply the data.

    By default the people of the test and validation parts are not in training.
    """

    name = "har"
    citation = "WISDM: Weiss 2019, as in the Neuromorphic Sequential Arena: Chen et al., IJCAI 2025"
    files = (
        ntb.DataFile(
            "wisdm/wisdm-dataset.zip", "https://archive.ics.uci.edu/dataset/507", manual=True
        ),
    )
    fetched_by_name = True
    classes = len(ACTIVITIES)
    methods: ClassVar[Mapping[str, str]] = {"surrogate": "triangle"}
    training: ClassVar[Mapping[str, Any]] = {
        "epochs": 100,
        "batch_size": 256,
        "lr": 3e-3,
        "schedule": "step",
        "grad_clip": 1.0,
        "hidden": (128, 256, 256),
        "readout": "mean",
    }

    steps: int = ntb.option(200, "Rows of a window; windows overlap by half", ge=2, le=10_000)
    split: Literal["people", "published"] = ntb.option(
        "people", "Hold out whole people, or random windows as the Arena does, which leaks"
    )

    def datasets(self, data_dir: Path) -> ntb.Datasets:
        people = read_people(self.files[0].fetch(data_dir))
        rows, classes = map(np.concatenate, zip(*people.values(), strict=True))
        owners = np.repeat(np.arange(len(people)), [len(own) for own, _ in people.values()])
        # The Arena cuts the joined files, so a person's windows need not start at the first row.
        first = np.arange(0, len(rows) - self.steps + 1, self.steps // 2)
        last = first + self.steps - 1
        first = first[(classes[first] == classes[last]) & (owners[first] == owners[last])]
        if len(first) < len(ACTIVITIES):
            raise ntb.UserError(
                f"Only {len(first)} windows of {self.steps:,} rows have one activity. Lower steps."
            )
        windows = [(rows[start : start + self.steps], classes[start]) for start in first]
        caveat = f"The data folder holds {len(people)} people, and the published set {PEOPLE}."
        caveat = "" if len(people) == PEOPLE else caveat
        if self.split == "people":
            groups = np.array(list(people))[owners[first]].tolist()
            return ntb.Datasets(windows, groups=groups, caveat=caveat)
        from sklearn.model_selection import train_test_split  # Slow to import.

        train, test = train_test_split(
            windows, test_size=_PUBLISHED_TEST_SHARE, random_state=_PUBLISHED_SEED
        )
        return ntb.Datasets(train, test, caveat=caveat)

    def load(self, data_dir: Path) -> ntb.Data:
        data = in_memory(super().load(data_dir))
        leaks = [_LEAK] if self.split == "published" else []
        return replace(data, class_names=tuple(ACTIVITIES), warnings=(*data.warnings, *leaks))


@ntb.hookimpl
def register_tasks(register: ntb.Register) -> None:
    register(Activities)
