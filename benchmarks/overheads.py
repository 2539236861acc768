"""Measures all but training steps: start-up, memory, reading files, predicting, counting energy."""

import functools
import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from peers import PEERS
from timing import Row, Session, median_milliseconds, trainer_for
from training import Training

import neurobench_temporal as ntb
from neurobench_temporal.energy import estimate_energy
from neurobench_temporal.runs.config.assembly import load_task
from neurobench_temporal.runs.config.grid import expand
from neurobench_temporal.runs.config.settings import Settings
from neurobench_temporal.runs.studies.timing import advance, peak_bytes, training_steps
from neurobench_temporal.runs.train.evaluation import metric_and_loss

_FIRST_STEP = """
import os, sys
from neurobench_temporal.cli import main
main.callback()  # The command's settings, which precede its imports.
from neurobench_temporal.runs.train.progress import Progress
Progress.advance = lambda self: os._exit(0)
main(["run", "--task=binary-adding", "--plugin=tclif", "--set=device=cpu", f"--out={sys.argv[1]}"])
"""
_STEPS, _CHANNELS = 100, 6


def _again(work: Callable[..., object], *arguments: Any) -> Iterator[object]:
    return (work(*arguments) for _ in itertools.count())


def _python(*arguments: str, **environment: str) -> Iterator[object]:
    options = {"env": os.environ | environment, "cwd": Path(__file__).parent, "check": True}
    return _again(
        lambda: subprocess.run([sys.executable, *arguments], capture_output=True, **options)
    )


def help_time(session: Session) -> Iterator[Row]:
    ms = median_milliseconds(
        {"ntb": _python("-m", "neurobench_temporal", "--help")}, session.rounds
    )
    yield Row(ms | {"limit": 300}, "ms")


def first_step(session: Session, *, cached: bool) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as empty:
        cache = {} if cached else {"NTB_CACHE_DIR": empty}
        # An installed package has its bytecode.
        runs = _python("-c", _FIRST_STEP, empty, PYTHONDONTWRITEBYTECODE="", **cache)
        advance(runs, cached)
        yield Row({"ntb": advance(runs, 1), "limit": 4 if cached else 15}, "s", "a new `ntb run`")


def _peak_megabytes(task: str, plugin: str, side: str, settings: dict[str, Any]) -> float:
    trainer = trainer_for(task, [plugin], **settings)
    advance(PEERS[side](trainer).training_steps() if side in PEERS else training_steps(trainer), 2)
    return peak_bytes(trainer.device) / 1e6


def peak_megabytes(task: str, plugin: str, side: str = "ntb", **settings: Any) -> float:
    """Return the peak memory of a new process that trains, its libraries and data included."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_peak_megabytes, task, plugin, side, settings).result()


def memory(session: Session) -> Iterator[Row]:
    settings = {"device": "cpu"} | ({"batch_size": 4} if session.smoke else {})
    peers = [name for name in ("JAX", "compiled step") if name in session.peers] or ["JAX"]
    peaks = {side: peak_megabytes("ps-mnist", "lif", side, **settings) for side in ("ntb", *peers)}
    yield Row(peaks, "MB", f"libraries and data included, with PyTorch {torch.__version__}")


def energy(cell: Training, session: Session) -> Iterator[Row]:
    trainer = cell.trainer(session)
    given = trainer.network, trainer.data.test, trainer.keys.batch_size
    sides = {"ntb": _again(estimate_energy, *given), "scoring": _again(metric_and_loss, *given)}
    note = f"{len(trainer.data.test):,} test samples"
    yield Row(median_milliseconds(sides, session.rounds), "ms", note)


@contextmanager
def _table(samples: int, *, row_each_step: bool = True) -> Iterator[Path]:
    """Write a CSV file of random sequences, with a row for each step or for each sample."""
    random = np.random.default_rng(0)
    values, labels = random.normal(size=(samples, _STEPS, _CHANNELS)), np.arange(samples) % 3
    if row_each_step:
        table = pd.DataFrame(values.reshape(-1, _CHANNELS)).add_prefix("x")
        owners, steps = np.divmod(np.arange(len(table)), _STEPS)
        table = table.assign(sample=owners, step=steps, label=labels[owners])
    else:
        table = pd.DataFrame(values.reshape(samples, -1)).add_prefix("t").assign(label=labels)
    with tempfile.TemporaryDirectory() as folder:
        table.round(5).to_csv(file := Path(folder, "table.csv"), index=False)
        yield file


def _traced_megabytes(work: Iterator[object]) -> float:
    tracemalloc.start()
    try:
        next(work)
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


def _load_anew(file: Path, settings: Settings) -> None:
    file.touch()  # Else the last reading would be reused.
    load_task(settings, None)


def loading(session: Session, *, row_each_step: bool, in_memory: bool = False) -> Iterator[Row]:
    """Read, check, split and scale a table, as a run does, against `pandas.read_csv` alone."""
    with _table(30 if session.smoke else 3000, row_each_step=row_each_step) as file:
        settings, note = expand([file], ["lif"], {}).cells[0], f"{file.stat().st_size / 1e6:.0f} MB"
        sides = {"ntb": _again(_load_anew, file, settings), "pandas": _again(pd.read_csv, file)}
        if not in_memory:
            yield Row(median_milliseconds(sides, session.rounds), "ms", note)
            return
        next(sides["ntb"])  # Imports.
        peaks = {name: _traced_megabytes(work) for name, work in sides.items()}
        yield Row(peaks, "MB", f"{note}; the peak of Python's and NumPy's allocations")


@contextmanager
def _models() -> Iterator[dict[str, Any]]:
    """Train a small recurrent network on a table, and load it on both backends."""
    with _table(30) as file:
        keys = {"epochs": 1, "recurrent": True, "hidden": (128, 128), "device": "cpu"}
        folder = ntb.run(file, ["lif"], out=file.parent, progress=False, **keys).folder
        load = functools.partial(ntb.load_model, folder)
        yield {"ntb": load(), "torch backend": load(backend="torch")}


def _stream(model: Any, rows: torch.Tensor) -> Iterator[torch.Tensor]:
    state = None
    for row in itertools.cycle(rows):
        logits, state = model.step(row, state)
        yield logits


def streaming(session: Session) -> Iterator[Row]:
    rows = torch.randn(_STEPS, 1, _CHANNELS, generator=torch.Generator().manual_seed(0))
    with _models() as models:
        sides = {name: _stream(model, rows) for name, model in models.items()}
        for found, expected, _ in zip(*sides.values(), range(10), strict=False):
            torch.testing.assert_close(found, expected)
        yield Row(median_milliseconds(sides, session.rounds), "ms", "recurrent 128-128, one sample")


def predicting(session: Session) -> Iterator[Row]:
    samples = 30 if session.smoke else 1000
    with _models() as models, _table(samples) as file:
        sides = {name: _again(model.predict, file) for name, model in models.items()}
        found, expected = (next(side)["prediction"] for side in sides.values())
        if (found != expected).mean() > 0.01:  # Rounding flips a spike now and then.
            raise ValueError("The backends predict different classes")
        note = f"a CSV file of {samples:,} samples of {_STEPS} steps, without start-up"
        yield Row(median_milliseconds(sides, session.rounds), "ms", note)
