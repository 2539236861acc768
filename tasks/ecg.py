from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

import neurobench_temporal as ntb

from .recordings import in_memory

_URL = (
    "https://raw.githubusercontent.com/byin-cwi/Efficient-spiking-networks/"
    "bfd47cff62d26b0812bb2cc24c5f220245443a32/data"
)
_SHA256 = {
    "QTDB_train.mat": "72d1a10c96f1540880447e07256835d66da419c0b34f3dff495731a7928c5bc7",
    "QTDB_test.mat": "916f11e21679a5b61988305bbb7cd1e6df8b34f1ed4a157a7a4e295d400ef232",
}
STORED_STEPS = 1301
"""The last of them is an end marker, which holds -1."""


class Heartbeats(ntb.DatasetTask):
    """Name the phase of the heartbeat at each step, from the rises and falls of two ECG leads.

    Steps that the files leave without a label count as class 0, as in all published scores. Of the
    618 training sequences, `valid_size=31` holds out 5 %, and the default 10 %.
    """

    name = "ecg"
    citation = (
        "QT Database: Laguna et al. 1997, as encoded by Yin, Corradi and Bohté, "
        "Nature Machine Intelligence 2021"
    )
    files = tuple(
        ntb.DataFile(f"qtdb/{name}", f"{_URL}/{name}", sha256) for name, sha256 in _SHA256.items()
    )
    fetched_by_name = True
    fixed_splits = True
    per_step = True
    classes = 6
    training: ClassVar[Mapping[str, Any]] = {
        "epochs": 400,
        "batch_size": 64,
        "lr": 0.01,
        "hidden": (36,),
        "recurrent_last": True,
    }

    steps: int = ntb.option(
        STORED_STEPS - 1, "Steps of a sequence; 1301 adds the end marker", gt=0, le=STORED_STEPS
    )
    first_scored: int = ntb.option(0, "The first step, from 0, in the loss and the score", ge=0)

    def datasets(self, data_dir: Path) -> ntb.Datasets:
        from scipy.io import loadmat  # Slow to import.

        if self.first_scored >= self.steps:
            raise ntb.UserError(
                f"first_scored = {self.first_scored} leaves none of the {self.steps:,} steps to "
                "score. Lower it."
            )
        parts = []
        for file in self.files:
            stored = loadmat(str(file.fetch(data_dir)), variable_names=("x", "y"))
            inputs, labels = stored["x"][:, : self.steps], stored["y"][:, : self.steps].argmax(-1)
            labels[:, : self.first_scored] = ntb.UNLABELLED
            parts.append(list(zip(np.ascontiguousarray(inputs), labels, strict=True)))
        is_cut = self.steps < STORED_STEPS - 1
        return ntb.Datasets(*parts, caveat="The sequences are cut short." if is_cut else "")

    def load(self, data_dir: Path) -> ntb.Data:
        return in_memory(super().load(data_dir))


@ntb.hookimpl
def register_tasks(register: ntb.Register) -> None:
    register(Heartbeats)
