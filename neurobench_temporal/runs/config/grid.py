"""Turns a request into runs: plugins of different kinds combine, several of one kind cross."""

import functools
import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...base.errors import Incompatible, UserError, unknown
from ...base.files import PathLike
from ...contracts.combinations import (
    check_combination,
    check_synapses,
    check_trace_decay,
    whole_sequence_method,
)
from ...contracts.path_task import PathTask
from ...plugin.hookspecs import HOOK_OF_KIND
from ...plugin.ownership import METHOD_KINDS, default_methods, owners, qualify
from ...plugin.registry import PluginRef, file_imports, installed
from .assembly import load_task
from .config_file import ConfigFile, Several, read_config
from .folds import check_folds, runs_of
from .keys import NEEDS, RunKeys
from .matching import matched_widths
from .settings import Settings, Source, recipe_plugins, resolve
from .solved import check_solved, methods_for_data
from .start import Start, source_folder

MOST_CELLS = 10_000


@dataclass
class Grid:
    """The runs that a request expands to."""

    cells: list[Settings] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    """The reason for each incompatible combination that was left out."""
    used: dict[Any, None] = field(default_factory=dict)
    """The components whose options the request may set."""
    notes: list[str] = field(default_factory=list)
    """Why a task did not get the methods that suit its data."""


def expand(
    tasks: Sequence[PluginRef],
    plugins: Sequence[PluginRef],
    values: Mapping[str, Any],
    config: Path | None = None,
    seeds: int | None = None,
    *,
    match_params: bool = False,
    data_dir: PathLike | None = None,
    by_data: bool = False,
) -> Grid:
    """Resolve every cell, so that a mistake in any stops the request before training starts.

    With `by_data`, a request that names no method gets those that suit each task's data.
    """
    file = read_config(config) if config else ConfigFile([], [], {})
    if isinstance(code := values.get("encoder"), type | os.PathLike) or str(code).endswith(".py"):
        plugins = [*plugins, *installed().resolve(values["encoder"], "encoder")]
        values = {key: value for key, value in values.items() if key != "encoder"}
    found_tasks = _choose(tasks, file.tasks, ("task",))
    if not found_tasks:
        raise UserError(f"Name a task with --task: {', '.join(installed().of_kind('task'))}.")
    found = _choose(plugins, file.plugins, METHOD_KINDS)
    if encoders := [method for method in found if method.kind == "encoder"]:
        file.values.pop("encoder", None)
    sources = [Source(str(config), file.values), Source("argument", values)]
    seeds = file.seeds if seeds is None else seeds
    by_data = by_data and not (found or match_params)
    grid = cross(
        found_tasks,
        found,
        sources,
        seeds,
        match_params=match_params,
        data_dir=data_dir,
        by_data=by_data,
    )
    if not grid.cells:
        raise Incompatible(grid.skipped[0])
    if idle := [encoder.name for encoder in encoders if encoder not in grid.used]:
        raise UserError(f"The plugin {idle[0]} is an encoder, and the key encoder names another.")
    refuse_unused([key for source in sources for key in source.values], list(grid.used))
    return grid


