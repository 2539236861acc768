"""Scores `ntb run --task PATH` beside MiniRocket on UCR and UEA sets. It needs aeon.

Each PATH is a folder NAME that holds NAME_TRAIN.ts and NAME_TEST.ts.
"""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import click
import numpy as np

import neurobench_temporal as ntb


def minirocket(folder: Path, seed: int) -> float:
    """Return the test accuracy of aeon's default. It needs equal lengths, so zeros pad them."""
    from aeon.classification.convolution_based import MiniRocketClassifier
    from aeon.datasets import load_from_ts_file

    train, test = (
        load_from_ts_file(str(folder / f"{folder.name}_{p}.ts")) for p in ("TRAIN", "TEST")
    )
    steps = max(x.shape[1] for part in (train, test) for x in part[0])

    def padded(part: Any) -> tuple[Any, Any]:
        return np.stack([np.pad(x, ((0, 0), (0, steps - x.shape[1]))) for x in part[0]]), part[1]

    return 100 * MiniRocketClassifier(random_state=seed).fit(*padded(train)).score(*padded(test))


@click.command(help=__doc__)
@click.argument("folders", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@click.option("--seeds", default=3, help="Seeds of each method, from 0.")
def main(folders: tuple[Path, ...], seeds: int) -> None:
    click.echo(
        "| Set | Classes | Train / test | Steps × channels | `bank` | MiniRocket | Seconds |"
    )
    click.echo("|---|--:|--:|--:|--:|--:|--:|")
    means = []
    for folder in folders:
        with tempfile.TemporaryDirectory() as out:
            started = time.process_time()
            runs = [ntb.run(folder, out=out, seed=seed, progress=False) for seed in range(seeds)]
            seconds = (time.process_time() - started) / seeds
        ours = statistics.fmean(run.test for run in runs)
        theirs = statistics.fmean(minirocket(folder, seed) for seed in range(seeds))
        means.append((ours, theirs))
        data, sizes = runs[0]["data"], runs[0]["data"]["sizes"]
        click.echo(
            f"| {folder.name} | {data['classes']} | {sizes['train'] + sizes['valid']:,} / "
            f"{sizes['test']:,} | {data['steps']:,} × {data['features']} | {ours:.1f} | "
            f"{theirs:.1f} | {seconds:.0f} |"
        )
    ours, theirs = np.mean(means, 0)
    click.echo(f"| Mean | | | | {ours:.1f} | {theirs:.1f} | |")


if __name__ == "__main__":
    main()
