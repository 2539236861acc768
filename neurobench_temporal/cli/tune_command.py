"""`ntb tune`."""

from __future__ import annotations

import json
import shlex
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from ..base.digits import beside_chance
from ..base.errors import RunError, UserError
from .assignments import grouped
from .training_options import Request, training_options

if TYPE_CHECKING:
    from ..plugin.component import Space
    from ..runs.config.settings import Settings


@click.command("tune")
@training_options(without=["commands", "seeds", "log_to"])
@click.option(
    "--trials",
    type=click.IntRange(1, 10_000),
    default=30,
    show_default=True,
    help="The number of trials in each search.",
)
@click.option(
    "--search",
    "searches",
    multiple=True,
    metavar="KEY=LOW..HIGH",
    help="Add a key to the search, or replace its range. log:LOW..HIGH is a log scale; "
    "several of one key list its values.",
)
def tune_command(request: Request, trials: int, searches: Sequence[str]) -> None:
    """Search settings on the validation split, and write the best as a config.

    Each run of a grid gets its own search. A key given with --set is not searched.
    An interrupted search resumes, and more --trials extend one.
    """
    from ..runs.config.grid import refuse_unused
    from ..runs.studies.campaign import labels, raise_failures
    from ..runs.studies.search import Search
    from ..runs.studies.search_space import read_space, space_of
    from ..runs.train.progress import Screen

    listed = grouped(searches, "--search", "lr=log:0.0001..0.01")
    asked = {key: read_space(key, texts) for key, texts in listed.items()}
    grid = request.expand()
    refuse_unused(asked, list(grid.used))
    spaces = [space_of(cell, request.values, asked) for cell in grid.cells]
    plans = list(zip(labels(grid.cells), grid.cells, spaces, strict=True))
    if request.dry_run:
        for label, cell, space in plans:
            typed = {key: _as_typed(values) for key, values in space.items()}
            lines = [f"{label}: {trials} trials", *(f"  {key}: {v}" for key, v in typed.items())]
            as_json = json.dumps({"config": cell.config(), "trials": trials, "search": typed})
            click.echo(as_json if request.as_json else "\n".join(lines))
        return
    screen, outcomes = Screen(), list[Any]()
    with request.slots(grid.cells[:1] * trials) as slots:
        for label, cell, space in plans:
            screen.say(label)
            try:
                best = Search(cell, space, request.out, request.data_dir).run(trials, slots, screen)
            except (UserError, RunError) as error:
                if len(plans) == 1:
                    raise
                screen.say(f"Failed: {label}: {error}")
                outcomes.append(error)
            else:
                outcomes.append(best)
                as_json = json.dumps({"label": label, **best})
                click.echo(
                    as_json if request.as_json else _summary(label, cell, best), request.stdout
                )
    raise_failures(grid.cells, outcomes)


def _as_typed(space: Space) -> str:
    from ..plugin.component import Between
    from ..plugin.options import as_typed

    if isinstance(space, Between):
        return f"{'log:' if space.log else ''}{space.low:g}..{space.high:g}"
    return " or ".join(map(as_typed, space))


def _summary(label: str, cell: Settings, best: Mapping[str, Any]) -> str:
    from ..plugin.options import as_typed
    from .dry_run import reference_to

    words = ["ntb", "run", "--config", best["config"]]
    for component in (choice.component for choice in cell.choices):
        if (reference := reference_to(component)) != component.name:
            words += ["--task" if component.kind == "task" else "--plugin", reference]
    score = beside_chance(best["valid"], best["chance"])
    return "\n".join(
        [
            f"{label}: valid {best['metric']} {score} in trial {best['trial']} "
            f"of {best['trials']} ({best['complete']} ran to the end)",
            *(f"  {key} = {as_typed(value)}" for key, value in best["values"].items()),
            f"For a test score: {shlex.join(words)}\n",
        ]
    )
