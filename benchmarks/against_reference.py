"""Times a training step of `ntb run` on the kernels and on the plain loop, method by method."""

import click
from timing import favour_pytorch, median_milliseconds, trainer_for

import neurobench_temporal as ntb
from neurobench_temporal.registry import installed
from neurobench_temporal.runs.timing import training_steps


def measure(task: str, plugin: str, recurrent: bool, rounds: int) -> str:
    settings = {"recurrent": recurrent, "train_size": 2_000 if task == "binary-adding" else 2_560}
    try:
        sides = {
            backend: training_steps(trainer_for(task, [plugin], backend=backend, **settings))
            for backend in ("numba", "torch")
        }
    except ntb.UserError as error:
        if "no recurrent form" not in str(error):
            raise
        return "–"
    ms = median_milliseconds(sides, rounds, steps_per_round=1)
    return f"{ms['numba']:,.0f} / {ms['torch']:,.0f} = {ms['torch'] / ms['numba']:.1f}×"


@click.command(help=__doc__)
@click.option("--task", default="binary-adding", show_default=True)
@click.option("--plugin", "plugins", multiple=True, help="[default: every neuron]")
@click.option("--rounds", default=9, show_default=True, help="Timed steps of each side.")
def main(task: str, plugins: tuple[str, ...], rounds: int) -> None:
    favour_pytorch()
    click.echo(f"| {task}, ms: numba / torch | feed-forward | recurrent |\n|---|--:|--:|")
    for plugin in plugins or installed().of_kind("neuron"):
        cells = [measure(task, plugin, recurrent, rounds) for recurrent in (False, True)]
        click.echo(f"| `{plugin}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
