"""`ntb data`."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

data_dir_option = click.option(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where data sets are kept  [default: NTB_DATA_DIR, or your cache folder]",
)


@click.command("data")
@click.argument("names", nargs=-1, metavar="[TASK|PATH]...")
@click.option("--task", "tasks", multiple=True, metavar="NAME|PATH", help="The same as TASK.")
@click.option(
    "--set",
    "assignments",
    multiple=True,
    metavar="KEY=VALUE",
    help="How a PATH is read, as in `ntb run`; `ntb list own-data` shows the options.",
)
@click.option("--json", "as_json", is_flag=True, help="Print what is read as one line of JSON.")
@data_dir_option
def data_command(
    names: Sequence[str],
    tasks: Sequence[str],
    assignments: Sequence[str],
    as_json: bool,
    data_dir: Path | None,
) -> None:
    """Show how your own data are read and split, or fetch and verify a task's.

    With no argument, fetch the data of all tasks with small data sets.
    """
    from ..plugin.registry import Claim, installed

    named = [*names, *tasks]
    chosen = [task for name in named for task in installed().resolve(name, "task")]
    if assignments or as_json or any(isinstance(task, Claim) for task in chosen):
        _show(named, assignments, as_json, data_dir)
    else:
        _fetch(chosen, data_dir)


def _show(
    names: Sequence[str], assignments: Sequence[str], as_json: bool, data_dir: Path | None
) -> None:
    from ..runs.config.folds import runs_of
    from ..runs.config.grid import expand
    from .assignments import assigned
    from .data_display import described_data, show_data

    said: set[str] = set()
    for cell in expand(names, [], assigned(assignments, {})).cells:
        for run in runs_of(cell):
            data = described_data(run, data_dir)
            if as_json:
                click.echo(json.dumps(data))
            else:
                show_data(run.task_name, data, said)


def _fetch(chosen: Sequence[Any], data_dir: Path | None) -> None:
    from ..data.downloads import data_directory
    from ..plugin.registry import installed

    folder = data_directory(data_dir)
    for task in chosen or installed().of_kind("task").values():
        if task.fetched_by_name and not chosen:
            click.echo(f"{task.name}: left out; ask for it with `ntb data {task.name}`")
            continue
        if not task.files:
            click.echo(f"{task.name}: needs no files")
        for file in task.needed_files(folder):
            path = file.fetch(folder)
            is_hashed = (file.sha256 or file.md5) and not file.unpacks_to
            click.echo(f"{task.name}: {'verified' if is_hashed else 'found'} {path}")
