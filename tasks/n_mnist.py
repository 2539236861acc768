from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import neurobench_temporal as ntb

from .recordings import Recording, Recordings, files_in, size_caveat

SENSOR, WINDOW_MICROSECONDS, RECORDINGS = (34, 34, 2), 300_000, 70_000
_EVENT_BYTES = 5
_URL = "https://data.mendeley.com/public-files/datasets/468j46mzdv/files/{}/file_downloaded"
_ARCHIVES = {
    "Train": ("39c25547-014b-4137-a934-9d29fa53c7a0", "20959b8e626244a1b502305a9e6e2031"),
    "Test": ("05a4d654-7e03-4c15-bdfa-9bb2bcbea494", "69ca8762b2fe404d9b9bad1103e97832"),
}


class NeuromorphicMNIST(ntb.DatasetTask):
    """Name a digit from the events of a camera that moves in front of it."""

    name = "n-mnist"
    citation = "Orchard et al., Frontiers in Neuroscience 2015"
    fixed_splits = True
    files = tuple(
        ntb.DataFile(
            f"nmnist/{part.lower()}.zip", _URL.format(key), md5=md5, unpacks_to=f"nmnist/{part}"
        )
        for part, (key, md5) in _ARCHIVES.items()
    )
    fetched_by_name = True
    classes = 10
    methods: ClassVar[Mapping[str, str]] = {"architecture": "conv7"}
    training: ClassVar[Mapping[str, Any]] = {
        "epochs": 100,
        "batch_size": 16,
        "lr": 1e-4,
        "schedule": "cosine",
        "hidden": (64, 128, 128),
    }

    steps: int = ntb.option(300, "Frames that the first 300 ms are cut into", gt=0, le=3_000)

    def datasets(self, data_dir: Path) -> ntb.Datasets:
        io = ntb.import_extra("tonic.io", "events")

        def read(recording: Recording) -> tuple[Any, int]:
            if (size := recording.path.stat().st_size) % _EVENT_BYTES or not size:
                raise ValueError(f"it has {size:,} bytes, and an event has 5. It may be cut short")
            events = io.read_mnist_file(str(recording.path), io.events_struct)
            events = events[events["t"] < WINDOW_MICROSECONDS]
            frames = ntb.bin_events(events, SENSOR, self.steps, duration=WINDOW_MICROSECONDS)
            return frames, recording.label

        train, test = (files_in(file.fetch(data_dir), "[0-9]/*.bin") for file in self.files)
        return ntb.Datasets(
            *(
                Recordings([Recording(path, int(path.parent.name)) for path in paths], read)
                for paths in (train, test)
            ),
            sources=train + test,
            caveat=size_caveat(len(train) + len(test), RECORDINGS),
        )


@ntb.hookimpl
def register_tasks(register: ntb.Register) -> None:
    register(NeuromorphicMNIST)
