"""Runs the cells of a grid: in this process, in local workers or on a cluster."""

import collections
import functools
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from ...base.digits import beside_chance
from ...base.errors import Incompatible, RunError, UserError
from ...base.files import PathLike
from ...plugin.listeners import ListenerRef
from ...plugin.options import as_typed
from ...plugin.registry import PluginRef
from ..config.config_file import several
from ..config.folds import runs_of
from ..config.grid import as_list, expand, refuse_too_many
from ..config.settings import Settings
from ..store.files import FileAccess
from ..store.results import Result
from ..train.progress import Progress, ProgressLine, Screen
from ..train.runner import as_one, execute
from ..workers.pool import Call, Slot, open_slots, run_in_pool

Outcome = Result | Exception


def run_grid(
    tasks: Sequence[PluginRef] | PluginRef = (),
    plugins: Sequence[PluginRef] | PluginRef = (),
    *,
    grid: Mapping[str, Sequence[Any]] | None = None,
    seeds: int | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    config: PathLike | None = None,
    out: PathLike = "runs",
    data_dir: PathLike | None = None,
    match_params: bool = False,
    progress: bool = True,
    log_to: Sequence[ListenerRef] | ListenerRef = (),
    settings: Mapping[str, Any] | None = None,
    **keys: Any,
) -> list[Result]:
    """Train every cell of a grid, as `ntb run` does, and return the results in the grid's order.

    `grid` gives keys several values, as in `{"lr": [1e-3, 1e-2], "recurrent": [False, True]}`.
    `tasks` and `plugins` of one kind are crossed, and each cell is trained with `seeds` seeds.
    `jobs` is the number of worker processes, where 0 trains in this one, and `ray` is the address
    of a cluster. The other arguments are those of `run`.

    Raises `UserError` for a mistake in any cell, before training starts. If a cell fails, the
    others still run, and `RunError` is raised at the end.

    Example:
        results = ntb.run_grid("binary-adding", ["lif", "tclif"], seeds=3, jobs=2)
    """
    values = {**(settings or {}), **keys}
    for key, listed in (grid or {}).items():
        if key in values:
            raise UserError(f"{key} is set twice: by itself, and in `grid`.")
        values[key] = several(f"grid[{key!r}]", listed)
    file = Path(config) if config else None
    found = expand(
        as_list(tasks),
        as_list(plugins),
        values,
        file,
        seeds,
        match_params=match_params,
        data_dir=data_dir,
        by_data=True,
    )
    screen = Screen(quiet=not progress, log_to=log_to)
    for note in dict.fromkeys(found.notes):
        screen.say(note)
    for reason in dict.fromkeys(found.skipped):
        screen.say(f"Skipped: {reason}")
    devices = [run.keys.device for cell in found.cells for run in runs_of(cell)]
    with open_slots(devices, jobs, ray) as slots:
        outcomes = run_cells(found.cells, Path(out), data_dir, slots, screen)
    raise_failures(found.cells, outcomes)
    return [outcome for outcome in outcomes if isinstance(outcome, Result)]


def run_cells(
    cells: Sequence[Settings],
    out: Path,
    data_dir: PathLike | None,
    slots: Sequence[Slot],
    screen: Screen,
    on_result: Callable[[str, Result], None] | None = None,
) -> list[Outcome]:
    """Train the cells, and return each one's result or error. A single cell's error is raised.

    A cell with `folds` is a run for each, and its result is their mean. `on_result(label, result)`
    is called as each cell ends, and may print.
    """
    runs = [(n, run) for n, cell in enumerate(cells) for run in runs_of(cell)]
    refuse_too_many(len(runs))
    names, outcomes = labels(cells), dict[int, Outcome]()
    left = collections.Counter(n for n, _ in runs)
    ended: dict[int, dict[int, Outcome]] = collections.defaultdict(dict)

    def collect(number: int, outcome: Outcome) -> None:
        n = runs[number][0]
        ended[n][number] = outcome
        if len(ended[n]) == left[n]:
            own = [ended[n][k] for k in sorted(ended[n])]
            errors = [error for error in own if isinstance(error, Exception)]
            if errors and len(cells) == 1:
                raise errors[0]
            results = [result for result in own if isinstance(result, Result)]
            outcomes[n] = whole = errors[0] if errors else as_one(results)
            if on_result and isinstance(whole, Result):
                with screen.paused():
                    on_result(names[n], whole)

    _run_each([run for _, run in runs], out, data_dir, slots, screen, collect)
    return [outcomes[n] for n in range(len(cells))]


def _run_each(
    cells: Sequence[Settings],
    out: Path,
    data_dir: PathLike | None,
    slots: Sequence[Slot],
    screen: Screen,
    on_end: Callable[[int, Outcome], None],
) -> None:
    names, is_single = labels(cells), len(cells) == 1

    def run_one(number: int, call: Call) -> Result:
        line = ProgressLine(screen, "" if is_single else names[number])
        with closing(line), closing(FileAccess()) as files:
            return call(functools.partial(_execute, cells[number], out, data_dir), line, files)

    total = ProgressLine(screen)
    ended = run_in_pool(
        run_one, len(cells), slots, lambda n, text: screen.say(f"{names[n]}: {text}")
    )
    with screen, closing(total), closing(ended):
        for count, (number, outcome) in enumerate(ended, 1):
            if is_single and isinstance(outcome, Exception):
                raise outcome
            if not is_single:
                total.say(f"[{count}/{len(cells)}] {_status_line(names[number], outcome)}")
                total.show(count, len(cells), f"{count} of {len(cells)} runs")
            if isinstance(outcome, Exception):
                traceback.clear_frames(outcome.__traceback__)  # They hold the network and data.
                outcome.__context__ = outcome.__cause__ = None
            on_end(number, outcome)


def raise_failures(cells: Sequence[Settings], outcomes: Sequence[Outcome]) -> None:
    """Raise one `RunError` that lists the cells that failed, if any did."""
    failed = [
        f"\n  {label}: {str(outcome).strip().rpartition(chr(10))[2]}"
        for label, outcome in zip(labels(cells), outcomes, strict=True)
        if isinstance(outcome, Exception) and not isinstance(outcome, Incompatible)
    ]
    if failed:
        raise RunError(f"{len(failed)} of {len(cells)} runs failed.{''.join(failed)}")


def labels(cells: Sequence[Settings]) -> list[str]:
    """Return each cell's label, with the values that set it apart from cells of the same label."""
    seen: dict[str, dict[str, set[str]]] = collections.defaultdict(dict)
    typed = [{key: as_typed(value) for key, value in cell.flat().items()} for cell in cells]
    for cell, values in zip(cells, typed, strict=True):
        for key, value in values.items():
            seen[cell.label()].setdefault(key, set()).add(value)
    return [
        cell.label()
        + "".join(f" {k}={v}" for k, v in values.items() if len(seen[cell.label()][k]) > 1)
        for cell, values in zip(cells, typed, strict=True)
    ]


def _execute(
    settings: Settings, out: Path, data_dir: PathLike | None, line: ProgressLine, files: FileAccess
) -> Result:
    return execute(settings, out, data_dir, Progress(line), files)


def _status_line(label: str, outcome: Outcome) -> str:
    if isinstance(outcome, Result):
        return (
            f"{label}: test {outcome.metric} {beside_chance(outcome.test, outcome.get('chance'))}"
        )
    if isinstance(outcome, Incompatible):
        return f"Skipped: {label}: {outcome}"
    if isinstance(outcome, UserError | RunError):
        return f"Failed: {label}: {outcome}"
    return f"Failed: {label}: {''.join(traceback.format_exception(outcome))}"
