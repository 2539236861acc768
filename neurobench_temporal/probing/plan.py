"""The runs of a probe: the same settings under each of the three rules."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..base.errors import UserError
from ..base.files import PathLike
from ..contracts.combinations import check_combination
from ..plugin.component import Choice
from ..plugin.registry import PluginRef, installed
from ..runs.config.config_file import ConfigFile, Several, read_config
from ..runs.config.grid import expand
from ..runs.config.settings import Settings
from .verdict import FULL, RULES

SEEDS = 3


def plan(
    tasks: Sequence[PluginRef],
    plugins: Sequence[PluginRef],
    values: Mapping[str, Any],
    config: Path | None = None,
    seeds: int | None = None,
    *,
    match_params: bool = False,
    data_dir: PathLike | None = None,
) -> list[Settings]:
    """Return the settings of the three rules for each seed. All use the recipe of `stbp`."""
    if seeds is None:
        in_file = read_config(config) if config else ConfigFile([], [], {})
        if in_file.seeds == 1 and not isinstance({**in_file.values, **values}.get("seed"), Several):
            seeds = SEEDS
    grid = expand(
        tasks, [*plugins, FULL], values, config, seeds, match_params=match_params, data_dir=data_dir
    )
    if grid.skipped or len({repr(cell.config() | {"seed": 0}) for cell in grid.cells}) > 1:
        raise UserError(
            f"A probe trains one network under {', '.join(RULES)}: "
            "name one task, one plugin of each kind, one value of each key, and no learning rule."
        )
    return [_with_rule(rule, cell) for cell in grid.cells for rule in RULES]


def _with_rule(name: str, cell: Settings) -> Settings:
    rule = installed().find(name, "rule")
    if rule is cell.methods["rule"].component:
        return cell
    keys, origins = cell.keys, cell.origins
    if keys.recurrent and not rule.keeps_state:  # Recurrence would carry state through time.
        keys = keys.model_copy(update={"recurrent": False})
        origins = {**origins, "recurrent": f"rule {name}"}
    check_combination(cell.methods["neuron"].component, rule, keys.recurrent)
    methods = {**cell.methods, "rule": Choice(rule, dict(rule.options.parse({})))}
    return replace(cell, methods=methods, keys=keys, origins=origins, published=None)
