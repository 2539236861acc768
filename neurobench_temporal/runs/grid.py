"""Turns a request into runs: plugins of different kinds combine, several of one kind cross."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import Incompatible, UserError
from ..layer import check_combination
from ..ownership import DEFAULT_METHODS, METHOD_KINDS, owners, qualify
from ..registry import PluginRef, installed
from .config_file import ConfigFile, read_config
from .keys import RunKeys
from .settings import Settings, Source, resolve

MOST_CELLS = 10_000


@dataclass
class Grid:
    cells: list[Settings] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """Why each combination without a meaning was left out."""


def expand(
    tasks: Sequence[PluginRef],
    plugins: Sequence[PluginRef],
    values: Mapping[str, Any],
    config: Path | None = None,
    seeds: int = 1,
) -> Grid:
    """Resolve every cell, so that a mistake in any stops the request before training starts."""
    file = read_config(config) if config else ConfigFile([], [], {})
    sources = [Source(str(config), file.values), Source("argument", values)]
    found_tasks = _choose(tasks, file.tasks, ("task",))
    if not found_tasks:
        raise UserError(f"Name a task with --task: {', '.join(installed().of_kind('task'))}.")
    found = _choose(plugins, file.plugins, METHOD_KINDS)
    by_kind = [[m for m in found if m.kind == kind] or [None] for kind in METHOD_KINDS]
    count = len(found_tasks) * math.prod(map(len, by_kind)) * seeds
    if count > MOST_CELLS:
        raise UserError(f"This grid has {count:,} cells, and the limit is {MOST_CELLS:,}.")

    grid, used = Grid(), dict.fromkeys(found_tasks)
    for task, *chosen in itertools.product(found_tasks, *by_kind):
        try:
            methods = _with_defaults(dict(zip(METHOD_KINDS, chosen, strict=True)))
            used |= dict.fromkeys(methods.values())
            first = resolve(task, methods, sources)
            if "neuron" in methods and "rule" in methods:
                check_combination(methods["neuron"], methods["rule"], first.keys.recurrent)
        except Incompatible as error:
            grid.skipped.append(str(error))
            continue
        grid.cells.append(first)
        for seed in range(first.keys.seed + 1, first.keys.seed + seeds):
            grid.cells.append(
                resolve(task, methods, [*sources, Source("argument", {"seed": seed})])
            )
    if not grid.cells:
        raise Incompatible(grid.skipped[0])
    for key in (key for source in sources for key in source.values):
        if not owners(key, list(used)):
            qualify(key, list(used), RunKeys.model_fields)
    return grid


def _choose(
    asked: Sequence[PluginRef], in_file: Sequence[str], kinds: tuple[str, ...]
) -> list[Any]:
    """What was asked for directly, and from the file the kinds that were not."""
    chosen = [found for reference in asked for found in installed().resolve(reference, *kinds)]
    names, taken_kinds = {c.name for c in chosen}, {c.kind for c in chosen}
    if len(names) < len(set(chosen)):
        raise UserError(f"Two of these share a name: {', '.join(map(str, asked))}.")
    named = [installed().find(name, *kinds) for name in in_file if name not in names]
    return list(dict.fromkeys(chosen + [c for c in named if c.kind not in taken_kinds]))


def _with_defaults(chosen: Mapping[str, Any]) -> dict[str, Any]:
    def or_default(kind: str) -> Any:
        default = DEFAULT_METHODS.get(kind)
        return chosen[kind] or (default and installed().find(default, kind))

    architecture = or_default("architecture")
    methods = {"architecture": architecture}
    for kind in METHOD_KINDS[1:]:
        if kind in architecture.uses:
            methods[kind] = or_default(kind)
        elif chosen[kind]:
            raise Incompatible(
                f"{architecture.name} has no place for the {kind} {chosen[kind].name}."
            )
    return {kind: method for kind, method in methods.items() if method}
