"""Times start-up, and the parts of a run other than its training steps."""

import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable

import click
import torch
from timing import trainer_for

from neurobench_temporal.energy.measurement import Measurement
from neurobench_temporal.runs.train.evaluation import evaluate

_FIRST_STEP = """
import os
from timing import trainer_for
from neurobench_temporal.runs.studies.timing import training_steps
next(training_steps(trainer_for("binary-adding", ["tclif"])))
os._exit(0)
"""


def seconds(work: Callable[[], object], repeat: int = 3) -> float:
    return statistics.median(timeit.repeat(work, number=1, repeat=repeat))


def python(*arguments: str, **environment: str) -> Callable[[], object]:
    options = {"env": os.environ | environment, "cwd": sys.path[0], "stdout": subprocess.DEVNULL}
    return lambda: subprocess.run([sys.executable, *arguments], check=True, **options)


def phases(task: str) -> list[float]:
    trainer = trainer_for(task, ["lif"])
    network, data, batch = trainer.network, trainer.data, trainer.keys.batch_size
    evaluate(network, data.valid, batch)
    return [
        seconds(lambda: trainer_for(task, ["lif"])),
        seconds(lambda: sum(1 for _ in data.train.batches(batch, torch.Generator()))),
        seconds(lambda: evaluate(network, data.test, batch), 1),
        seconds(lambda: Measurement(network, data.test, batch), 1),
    ]


@click.command(help=__doc__)
def main() -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    click.echo(f"ntb --help: {seconds(python('-m', 'neurobench_temporal', '--help'), 5):.2f} s")
    with tempfile.TemporaryDirectory() as empty:
        first_step = python("-c", _FIRST_STEP, NTB_CACHE_DIR=empty)
        click.echo(f"To the first step's end, compiling all: {seconds(first_step, 1):.1f} s")
        click.echo(f"The same with cached kernels: {seconds(first_step):.1f} s")
    click.echo("| Seconds | Load and build | An epoch's batches | Test | Energy |")
    click.echo("|---|--:|--:|--:|--:|")
    for task in ("binary-adding", "ps-mnist", "ptb"):
        click.echo(f"| `{task}` | {' | '.join(f'{value:.2f}' for value in phases(task))} |")


if __name__ == "__main__":
    main()
