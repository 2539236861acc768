"""`ntb data`."""

from collections.abc import Sequence
from pathlib import Path

import click

data_dir_option = click.option(
    "--data-dir",
    type=click.Path(file_okay=False, path_type=Path),
    help="Where data sets are kept  [default: NTB_DATA_DIR, or your cache folder]",
)


@click.command("data")
@click.argument("names", nargs=-1, metavar="[TASK]...")
@click.option("--task", "tasks", multiple=True, metavar="NAME", help="The same as TASK.")
@data_dir_option
def data_command(names: Sequence[str], tasks: Sequence[str], data_dir: Path | None) -> None:
    """Fetch and verify the data of the named tasks, or of all tasks with small data sets."""
    from ..data.downloads import data_directory
    from ..plugin.registry import installed

    registry = installed()
    chosen = [task for name in (*names, *tasks) for task in registry.resolve(name, "task")]
    folder = data_directory(data_dir)
    for task in chosen or registry.of_kind("task").values():
        if task.fetched_by_name and not chosen:
            click.echo(f"{task.name}: left out; ask for it with `ntb data {task.name}`")
            continue
        if not task.files:
            click.echo(f"{task.name}: needs no files")
        for file in task.needed_files(folder):
            path = file.fetch(folder)
            is_hashed = (file.sha256 or file.md5) and not file.unpacks_to
            click.echo(f"{task.name}: {'verified' if is_hashed else 'found'} {path}")
