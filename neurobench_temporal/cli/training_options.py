"""The flags that all training commands share, and `Request`, which runs what they ask for.

A cell is the settings of one run in a grid. A command looks like this:

@click.command("mine")
@training_options(without=["match_params"])
def mine(request: Request) -> None:
    cells = request.expand().cells
    outcomes = request.run(cells)  # A `Result` or an exception for each cell.
    ...
    raise_failures(cells, outcomes)
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

import click

from .assignments import assigned
from .completion import names_of
from .data_command import data_dir_option

if TYPE_CHECKING:
    from ..runs.config.grid import Grid
    from ..runs.config.settings import Settings
    from ..runs.store.results import Result
    from ..runs.studies.campaign import Outcome
    from ..runs.workers.pool import Slot

_INTERRUPTED = 130
_KEY_FLAGS = ("epochs", "seed", "recipe", "backend", "device")
log_to_option = click.option(
    "--log-to",
    multiple=True,
    metavar="NAME|FILE.py",
    help="A plugin that is told about each epoch, such as tensorboard.",
)
_OPTIONS = {
    "plugins": click.option(
        "--plugin",
        "plugins",
        multiple=True,
        metavar="NAME|FILE.py",
        shell_complete=names_of(
            "architecture", "neuron", "synapses", "normalization", "surrogate", "rule", "encoder"
        ),
        help="A method, or a whole kind as all-neurons. Different kinds combine; "
        "several of one kind make a grid.",
    ),
    "tasks": click.option(
        "--task",
        "tasks",
        multiple=True,
        metavar="NAME|PATH",
        shell_complete=names_of("task"),
        help="A task, or your own data. Several make a grid.",
    ),
    "feedforward": click.option("--feedforward", is_flag=True, help="The default network."),
    "recurrent": click.option(
        "--recurrent", is_flag=True, help="A recurrent network; with --feedforward, both."
    ),
    "epochs": click.option(
        "--epochs", type=int, help="Passes over the training split  [default: the recipe's]"
    ),
    "seed": click.option("--seed", type=int, help="The first seed  [default: 0]"),
    "seeds": click.option("--seeds", type=click.IntRange(min=1), help="Run this many seeds."),
    "assignments": click.option(
        "--set",
        "assignments",
        multiple=True,
        metavar="KEY=VALUE",
        help="A training key or an option; `ntb list NAME` shows them. "
        "Several values of one key make a grid.",
    ),
    "config": click.option(
        "--config",
        type=click.Path(path_type=Path),
        metavar="FILE.toml",
        help="Settings, such as a run's config.toml. Flags win.",
    ),
    "recipe": click.option(
        "--recipe",
        metavar="NAME",
        help="paper: each method's published settings. common: the task's training keys "
        "for all.  [default: paper]",
    ),
    "match_params": click.option(
        "--match-params",
        is_flag=True,
        help="Scale the widths to the parameter count of the LIF baseline.",
    ),
    "backend": click.option(
        "--backend",
        metavar="NAME",
        shell_complete=names_of("backend"),
        help="What runs the spiking layers  [default: auto]",
    ),
    "device": click.option(
        "--device", metavar="NAME", help="A PyTorch device  [default: a GPU if there is one]"
    ),
    "data_dir": data_dir_option,
    "out": click.option(
        "--out",
        type=click.Path(file_okay=False, path_type=Path),
        default="runs",
        show_default=True,
        help="Where run folders go.",
    ),
    "log_to": log_to_option,
    "jobs": click.option(
        "--jobs",
        type=click.IntRange(min=0),
        metavar="N",
        help="Train N runs at once on each machine, sharing out its cores and GPUs. "
        "0 trains in this process.",
    ),
    "ray": click.option("--ray", metavar="ADDRESS", help="Train on the Ray cluster at HOST:PORT."),
    "dry_run": click.option("--dry-run", is_flag=True, help="Show what would be trained."),
    "commands": click.option(
        "--commands", is_flag=True, help="A dry run that prints one shell command for each run."
    ),
    "as_json": click.option(
        "--json", "as_json", is_flag=True, help="Print each result as one line of JSON."
    ),
}


@dataclasses.dataclass(frozen=True)
class Request:
    """The values of the shared flags."""

    values: Mapping[str, Any]
    """Settings from `--set`, and from flags such as `--epochs` that set one key."""
    plugins: Sequence[Any] = ()
    tasks: Sequence[Any] = ()
    seeds: int | None = None
    config: Path | None = None
    match_params: bool = False
    data_dir: Path | None = None
    out: Path = Path("runs")
    log_to: Sequence[str] = ()
    jobs: int | None = None
    ray: str | None = None
    dry_run: bool = False
    commands: bool = False
    as_json: bool = False
    stdout: TextIO = dataclasses.field(default_factory=lambda: sys.stdout)
    """Where results go. Inside `slots`, `sys.stdout` is redirected to stderr."""

    def expand(self, *, by_data: bool = False) -> Grid:
        """Return the grid of runs, and print the combinations that it skips."""
        from ..runs.config.grid import expand

        with contextlib.redirect_stdout(sys.stderr):  # Keep plugins' prints out of the results.
            grid = expand(
                self.tasks,
                self.plugins,
                self.values,
                self.config,
                self.seeds,
                match_params=self.match_params,
                data_dir=self.data_dir,
                by_data=by_data,
            )
        for note in dict.fromkeys(grid.notes):
            click.echo(note, err=True)
        for reason in dict.fromkeys(grid.skipped):
            click.echo(f"Skipped: {reason}", err=True)
        return grid

    @contextlib.contextmanager
    def slots(self, cells: Sequence[Settings]) -> Iterator[list[Slot]]:
        from ..runs.config.folds import runs_of
        from ..runs.workers.pool import open_slots

        devices = [run.keys.device for cell in cells for run in runs_of(cell)]
        # Ray logs to stdout from a background thread.
        with (
            contextlib.redirect_stdout(sys.stderr),
            open_slots(devices, self.jobs, self.ray) as slots,
        ):
            yield slots

    def run(
        self, cells: Sequence[Settings], on_result: Callable[[str, Result], None] | None = None
    ) -> list[Outcome]:
        """Train the cells in this process, in workers or on Ray. See `run_cells`."""
        from ..runs.studies.campaign import run_cells
        from ..runs.train.progress import Screen

        with self.slots(cells) as slots:
            screen = Screen(log_to=self.log_to)
            return run_cells(cells, self.out, self.data_dir, slots, screen, on_result)

    def preview(self, cells: Sequence[Settings]) -> bool:
        """Show the cells if this is a dry run, and return whether it is."""
        from .dry_run import show_cells

        if self.dry_run or self.commands:
            show_cells(cells, self)
        return self.dry_run or self.commands


def training_options(without: Collection[str] = ()) -> Callable[..., Any]:
    """Give a command the shared flags, which reach it as its first argument, a `Request`."""
    names = [name for name in _OPTIONS if name not in without]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def with_request(**given: Any) -> None:
            shared = {name: given.pop(name) for name in names}
            with stopping_on_interrupt():
                command(Request(_take_values(shared), **shared), **given)

        for name in reversed(names):
            with_request = _OPTIONS[name](with_request)
        return with_request

    return decorate


@contextlib.contextmanager
def stopping_on_interrupt() -> Iterator[None]:
    """Turn Ctrl-C during training into one message and exit status 130."""
    try:
        yield
    except KeyboardInterrupt:
        message = "Interrupted. What has finished is kept, and the same command resumes."
        click.echo(message, err=True)
        sys.exit(_INTERRUPTED)


def _take_values(flags: dict[str, Any]) -> dict[str, Any]:
    """Remove from `flags` those that set a key, and return the settings that they give."""
    listed = {key: [value] for key in _KEY_FLAGS if (value := flags.pop(key, None)) is not None}
    networks = {False: flags.pop("feedforward", False), True: flags.pop("recurrent", False)}
    if asked := [is_recurrent for is_recurrent, is_asked in networks.items() if is_asked]:
        listed["recurrent"] = asked
    return assigned(flags.pop("assignments", ()), listed)
