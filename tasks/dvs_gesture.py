import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

import neurobench_temporal as ntb

from .dvs128 import Dvs128Task, figshare_archive, read_aedat
from .recordings import Recording, Recordings, files_in, reading, size_caveat

GESTURES = 1_464
_COLUMNS = ["class", "startTime_usec", "endTime_usec"]
_PRE_CUT = {
    "ibmGestureTrain": (38022171, "3a8f0d4120a166bac7591f77409cb105"),
    "ibmGestureTest": (38020584, "56070e45dadaa85fff82e0fbfbc06de5"),
}


class DvsGesture(Dvs128Task):
    """Name one of 11 hand and arm gestures from the events of a camera.

    IBM's original files are read if they are there; otherwise tonic's pre-cut copy is fetched.
    """

    name = "dvs-gesture"
    citation = "Amir et al., CVPR 2017"
    files = (
        ntb.DataFile(
            "dvsgesture/DvsGesture.tar.gz",
            "https://ibm.ent.box.com/s/3hiq58ww1pbbjrinh367ykfdf60xsfm8/folder/50167556794",
            md5="8a5c71fb11e24e5ca5b11866ca6c00a1",
            unpacks_to="dvsgesture/DvsGesture",
            manual=True,
        ),
        *(
            figshare_archive(f"dvsgesture/{name}", ".tar.gz", key, md5)
            for name, (key, md5) in _PRE_CUT.items()
        ),
    )
    classes = 11
    training: ClassVar[Mapping[str, Any]] = {
        **Dvs128Task.training,
        "batch_size": 32,
        "dropout": 0.4,
    }

    steps = 20

    @classmethod
    def needed_files(cls, data_dir: Path) -> tuple[ntb.DataFile, ...]:
        original = cls.files[0]
        is_there = any((data_dir / path).exists() for path in (original.path, original.unpacks_to))
        return cls.files[:1] if is_there else cls.files[1:]

    def datasets(self, data_dir: Path) -> ntb.Datasets:
        io = ntb.import_extra("tonic.io", "events")
        folders = [file.fetch(data_dir) for file in self.needed_files(data_dir)]
        return self._original(io, folders[0]) if len(folders) == 1 else self._pre_cut(io, folders)

    def _original(self, io: Any, folder: Path) -> ntb.Datasets:
        # A recording holds a dozen gestures, which are read consecutively, so keep the last one.
        events_of = functools.lru_cache(1)(functools.partial(read_aedat, io))

        def read(gesture: Recording) -> tuple[Any, int]:
            events, (start, end) = events_of(gesture.path), gesture.span or (0, 0)
            return self.frames(events[(events["t"] >= start) & (events["t"] < end)]), gesture.label

        lists = [folder / f"trials_to_{part}.txt" for part in ("train", "test")]
        train, test = map(_listed_gestures, lists)
        paths = {gesture.path for gesture in train + test}
        return ntb.Datasets(
            Recordings(train, read),
            Recordings(test, read),
            sources=[*lists, *paths, *map(_labels_file, paths)],
            caveat=size_caveat(len(train) + len(test), GESTURES),
        )

    def _pre_cut(self, io: Any, folders: list[Path]) -> ntb.Datasets:
        def read(gesture: Recording) -> tuple[Any, int]:
            x, y, p, t = np.load(gesture.path, allow_pickle=False).T
            return self.frames(io.make_structured_array(x, y, t, p)), int(gesture.path.stem)

        train, test = (files_in(folder, "user*/*.npy") for folder in folders)
        return ntb.Datasets(
            *(Recordings(list(map(Recording, paths)), read) for paths in (train, test)),
            sources=train + test,
            caveat="These are tonic's pre-cut gestures, which are fewer than IBM's original ones.",
        )


def _labels_file(recording: Path) -> Path:
    return recording.with_name(f"{recording.stem}_labels.csv")


def _listed_gestures(listing: Path) -> list[Recording]:
    """Return the gestures of the recordings named in `listing`, skipping files that are absent."""
    import pandas  # Slow to import.

    with reading(listing):
        paths = [listing.with_name(name) for name in listing.read_text("utf-8-sig").split()]
    gestures = []
    for path in filter(Path.exists, paths):
        with reading(_labels_file(path)):
            rows = pandas.read_csv(_labels_file(path), usecols=_COLUMNS, dtype=int)[_COLUMNS]
        gestures += [Recording(path, n - 1, (start, end)) for n, start, end in rows.to_numpy()]
    return gestures


@ntb.hookimpl
def register_tasks(register: ntb.Register) -> None:
    register(DvsGesture)
