"""Shows cells instead of training them: as settings, as JSON or as shell commands."""

import json
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ..base.errors import UserError
from ..contracts.path_task import PathTask
from ..plugin.options import as_typed
from ..plugin.registry import installed
from ..runs.config.settings import Settings, Source, resolve
from . import display


def show_cells(cells: Sequence[Settings], request: Any) -> None:
    if request.commands:
        click.echo("\n".join(command_of(cell, request) for cell in cells))
        return
    for cell in cells:
        if request.as_json:
            click.echo(json.dumps({"config": cell.config(), "origins": cell.origins}))
        else:
            display.show_settings(cell)
    if len(cells) > 1:
        click.echo(f"{len(cells):,} runs. --commands lists them, one a line.", err=True)


def command_of(cell: Settings, request: Any) -> str:
    """One line for a POSIX shell that trains this cell, from any working directory."""
    methods = {kind: choice.component for kind, choice in cell.methods.items()}
    # These choose the defaults. Of the rest, only what differs from those is worth saying.
    task = cell.task.component
    choosing = ["recipe", "recurrent", *([f"{task.name}.path"] * issubclass(task, PathTask))]
    values = {key: cell.flat()[key] for key in choosing}
    recipe = resolve(task, methods, [Source("", values)]).flat()
    values |= {key: value for key, value in cell.flat().items() if value != recipe[key]}
    words = ["ntb", "run", "--task", reference_to(task)]
    words += [word for method in methods.values() for word in ("--plugin", reference_to(method))]
    words += [word for key, v in values.items() for word in ("--set", f"{key}={as_typed(v)}")]
    for flag, folder in (("--data-dir", request.data_dir), ("--out", request.out)):
        words += [flag, str(folder.absolute())] if folder else []
    line = shlex.join(words)
    if len(line.splitlines()) > 1:
        raise UserError(f"A name or path has a line break, so this is not one line: {line!r}")
    return line


def reference_to(component: Any) -> str:
    """What `--plugin` or `--task` takes for a component."""
    if component in installed().components.values():
        return component.name
    file = Path(str(sys.modules[component.__module__].__file__))
    return f"{file.absolute()}:{component.name}"