def cross(
    found_tasks: Sequence[Any],
    found: Sequence[Any],
    listed: Sequence[Source],
    seeds: int,
    *,
    match_params: bool = False,
    data_dir: PathLike | None = None,
    by_data: bool = False,
) -> Grid:
    """Return the grid of all distinct combinations of these tasks, methods and values."""
    by_kind = [[m for m in found if m.kind == kind] or [None] for kind in METHOD_KINDS]
    axes = _axes(listed)
    if seeds < 1 or (seeds > 1 and "seed" in axes):
        raise UserError("Give either a number of seeds, from 1, or several values of seed.")
    refuse_too_many(len(found_tasks) * math.prod(map(len, [*by_kind, *axes.values()])) * seeds)

    grid, cells = Grid(used=dict.fromkeys(found_tasks)), dict[str, Settings]()
    points = [
        _at_point(listed, dict(zip(axes, p, strict=True)))
        for p in itertools.product(*axes.values())
    ]
    following = [task for task in found_tasks if by_data and _follows_data(task, points, grid)]
    read_start = functools.cache(Start.read)
    for task, chosen, point in itertools.product(found_tasks, itertools.product(*by_kind), points):
        try:
            named = dict(zip(METHOD_KINDS, chosen, strict=True))
            start, sources = None, point
            if given := _init_from(point):
                start = read_start(folder := source_folder(given))
                named = start.methods(found) | {kind: m for kind, m in named.items() if m}
                named = dict.fromkeys(METHOD_KINDS) | named
                located = Source("argument", {"init_from": str(folder)})
                sources = [Source("init_from", start.values(named)), *point, located]
            else:
                if task in following:
                    plain = resolve(task, _with_defaults(task, named), sources)
                    named |= {m.kind: m for m in methods_for_data(plain, sources)[0]}
                for method in recipe_plugins(task, _with_defaults(task, named), sources):
                    named[method.kind] = named[method.kind] or method
            methods = _with_defaults(task, named)
            first = resolve(task, methods, sources)
            grid.used |= dict.fromkeys(choice.component for choice in first.methods.values())
            _check_compatible(first)
            check_folds(first)
            own_sources = (
                [*sources, _matching(first, sources, data_dir)] if match_params else sources
            )
        except Incompatible as error:
            grid.skipped.append(str(error))
            continue
        for seed in range(first.keys.seed, first.keys.seed + seeds):
            later = [Source("argument", {"seed": seed})] if seed > first.keys.seed else []
            cell = resolve(task, methods, [*own_sources, *later])
            # Several values of one method's option give the other methods the same cell again.
            cells.setdefault(run_key(cell), replace(cell, start=start))
    grid.cells = list(cells.values())
    return grid


def _init_from(sources: Sequence[Source]) -> Any:
    return {k: v for source in sources for k, v in source.values.items()}.get("init_from")


def _follows_data(task: Any, points: Sequence[Sequence[Source]], grid: Grid) -> bool:
    """Whether no point of the grid rules out the data's methods. If one does, note why."""
    usual = _with_defaults(task, dict.fromkeys(METHOD_KINDS))
    for sources in (point for point in points if task.takes_path and not _init_from(point)):
        if key := methods_for_data(resolve(task, usual, sources), sources)[1]:
            grid.notes.append(
                f"Note: {key} is set and no plugin is named, so the network is "
                f"{usual['architecture'].name} and is trained by gradient descent."
            )
            return False
    return task.takes_path


def run_key(settings: Settings) -> str:
    """Return a key that is equal for cells of one request that have the same settings."""
    return repr(settings.config())


def refuse_too_many(count: int) -> None:
    if count > MOST_CELLS:
        raise UserError(f"This grid has {count:,} cells, and the limit is {MOST_CELLS:,}.")


def refuse_unused(keys: Iterable[str], components: Sequence[Any]) -> None:
    for key in keys:
        if not owners(key, components):
            qualify(key, components, RunKeys.model_fields)


def as_list(references: Sequence[PluginRef] | PluginRef) -> Sequence[PluginRef]:
    return [references] if isinstance(references, str | os.PathLike | type) else references


def components_of(reference: PluginRef, kinds: tuple[str, ...]) -> list[Any]:
    """Resolve a reference as the registry does, or a whole kind such as `all-neurons`."""
    if not isinstance(reference, str) or reference in installed().components:
        return installed().resolve(reference, *kinds)
    whole_kinds = {HOOK_OF_KIND[kind].replace("register_", "all-"): kind for kind in kinds}
    if reference.lower() in whole_kinds:
        whole = installed().of_kind(whole_kinds[reference.lower()]).values()
        return [component for component in whole if not issubclass(component, PathTask)]
    if reference.startswith("all-") and not Path(reference.partition(":")[0]).exists():
        raise unknown("kind", reference, whole_kinds)
    return installed().resolve(reference, *kinds)


def _axes(sources: Sequence[Source]) -> dict[str, Several]:
    strongest = {key: value for source in sources for key, value in source.values.items()}
    return {key: value for key, value in strongest.items() if isinstance(value, Several)}


def _at_point(sources: Sequence[Source], point: Mapping[str, Any]) -> list[Source]:
    """Return the sources with each grid axis replaced by its value at `point`."""
    return [
        Source(origin, {key: point.get(key, value) for key, value in values.items()})
        for origin, values in sources
    ]


