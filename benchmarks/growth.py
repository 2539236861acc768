"""Peak memory against the peers, and how time and memory grow with ten times the steps."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import click
from peers import PEERS
from timing import favour_pytorch, median_milliseconds, trainer_for

from neurobench_temporal.runs.studies.timing import advance, peak_bytes, training_steps

STEPS = (240, 2400)
SMALL = {"batch_size": 32, "train_size": 256, "valid_size": 32, "test_size": 32}
MODELS = [("lif", False), ("lif", True), ("adlif", False), ("layernorm", False), ("pmsn", False)]
MODELS += [(name, False) for name in ("dcls-delays", "tcn", "spiking-tcn", "lstm", "gsn", "ssm")]
MODELS += [("spike-driven-transformer", False)]


def _peak_megabytes(task: str, plugin: str, side: str, settings: dict[str, Any]) -> float:
    trainer = trainer_for(task, [plugin], **settings)
    peer = PEERS["all"].get(side)
    advance(peer(trainer).training_steps() if peer else training_steps(trainer), 2)
    return peak_bytes(trainer.device) / 1e6


def peak_megabytes(task: str, plugin: str, side: str = "ntb", **settings: Any) -> float:
    """Return the peak memory of a new process that trains, its libraries and data included."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_peak_megabytes, task, plugin, side, settings).result()


@click.group(help=__doc__)
def main() -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


@main.command()
def memory() -> None:
    """Print the peak memory of feed-forward LIF on PS-MNIST, in ntb and in each peer."""
    for side in ("ntb", *PEERS["all"]):
        click.echo(f"{side}: {peak_megabytes('ps-mnist', 'lif', side):,.0f} MB")


@main.command()
@click.option("--plugin", "plugins", multiple=True, help="Only these models.")
def steps(plugins: tuple[str, ...]) -> None:
    """Print time and peak memory at 240 and 2,400 steps of binary adding, at a batch of 32."""
    favour_pytorch()
    click.echo("| Model | Time, ms | Peak memory, MB |\n|---|--:|--:|")
    for plugin, recurrent in (model for model in MODELS if model[0] in (plugins or model)):
        runs = {str(count): SMALL | {"steps": count, "recurrent": recurrent} for count in STEPS}
        sides = {k: trainer_for("binary-adding", [plugin], **run) for k, run in runs.items()}
        ms = median_milliseconds({k: training_steps(t) for k, t in sides.items()}, 3).values()
        peaks = [peak_megabytes("binary-adding", plugin, **run) for run in runs.values()]
        cells = (f"{a:,.0f} → {b:,.0f} = {b / a:.1f}×" for a, b in (ms, peaks))
        click.echo(f"| `{plugin}`{', recurrent' * recurrent} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
