"""The runs of `ntb compare`: some networks, and a baseline on the same tasks and seeds."""

from collections.abc import Mapping, Sequence
from typing import Any

from ..base.errors import UserError
from ..base.files import PathLike
from ..plugin.ownership import METHOD_KINDS, owners
from ..plugin.registry import PluginRef, installed
from ..runs.config.config_file import Several
from ..runs.config.grid import Grid, expand
from ..runs.config.keys import RunKeys

SEEDS = 5


def plan_rivals(
    tasks: Sequence[PluginRef],
    plugins: Sequence[PluginRef],
    against: PluginRef,
    values: Mapping[str, Any],
    seeds: int | None,
    *,
    match_params: bool = False,
    data_dir: PathLike | None = None,
) -> tuple[Grid, Grid]:
    """Return the runs of `plugins`, and those of the baseline `against`.

    The baseline gets the tasks' options, each key that has one value, and options written as
    `BASELINE.option`. It keeps its own value of a key that the others vary.
    """
    rival = installed().resolve(against, *METHOD_KINDS)
    if seeds is None:
        seeds = 1 if isinstance(values.get("seed"), Several) else SEEDS

    def grid(methods: Sequence[PluginRef], given: Mapping[str, Any]) -> Grid:
        return expand(
            tasks, methods, given, None, seeds, match_params=match_params, data_dir=data_dir
        )

    its_own = {key: value for key, value in values.items() if "." in key and owners(key, rival)}
    ours = grid(plugins, {key: value for key, value in values.items() if key not in its_own})
    used_tasks = [cell.task.component for cell in ours.cells]
    shared = {
        key: value
        for key, value in values.items()
        if owners(key, used_tasks)
        or key in ("seed", "folds", "fold", "select_by", "shuffle_steps")
        or (key in RunKeys.model_fields and not isinstance(value, Several))
    }
    if not all(getattr(method, "takes_recurrent", True) for method in rival):
        shared.pop("recurrent", None)
    theirs = grid(rival, shared | its_own)
    networks = [{tuple(cell.config()["plugins"]) for cell in g.cells} for g in (ours, theirs)]
    if len(rival) > 1 or any(isinstance(value, Several) for value in its_own.values()):
        raise UserError("The baseline is one network: name one plugin, with one value an option.")
    if networks[0] & networks[1]:
        raise UserError(
            f"{rival[0].name} is on both sides. Name another --plugin or --against. To compare "
            "settings of one method, use `ntb run`, and then `ntb report --against`."
        )
    return ours, theirs