def check_steps(settings: Settings, per_step: bool) -> None:
    """Raise `Incompatible` for keys that do not suit a target at every step, or a single one."""
    name, rule = settings.task_name, settings.methods.get("rule")
    for key in ("readout", "readout_skip"):
        if per_step and _differs_from_default(settings.keys, key):
            raise Incompatible(f"{name} has a target at every step, so {key} does not apply.")
    if not per_step and rule and rule.options.get("update_every_step"):
        raise Incompatible(f"update_every_step needs a target at every step; {name} has only one.")


def _differs_from_default(keys: RunKeys, key: str) -> bool:
    return getattr(keys, key) != RunKeys.model_fields[key].default


def _check_compatible(settings: Settings) -> None:
    """Raise `Incompatible` for methods and keys that cannot be combined."""
    task, keys = settings.task.component, settings.keys
    methods = {kind: choice.component for kind, choice in settings.methods.items()}
    if task.per_step:  # Otherwise only its data can tell.
        check_steps(settings, per_step=True)
    for key, (other, suited) in NEEDS.items():
        is_asked = settings.origins.get(key) == "argument" and _differs_from_default(keys, key)
        if is_asked and (found := getattr(keys, other)) not in suited:
            raise Incompatible(f"{key} is for {' or '.join(suited)}, and the {other} is {found}.")
    file_imports([task, *methods.values()])  # Refuses two modules of one name.
    methods["architecture"].check(methods.get("neuron"), keys.recurrent)
    check_solved(settings)
    if "neuron" not in methods or "rule" not in methods:
        return
    neuron, rule, options = methods["neuron"], methods["rule"], settings.methods["rule"].options
    check_combination(neuron, rule, keys.recurrent)
    if "synapses" in methods:
        has_input = not methods["architecture"].feeds_currents
        check_synapses(methods["synapses"], rule, recurrent=keys.recurrent, has_input=has_input)
    if (
        rule.traced_synapses
        and options.get("trace_decay", getattr(rule, "trace_decay", None)) is None
    ):
        check_trace_decay(neuron, rule)
    if options.get("update_every_step"):
        architecture = methods["architecture"]
        blocker = (
            whole_sequence_method(neuron, methods.get("normalization"))
            if architecture.streams
            else architecture.name
        )
        if keys.readout_filter == "learned-decay":
            blocker = blocker or "The batch norm of readout_filter=learned-decay"
        if blocker:
            raise Incompatible(
                f"{blocker} needs the whole sequence, so weights cannot be updated at every step."
            )


def _matching(settings: Settings, sources: Sequence[Source], data_dir: PathLike | None) -> Source:
    """Return the widths that give as many parameters as the default methods have."""
    defaults = _with_defaults(settings.task.component, dict.fromkeys(METHOD_KINDS))
    if encoder := settings.methods.get("encoder"):
        defaults["encoder"] = encoder.component
    baseline = resolve(settings.task.component, defaults, sources)
    settings.pin_imports()
    widths = matched_widths(settings, baseline, *load_task(runs_of(settings)[0], data_dir))
    return Source("--match-params", {"hidden": widths})


def _choose(
    asked: Sequence[PluginRef], in_file: Sequence[str], kinds: tuple[str, ...]
) -> list[Any]:
    """Return the components in `asked`, and the config file's for the kinds that it lacks."""
    chosen = [found for reference in asked for found in components_of(reference, kinds)]
    names, taken_kinds = {c.name for c in chosen}, {c.kind for c in chosen}
    classes: set[Any] = {c for c in chosen if isinstance(c, type)}  # Paths may share a task.
    if len({c.name for c in classes}) < len(classes):
        raise UserError(f"Two of these share a name: {', '.join(map(str, asked))}.")
    named = [c for name in in_file if name not in names for c in components_of(name, kinds)]
    return list(dict.fromkeys(chosen + [c for c in named if c.kind not in taken_kinds]))


def _with_defaults(task: Any, chosen: Mapping[str, Any]) -> dict[str, Any]:
    methods: dict[str, Any] = {}

    def or_default(kind: str) -> Any:
        default = default_methods(task, chosen["architecture"], methods.get("neuron")).get(kind)
        return chosen[kind] or (default and installed().find(default, kind))

    architecture = methods["architecture"] = or_default("architecture")
    for kind in METHOD_KINDS[1:]:
        if kind in (*architecture.uses, "encoder"):
            methods[kind] = or_default(kind)
        elif chosen[kind]:
            raise Incompatible(
                f"{architecture.name} has no place for the {kind} {chosen[kind].name}."
            )
    return {kind: method for kind, method in methods.items() if method}
