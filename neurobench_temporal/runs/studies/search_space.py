"""Builds a search space: the keys that a search varies, and their ranges or values."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from ...base.errors import UserError
from ...contracts.task import Task
from ...plugin.component import Between, Space
from ...plugin.ownership import owners, qualify
from ..config.grid import cross
from ..config.keys import RunKeys, TrainingKeys
from ..config.settings import Settings, Source

_LR_FACTOR = 10
_RANGE = re.compile(r"(?P<log>log:)?\s*(?P<low>[^:]+?)\.\.(?P<high>.+)", re.IGNORECASE)


def read_space(key: str, texts: Sequence[str]) -> Space:
    """Parse the `--search` values of a key: one `LOW..HIGH` or `log:LOW..HIGH`, or a list."""
    if len(texts) > 1:
        return texts
    try:
        ends: Any = _RANGE.fullmatch(texts[0])
        low, high = float(ends["low"]), float(ends["high"])
    except (TypeError, ValueError):
        raise UserError(
            f"--search {key}={texts[0]}: expected LOW..HIGH or log:LOW..HIGH. "
            "To search among values, repeat --search with each."
        ) from None
    return Between(low, high, log=bool(ends["log"]))


def space_of(
    start: Settings, fixed: Collection[str], asked: Mapping[str, Space]
) -> dict[str, Space]:
    """Return the default space (lr and declared options), less `fixed`, updated with `asked`."""
    task = start.task.component
    components = [choice.component for choice in start.choices]

    def qualified(keys: Collection[str]) -> dict[str, str]:
        mine = [key for key in keys if key in RunKeys.model_fields or owners(key, components)]
        return {qualify(key, components, RunKeys.model_fields): key for key in mine}

    # Around the starting value, since a good rate depends on the optimiser and the task.
    lr = start.keys.lr
    space: dict[str, Space] = {"lr": Between(lr / _LR_FACTOR, lr * _LR_FACTOR, log=True)}
    space |= {f"{c.name}.{key}": s for c in components for key, s in c.search_space().items()}
    for key in qualified(fixed):
        space.pop(key, None)
    for full, key in qualified(asked).items():
        if full in qualified(fixed):
            raise UserError(f"{key} is both set and searched. Choose one.")
        # A task's options choose its data, and a search over those would pick the easiest.
        owner, _, name = full.rpartition(".")
        is_data = owner == task.name and name not in {
            *Task.options.model_fields,
            *task.search_space(),
        }
        is_common = full in ("epochs", "select_by")
        if is_data or is_common or not (full in TrainingKeys.model_fields or owner):
            raise UserError(f"{key} cannot be searched: it is the same for all trials.")
        space[full] = asked[key]
    if not space:
        raise UserError(f"Nothing is left to search for {start.label()}. Add a --search.")
    return {key: _checked(start, key, values) for key, values in space.items()}


def with_values(start: Settings, values: Mapping[str, Any]) -> Settings:
    """Return `start` with some values replaced, checked as any run's are."""
    methods = [choice.component for choice in start.methods.values()]
    grid = cross([start.task.component], methods, [Source("search", {**start.flat(), **values})], 1)
    if grid.skipped:
        raise UserError(grid.skipped[0])
    return grid.cells[0]


def _checked(start: Settings, key: str, space: Space) -> Space:
    """Convert a space to the key's type. Raise `UserError` for a value that the key refuses."""
    given = (space.low, space.high) if isinstance(space, Between) else space
    values = [with_values(start, {key: value}).flat()[key] for value in given]
    if not isinstance(space, Between):
        if not values:
            raise UserError(f"There are no values to search for {key}.")
        return list(dict.fromkeys(values))
    if type(values[0]) not in (int, float):
        raise UserError(f"{key} is not one number, so it has no range. List its values instead.")
    return Between(values[0], values[1], space.log)
