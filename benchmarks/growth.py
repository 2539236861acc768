"""Prints how time and peak memory grow from 240 to 2,400 steps of binary adding."""

import os

import click
from overheads import peak_megabytes
from timing import favour_pytorch, median_milliseconds, trainer_for

from neurobench_temporal.runs.studies.timing import training_steps

STEPS = (240, 2400)
SMALL = {"batch_size": 32, "train_size": 256, "valid_size": 32, "test_size": 32}
MODELS = [("lif", False), ("lif", True), ("adlif", False), ("layernorm", False), ("pmsn", False)]
MODELS += [(name, False) for name in ("dcls-delays", "tcn", "spiking-tcn", "lstm", "gsn", "ssm")]
MODELS += [("spike-driven-transformer", False)]


@click.command(help=__doc__)
@click.option("--plugin", "plugins", multiple=True, help="Only these models.")
def main(plugins: tuple[str, ...]) -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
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
