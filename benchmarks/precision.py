"""Times a training step in float32 and in bf16."""

import os

import click
from timing import median_milliseconds, trainer_for

from neurobench_temporal.runs.studies.timing import advance, training_steps

SHORT = {"steps": 100, "batch_size": 32, "train_size": 5120}
MODELS = [("ptb", name, {}) for name in ("lif", "lstm", "tcn", "transformer")]
MODELS += [("binary-adding", name, SHORT) for name in ("tcn", "transformer")]


@click.command(help=__doc__)
def main() -> None:
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    for task, plugin, settings in MODELS:
        sides = {
            precision: training_steps(trainer_for(task, [plugin], precision=precision, **settings))
            for precision in ("float32", "bf16")
        }
        for steps in sides.values():
            advance(steps, 3)
        ms = median_milliseconds(sides, rounds=4)
        click.echo(f"| `{task}` | `{plugin}` | {ms['float32']:.0f} | {ms['bf16']:.0f} |")


if __name__ == "__main__":
    main()
