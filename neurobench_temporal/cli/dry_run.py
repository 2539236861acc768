"""Shows cells instead of training them: as settings, as JSON or as shell commands."""

import contextlib
import json
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from ..base.devices import forked_random
from ..base.errors import UserError
from ..contracts.path_task import PathTask
from ..data.downloads import may_download
from ..plugin.options import as_typed
from ..plugin.registry import installed
from ..runs.config.folds import runs_of
from ..runs.config.settings import Settings, Source, resolve
from . import display
from .data_display import described_data, show_data

_MOST_PLANS = 8


def show_cells(cells: Sequence[Settings], request: Any) -> None:
    cells = [run for cell in cells for run in runs_of(cell)]
    if request.commands:
        click.echo("\n".join(command_of(cell, request) for cell in cells))
        return
    plans: dict[str, Any] = {}
    read: dict[str, Any] = {}
    said: set[str] = set()
    for cell in cells:
        data = _data(cell, request.data_dir, read)
        unseeded = repr(cell.config() | {"seed": 0})
        if unseeded not in plans and len(plans) < _MOST_PLANS:
            plans[unseeded] = _plan(cell, request.data_dir)
        plan = plans.get(unseeded, f"only the first {_MOST_PLANS} of a grid are planned")
        if request.as_json:
            described = plan if isinstance(plan, dict) else None
            shown = {"config": cell.config(), "origins": cell.origins, "plan": described}
            click.echo(json.dumps(shown | {"data": data}))
        else:
            if data:
                show_data(cell.task_name, data, said)
            display.show_settings(cell)
            _show_plan(plan)
    if len(cells) > 1:
        click.echo(f"{len(cells):,} runs. --commands lists them, one a line.", err=True)


def _data(cell: Settings, data_dir: Path | None, read: dict[str, Any]) -> dict[str, Any] | None:
    """Describe a user's files, unless they are among those `read`. A bad file is an error."""
    if not issubclass(cell.task.component, PathTask):
        return None
    key = repr((cell.task, cell.keys.folds, cell.keys.fold, cell.keys.init_from))
    if key not in read:
        read[key] = described_data(cell, data_dir)
    return read[key]


def _plan(cell: Settings, data_dir: Path | None) -> dict[str, Any] | str:
    """The plan of the cell's training step, or why it is not known. Nothing is downloaded."""
    from ..runs.train.runner import prepare

    allowed = may_download.set(False)
    try:
        with forked_random(), contextlib.redirect_stdout(sys.stderr):
            return prepare(cell, data_dir).plan().describe()
    except UserError as error:  # The run may be meant for a machine with the data and a GPU.
        return str(error)
    finally:
        may_download.reset(allowed)


def _show_plan(plan: dict[str, Any] | str) -> None:
    if isinstance(plan, str):
        display.say(f"No plan: {plan}", "")
        return
    rows = [(key, as_typed(plan[key])) for key in ("body", "time", "loss", "replayable")]
    for name, layer in plan["layers"].items():
        rows.append((name, f"{layer['backend']}, input synapses: {layer['input']}"))
    rows += [(f"declined: {shortcut}", reason) for shortcut, reason in plan["declined"].items()]
    display.print_table(["plan of a training step", ""], rows)
    display.say("")


def command_of(cell: Settings, request: Any) -> str:
    """One line for a POSIX shell that trains this cell, from any working directory."""
    methods = {kind: choice.component for kind, choice in cell.methods.items()}
    # These choose the defaults. Of the rest, only what differs from those is worth saying.
    task = cell.task.component
    choosing = ["recipe", "recurrent", *([f"{task.name}.path"] * issubclass(task, PathTask))]
    values = {key: cell.flat()[key] for key in choosing}
    inherited = cell.start.values(methods) if cell.start else {}
    recipe = resolve(task, methods, [Source("", inherited), Source("", values)]).flat()
    values |= {key: value for key, value in cell.flat().items() if value != recipe[key]}
    words = ["ntb", "run", "--task", reference_to(task)]
    words += [word for method in methods.values() for word in ("--plugin", reference_to(method))]
    words += [word for key, v in values.items() for word in ("--set", f"{key}={as_typed(v)}")]
    for flag, folder in (("--data-dir", request.data_dir), ("--out", request.out)):
        words += [flag, str(folder.absolute())] if folder else []
    for name in request.log_to:
        words += ["--log-to", str(Path(name).absolute()) if name.endswith(".py") else name]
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
