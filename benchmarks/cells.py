"""The cells of `matrix.py` by group, each with its target."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import overheads
import torch
from floor import above_floor
from timing import Row, Session
from training import Training

import neurobench_temporal as ntb
from neurobench_temporal.plugin.registry import installed

ADDING, MNIST = "binary-adding", "ps-mnist"
JAX = ("JAX", "JAX, one device")
PLAIN, LOOPS = ("torch backend",), ("compiled step", "plain loop")
LIF_PEERS = (*JAX, *LOOPS, "SpikingJelly", "snnTorch")
FEW = {"train_size": 2560, "valid_size": 256, "test_size": 256}
RECURRENT = {"recurrent": True}
NETWORKS = {"feed-forward": {}, "recurrent": RECURRENT}
STEPWISE, DELAYS, DENSE = 5, 10, 2
"""Targets: for stepwise methods, for recurrent delays, and where dense products take the time."""


class Cell(NamedTuple):
    name: str
    measure: Callable[[Session], Iterator[Row]]
    target: float | None
    """The least value of the best other side, divided by ours."""
    new_process: bool = False
    """For large cells. In a heap that other cells have split up, JAX pays for page faults."""


class RandomSpikes(ntb.Task):
    """Random inputs, of which one in 20 fires at a step. By default of the size of SHD."""

    name = "random-spikes"
    training: ClassVar[Mapping[str, Any]] = {"batch_size": 128}

    steps: int = ntb.option(100, "Steps of a sequence")
    frame: tuple[int, ...] = ntb.option((700,), "The channels, or the shape of a picture")

    def load(self, data_dir: Path) -> ntb.Data:
        features, frame = math.prod(self.frame), self.frame if self.frame[1:] else None
        inputs = torch.rand(256, self.steps, features) < 0.05
        split = ntb.TensorSplit(inputs, torch.randint(20, (256,)))
        return ntb.Data(split, split, split, features, classes=20, steps=self.steps, frame=frame)


def _adding(*plugins: str, **settings: Any) -> Training:
    return Training(ADDING, plugins, FEW | {"batch_size": 64} | settings)


def _lif() -> dict[str, Training]:
    # Whole batches only, of 250 and of 256.
    tasks = {ADDING: (12_500, (200, 250)), MNIST: (12_800, (100, 32))}
    return {
        f"{task}, {name}": Training(
            task, ("lif",), FEW | {"train_size": size} | network, LIF_PEERS, training=training
        )
        for task, (size, training) in tasks.items()
        for name, network in NETWORKS.items()
    }


def _headline() -> list[Cell]:
    settings, peers = RECURRENT | {"step_dropout": 0}, (*JAX, *PLAIN)
    ecg = Training("ecg", ("seadlif",), settings, peers, training=(50, 64))
    cells = _lif() | {"ecg, recurrent": ecg}
    return [Cell(name, cell, 6, new_process=True) for name, cell in cells.items()]


def _tasks() -> list[Cell]:
    small = {"batch_size": 64}
    forecast = small | {"window": 96, "horizon": 96, "readout": "last", "readout_decay": 0.8}
    sounds = small | {"name_pattern": "{label}_{group}_{}"}
    cells = {
        "ecg, with dropout": Training("ecg", ("seadlif",), RECURRENT),
        "har": Training("har", ("lif",), small),
        "al, recurrent": Training("al", ("lif",), FEW | RECURRENT | {"batch_size": 32}),
        "mackey-glass, recurrent": Training("mackey-glass", ("lif",), RECURRENT),
        "a forecast of ETTh1": Training(Path("ett/ETTh1.csv"), ("lif",), forecast),
        "WAV files of spoken digits": Training(Path("fsdd/recordings"), ("lif",), sounds),
        "unequal lengths: JapaneseVowels": Training(Path("ucr/JapaneseVowels"), ("lif",), small),
        "700 sparse channels": Training(RandomSpikes, ("lif",)),
        "dropout with one mask": _adding("lif", dropout=0.2),
        "dropout at each step": _adding("lif", step_dropout=0.2),
    }
    return [Cell(name, cell, STEPWISE) for name, cell in cells.items()]


def _neurons() -> list[Cell]:
    return [
        Cell(f"{name}, recurrent", _adding(name, **RECURRENT), STEPWISE)
        if neuron.stepwise
        else Cell(name, replace(_adding(name), peers=PLAIN), DENSE)
        for name, neuron in installed().of_kind("neuron").items()
        if name != "lif"
    ]


def _methods() -> list[Cell]:
    kinds = ("rule", "surrogate", "normalization")
    names = [name for kind in kinds for name in installed().of_kind(kind)]
    return [
        Cell(name, _adding("lif", name, recurrent=name == "eprop"), STEPWISE)
        for name in names
        if name not in ("stbp", "rectangle")  # The defaults, which the headline has.
    ]


def _delays() -> list[Cell]:
    delrec = _adding("lif", "delrec", batch_size=32, **RECURRENT)
    return [
        Cell("delrec", replace(delrec, peers=PLAIN), DELAYS),
        Cell("delrec, against JAX", delrec, None),
        Cell("axonal", _adding("lif", "axonal"), STEPWISE),
    ]


def _widths() -> list[Cell]:
    batches = {16: 64, 64: 64, 256: 64, 1024: 16, 2048: 8}
    return [
        Cell(
            f"{width:,} wide, recurrent",
            _adding("lif", hidden=(width, width), batch_size=batch, steps=50, **RECURRENT),
            STEPWISE,
        )
        for width, batch in batches.items()
    ]


def _own_loop() -> list[Cell]:
    cells = {f"{ADDING}, {name}": _adding("lif", **keys) for name, keys in NETWORKS.items()}
    cells[f"{MNIST}, feed-forward"] = Training(MNIST, ("lif",), FEW | {"batch_size": 32})
    return [Cell(name, replace(cell, own_loop=True), STEPWISE) for name, cell in cells.items()]


def _loops() -> list[Cell]:
    """The stepwise methods again, against what a PyTorch user would write."""
    cells = [cell for cell in (*_neurons(), *_methods()) if cell.target == STEPWISE]
    cells += [cell._replace(name=f"your own loop: {cell.name}") for cell in _own_loop()]
    # Those peers are too plain for a learning rule, or for these methods' signals and states.
    plain_only = {
        *installed().of_kind("rule"),
        "asgl",
        "adlif",
        "bandpass",
        "brf",
        "csilif",
        "silif",
    }
    return [
        Cell(name, replace(cell, peers=PLAIN if plain_only & {*cell.plugins} else LOOPS), target)
        for name, cell, target, _ in cells
    ]


def _convolutions() -> list[Cell]:
    shapes = {
        "conv3": {"frame": (1, 28, 28), "steps": 10, "batch_size": 32},
        "conv7": {"frame": (2, 34, 34), "steps": 10, "batch_size": 2},
        "vgg11": {"frame": (2, 48, 48), "steps": 4, "batch_size": 4},
        "resnet18": {"frame": (3, 32, 32), "steps": 4, "batch_size": 2},
    }
    return [
        Cell(name, Training(RandomSpikes, ("lif", name), shape, ("SpikingJelly nodes",)), DENSE)
        for name, shape in shapes.items()
    ]


def _architectures() -> list[Cell]:
    names = ("dcls-delays", "tcn", "spiking-tcn", "lstm", "gsn", "ssm")
    cells = {
        name: _adding(name, batch_size=8, steps=100 if name == "dcls-delays" else 400)
        for name in (*names, "transformer", "spike-driven-transformer")
    }
    cells |= {f"ptb, {name}": Training("ptb", (name,)) for name in ("lif", "lstm")}
    return [Cell(name, replace(c, peers=("plain PyTorch",)), DENSE) for name, c in cells.items()]


def _rest() -> list[Cell]:
    counted = {
        ADDING: Training(ADDING, ("tclif",)),
        MNIST: Training(MNIST, ("lif",), FEW | {"test_size": 1024}),
        "ecg": Training("ecg", ("seadlif",), RECURRENT),
    }
    by_step = functools.partial(overheads.loading, row_each_step=True)
    by_sample = functools.partial(overheads.loading, row_each_step=False)
    return [
        *(
            Cell(f"counting energy, {name}", functools.partial(overheads.energy, cell), 1 / 2)
            for name, cell in counted.items()
        ),
        Cell("loading a CSV file with a row a step", by_step, 1 / 2),
        Cell("memory for that file", functools.partial(by_step, in_memory=True), 1 / 3),
        Cell("loading a CSV file with a row a sample", by_sample, 1 / 2),
        Cell("model.step", overheads.streaming, None),
        Cell("ntb predict", overheads.predicting, None),
    ]


def _start_up() -> list[Cell]:
    return [
        Cell("ntb --help", overheads.help_time, 1),
        Cell("first step, cached kernels", functools.partial(overheads.first_step, cached=True), 1),
        Cell("first step, compiling", functools.partial(overheads.first_step, cached=False), 1),
    ]


def groups() -> dict[str, list[Cell]]:
    """Return the cells by group, in the order in which they run."""
    return {
        "headline": _headline(),
        "memory": [Cell(f"{MNIST}, feed-forward", overheads.memory, 4)],
        "tasks": _tasks(),
        "rest": _rest(),
        "start-up": _start_up(),
        "own-loop": _own_loop(),
        "widths": _widths(),
        "delays": _delays(),
        "convolutions": _convolutions(),
        "neurons": _neurons(),
        "methods": _methods(),
        "loops": _loops(),
        "architectures": _architectures(),
        "floor": [Cell(k, functools.partial(above_floor, c), None) for k, c in _lif().items()],
    }
