"""The groups of configurations that `matrix.py` times."""

import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import torch

import neurobench_temporal as ntb
from neurobench_temporal.plugin.registry import installed

ADDING, MNIST, PTB = "binary-adding", "ps-mnist", "ptb"
BOTH = (False, True)


class SparseChannels(ntb.Task):
    """Random spikes of the size of SHD: 700 channels, of which one in 20 fires at a step."""

    name = "shd-sized"
    training: ClassVar[Mapping[str, Any]] = {"batch_size": 256}

    def load(self, data_dir: Path) -> ntb.Data:
        split = ntb.TensorSplit(torch.rand(512, 100, 700) < 0.05, torch.randint(20, (512,)))
        return ntb.Data(split, split, split, features=700, classes=20, steps=100)


class Cell(NamedTuple):
    task: str
    plugin: str
    recurrent: bool
    settings: Mapping[str, Any] = {}
    own_loop: bool = False
    """Calls the layers one by one, as a user of `ntb.spiking_layer` does."""
    peers: str = "loops"
    """What is timed besides the `torch` backend: "none", the two PyTorch "loops", or "all"."""
    updates: tuple[int, ...] = (0,)


def _methods(kind: str, task: str, peers: str) -> list[Cell]:
    return [
        Cell(task, name, recurrent, peers=peers if getattr(method, "stepwise", True) else "none")
        for name, method in installed().of_kind(kind).items()
        for recurrent in BOTH
    ]


def groups() -> dict[str, list[Cell]]:
    """Return the cells by group. `matrix.py` skips invalid ones, such as a recurrent `spsn`."""
    shapes = [
        {"hidden": (width, width), "batch_size": batch, "steps": 70}
        for width, batch in itertools.product((37, 128, 1100), (1, 20, 256))
    ]
    shapes += [{"batch_size": 20, "steps": 2400}]
    return {
        "lif": [
            Cell(task, "lif", recurrent, peers="all", updates=(0, trained))
            for task, trained in ((ADDING, 200), (MNIST, 100))
            for recurrent in BOTH
        ],
        "neurons": _methods("neuron", ADDING, "loops"),
        "neurons-mnist": _methods("neuron", MNIST, "loops"),
        "methods": [
            cell
            for kind in ("rule", "surrogate", "normalization")
            for cell in _methods(kind, ADDING, "loops")
        ],
        "own-loop": [
            Cell(task, "lif", recurrent, own_loop=True)
            for task in (ADDING, MNIST, SparseChannels.name)
            for recurrent in BOTH
        ],
        "shapes": [
            Cell(ADDING, "lif", recurrent, shape, own_loop, peers="none")
            for shape, recurrent, own_loop in itertools.product(shapes, BOTH, BOTH)
        ],
        "shd-sized": [Cell(SparseChannels.name, "lif", recurrent) for recurrent in BOTH],
        "ptb": _methods("neuron", PTB, "none"),
    }
