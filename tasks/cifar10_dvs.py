import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import neurobench_temporal as ntb

from .dvs128 import Dvs128Task, figshare_archive, read_aedat
from .recordings import Recording, Recordings, files_in, size_caveat

RECORDINGS = 10_000
_ARCHIVES = {
    "airplane": (7712788, "0afd5c4bf9ae06af762a77b180354fdd"),
    "automobile": (7712791, "8438dfeba3bc970c94962d995b1b9bdd"),
    "bird": (7712794, "a9c207c91c55b9dc2002dc21c684d785"),
    "cat": (7712812, "52c63c677c2b15fa5146a8daf4d56687"),
    "deer": (7712815, "b6bf21f6c04d21ba4e23fc3e36c8a4a3"),
    "dog": (7712818, "f379ebdf6703d16e0a690782e62639c3"),
    "frog": (7712842, "cad6ed91214b1c7388a5f6ee56d08803"),
    "horse": (7712851, "e7cbbf77bec584ffbf913f00e682782a"),
    "ship": (7712836, "41c7bd7d6b251be82557c6cce9a7d5c9"),
    "truck": (7712839, "89f3922fd147d9aeff89e76a2b0b70a7"),
}


class Cifar10Dvs(Dvs128Task):
    """Name one of 10 objects from the events of a photograph that moves in front of a camera.

    The last tenth of each class is the test set.
    """

    name = "cifar10-dvs"
    citation = "Li et al., Frontiers in Neuroscience 2017"
    files = tuple(
        figshare_archive(f"cifar10dvs/{name}", ".zip", key, md5)
        for name, (key, md5) in _ARCHIVES.items()
    )
    classes = len(_ARCHIVES)
    training: ClassVar[Mapping[str, Any]] = {
        **Dvs128Task.training,
        "batch_size": 64,
        "dropout": 0.3,
    }

    def datasets(self, data_dir: Path) -> ntb.Datasets:
        io = ntb.import_extra("tonic.io", "events")
        train, test = [], []
        for label, file in enumerate(self.files):
            # One file for each name, or a file and its converted copy could be in two splits.
            paths = {path.stem: path for path in files_in(file.fetch(data_dir), "*.aedat*")}
            by_number = sorted(paths, key=lambda stem: (len(stem), stem))
            recordings = [Recording(paths[stem], label) for stem in by_number]
            held_out = math.ceil(len(recordings) / 10)
            train += recordings[:-held_out]
            test += recordings[-held_out:]

        def read(recording: Recording) -> tuple[Any, int]:
            return self.frames(read_aedat(io, recording.path)), recording.label

        return ntb.Datasets(
            Recordings(train, read),
            Recordings(test, read),
            sources=[recording.path for recording in train + test],
            caveat=size_caveat(len(train) + len(test), RECORDINGS),
        )


@ntb.hookimpl
def register_tasks(register: ntb.Register) -> None:
    register(Cifar10Dvs)
