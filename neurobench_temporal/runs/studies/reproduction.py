"""Turns a study's table into runs, and compares their scores with the published ones."""

import functools
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ...base.errors import UserError, unknown
from ...contracts.study import NO_METHOD, Cell
from ...plugin.options import as_typed
from ...plugin.ownership import METHOD_KINDS
from ...plugin.registry import PluginRef, installed
from ..config.config_file import Several
from ..config.grid import components_of, cross, refuse_too_many, refuse_unused, run_key
from ..config.keys import DEFAULT_RECIPE, RunKeys
from ..config.settings import LEAVE_RECIPE_INTACT, Settings, Source
from ..store.results import Result


@dataclass
class Entry:
    """A cell of the table, and the runs that give our value for it."""

    cell: Cell
    variant: str
    """The settings that distinguish it from other cells with its task, method and network."""
    runs: list[Settings]
    """One run for each seed."""
    caveats: list[str]


def plan(
    table: str,
    tasks: Sequence[PluginRef],
    plugins: Sequence[PluginRef],
    values: Mapping[str, Any],
    seeds: int,
) -> list[Entry]:
    """Return the table's entries, narrowed to the tasks, methods and networks that are named."""
    (study, whole), changes = _find_table(table, values.get("recipe")), dict(values)
    cells = _narrowed(whole, "task", tasks, ("task",))
    cells = _narrowed(cells, "method", plugins, METHOD_KINDS)
    if (asked := changes.pop("recurrent", None)) is not None:
        listed = asked if isinstance(asked, Several) else [asked]
        networks = {RunKeys.parse({"recurrent": value}).recurrent for value in listed}
        cells = [cell for cell in cells if cell.recurrent in networks]
    if not cells:
        raise UserError(f"{table} has no cell for that choice of task, method and network.")
    for key in (key for key, value in changes.items() if isinstance(value, Several)):
        raise UserError(f"A table takes one value of {key}. For several, use `ntb run`.")
    refuse_too_many(len(cells) * seeds)
    entries = [_entry(study, cell, _variant(cell, whole), changes, seeds) for cell in cells]
    used = {
        choice.component: None for entry in entries for run in entry.runs for choice in run.choices
    }
    refuse_unused(changes, list(used))
    return entries


def _find_table(table: str, recipe: str | None) -> tuple[str, list[Cell]]:
    """Return a table's study and cells. Without a recipe, the default study is searched first."""
    tables: dict[str, tuple[str, list[Cell]]] = {}
    for name in (
        [recipe] if recipe else dict.fromkeys([DEFAULT_RECIPE, *installed().of_kind("study")])
    ):
        study = installed().find(name, "study")()
        tables |= {key.lower(): (study.name, cells) for key, cells in study.tables().items()}
        if table.lower() in tables:
            return tables[table.lower()]
    raise unknown(f"table of {recipe}" if recipe else "table", table, tables)


def distinct_runs(entries: Sequence[Entry]) -> list[Settings]:
    """Return the entries' runs without duplicates, since cells may share a run."""
    return list({run_key(run): run for entry in entries for run in entry.runs}.values())


def compare(entry: Entry, outcomes: Mapping[str, Result | Exception]) -> dict[str, Any]:
    """Return a row with our value and the published one. `outcomes` is keyed by `run_key`."""
    cell, caveats = entry.cell, list(entry.caveats)
    ended = [outcomes[key] for key in map(run_key, entry.runs) if key in outcomes]
    results = [outcome for outcome in ended if isinstance(outcome, Result)]
    scores = [_lookup(result, cell.statistic) for result in results]
    if len(results) < len(ended):
        caveats.append("a run failed")
    if None in scores:
        scores = []
        caveats.append(f"the result has no {cell.statistic}")
    caveats += filter(None, (_lookup(result, "data.caveat") for result in results))
    ours = statistics.fmean(scores) if scores else None
    is_comparable = not caveats and ours is not None and cell.value is not None
    return {
        "task": cell.task,
        "method": cell.method,
        "recurrent": cell.recurrent,
        "variant": entry.variant,
        "statistic": cell.statistic,
        "ours": ours,
        "std": statistics.stdev(scores) if len(scores) > 1 else None,
        "seeds": len(scores),
        "published": cell.value,
        "difference": None if ours is None or cell.value is None else ours - cell.value,
        "inferred": cell.inferred,
        "remarks": list(cell.remarks),
        "comparable": is_comparable,
        "caveats": list(dict.fromkeys(caveats)),
        "test": statistics.fmean(result.test for result in results) if results else None,
        "chance": results[0].get("chance") if results else None,
        "folders": [str(result.folder) for result in results],
    }


def _lookup(result: Any, path: str) -> Any:
    return functools.reduce(lambda found, key: (found or {}).get(key), path.split("."), result)


def _narrowed(
    cells: Sequence[Cell], column: str, references: Sequence[PluginRef], kinds: tuple[str, ...]
) -> list[Cell]:
    present = {getattr(cell, column) for cell in cells}
    wanted: set[Any] = set()
    for reference in references:
        names = (
            {reference}
            if reference in present
            else {c.name for c in components_of(reference, kinds)}
        )
        if not names & present:
            raise unknown(f"{column} of this table", str(reference), present)
        wanted |= names
    return [cell for cell in cells if not wanted or getattr(cell, column) in wanted]


def _variant(cell: Cell, table: Sequence[Cell]) -> str:
    place = (cell.task, cell.method, cell.recurrent)
    peers = [other for other in table if (other.task, other.method, other.recurrent) == place]
    return " ".join(
        f"{key.rpartition('.')[2]}={as_typed(value)}"
        for key, value in cell.settings.items()
        if any(peer.settings.get(key) != value for peer in peers)
    )


def _entry(study: str, cell: Cell, variant: str, changes: Mapping[str, Any], seeds: int) -> Entry:
    caveats = [cell.caveat] if cell.caveat else []
    names = [cell.task] if cell.method == NO_METHOD else [cell.task, cell.method]
    names += cell.plugins
    if missing := [name for name in names if name not in installed().components]:
        return Entry(cell, variant, [], [*caveats, f"{missing[0]} is not installed"])
    task, *methods = (installed().components[name] for name in names)
    values = {"recipe": study, "recurrent": cell.recurrent, **cell.settings, **cell.quirks}
    own = Source(f"{study}: table {cell.table}, {cell.method}", values)
    grid = cross([task], methods, [own, Source("argument", changes)], seeds)
    if not grid.cells:
        return Entry(cell, variant, [], [*caveats, *grid.skipped])
    refuse_unused(values, list(grid.used))  # A misspelt key in the study must not pass.
    (as_published,) = cross([task], methods, [own], 1).cells
    changed = [
        key.rpartition(".")[2]
        for key, value in grid.cells[0].flat().items()
        if value != as_published.flat()[key] and key not in LEAVE_RECIPE_INTACT
    ]
    caveats += [f"{', '.join(changed)} changed from the recipe"] if changed else []
    return Entry(cell, variant, grid.cells, caveats)
