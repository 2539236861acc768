"""`ntb.probe`: trains the three rules, judges them, and saves the report and its figures."""

import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import torch

from ..base.checkpoints import FORMAT
from ..base.errors import RunError, UserError
from ..base.files import PathLike, replacing
from ..network.network import Network
from ..plugin.registry import PluginRef
from ..runs.config.assembly import load_task
from ..runs.config.folds import runs_of
from ..runs.config.grid import as_list
from ..runs.config.settings import Settings
from ..runs.store.results import Result
from ..runs.studies.campaign import Outcome, raise_failures, run_cells
from ..runs.train.outcome import SILENT_BELOW
from ..runs.train.progress import Screen
from ..runs.train.targets import all_targets, chosen_metric
from ..runs.workers.pool import open_slots
from ..trained.loading import load_model
from . import figures
from .frames import examples
from .plan import plan
from .verdict import FULL, RULES, default_margin, judge


def probe(
    task: PluginRef | None = None,
    plugins: Sequence[PluginRef] | PluginRef = (),
    *,
    seeds: int | None = None,
    margin: float | None = None,
    jobs: int | None = None,
    ray: str | None = None,
    config: PathLike | None = None,
    out: PathLike = "runs",
    data_dir: PathLike | None = None,
    match_params: bool = False,
    progress: bool = True,
    settings: Mapping[str, Any] | None = None,
    **keys: Any,
) -> Result:
    """Find out whether a task needs temporal processing, as `ntb probe` does.

    Trains one network under `stbp`, `sdbp` and `notd`, by default over three seeds. `margin` is the
    largest gain that still counts as comparable; the other arguments are those of `run_grid`.
    Returns the content of `probe.json`, and raises `RunError` if any of the runs fails.

    >>> ntb.probe("walks.csv", plugins=["plif"]).verdict
    """
    check_margin(margin)
    cells = plan(
        [task] if task else [],
        as_list(plugins),
        {**(settings or {}), **keys},
        Path(config) if config else None,
        seeds,
        match_params=match_params,
        data_dir=data_dir,
    )
    with open_slots([cell.keys.device for cell in cells], jobs, ray) as slots:
        outcomes = run_cells(cells, Path(out), data_dir, slots, Screen(quiet=not progress))
    return conclude(cells, outcomes, margin, data_dir)


def check_margin(margin: float | None) -> None:
    if margin is not None and not 0 <= margin < math.inf:
        raise UserError(f"margin = {margin}: expected 0 or more, in the unit of the task's metric.")


def conclude(
    cells: Sequence[Settings],
    outcomes: Sequence[Outcome],
    margin: float | None,
    data_dir: PathLike | None,
) -> Result:
    """Judge the results of `plan`'s cells, and save the report and its figures beside the runs."""
    first, means = runs_of(cells[0])[0], _results(cells, outcomes)
    results = [run for mean in means for run in mean.get("folds", [mean])]
    runs = {rule: [r for r in results if r.methods["rule"] == rule] for rule in RULES}
    scores = {rule: [r.test for r in means if r.methods["rule"] == rule] for rule in RULES}
    with torch.random.fork_rng(devices=[]):
        task, data = load_task(first, data_dir)
        metric, chance = chosen_metric(task, first.keys), means[0].chance
        if margin is None:
            targets = all_targets(task, data.test, first.keys.batch_size)
            count = int(task.target_objective.labelled(targets).count_nonzero())
            margin = default_margin(metric, scores[FULL], chance, count * first.keys.folds)
        verdict = judge(
            scores,
            margin=margin,
            chance=chance,
            higher_is_better=metric.higher_is_better,
            silent=[rule for rule, own in runs.items() if any(map(_has_silent_layer, own))],
        )
        report = {
            "format": FORMAT,
            "task": first.task_name,
            "config": cells[0].config(),
            "metric": metric.name,
            "higher_is_better": metric.higher_is_better,
            "unit": metric.unit,
            "seeds": [r.config["seed"] for r in means if r.methods["rule"] == FULL],
            "scores": scores,
            "chance": chance,
            "margin": margin,
            "comparisons": [comparison._asdict() for comparison in verdict.comparisons],
            "criteria": verdict.criteria,
            "verdict": verdict.finding,
            "reason": verdict.reason,
            "caveat": data.caveat,
            "runs": {rule: [run.folder.name for run in own] for rule, own in runs.items()},
        }
        drawn = {"scores.png": figures.score_bars(report)}
        names_classes = (
            task.follows_objective and task.target_objective.target.objective == "classify"
        )
        if data.frame and names_classes and not task.per_step:
            networks = {rule: _load_network(own[0], first, data_dir) for rule, own in runs.items()}
            drawn["frames.png"] = figures.confident_frames(
                examples(networks, data.test, first.keys.batch_size),
                data.frame,
                data.class_names or [str(number) for number in range(data.classes)],
            )
    return _save(Result(report | {"figures": list(drawn)}, _folder(results, margin)), drawn)


def _results(cells: Sequence[Settings], outcomes: Sequence[Outcome]) -> list[Result]:
    """Return the results, or raise if any run failed: a verdict needs them all."""
    for outcome in outcomes:
        if isinstance(outcome, UserError):
            raise outcome
    raise_failures(cells, outcomes)
    return [outcome for outcome in outcomes if isinstance(outcome, Result)]


def _has_silent_layer(result: Result) -> bool:
    rates = (layer["firing_rate"] for layer in result.energy["layers"])
    return any(rate is not None and rate < SILENT_BELOW for rate in rates)


def _load_network(run: Result, cell: Settings, data_dir: PathLike | None) -> Network:
    plugins = [choice.component for choice in cell.choices]
    device, backend = cell.keys.device, cell.keys.backend
    model = load_model(run.folder, plugins, device=device, backend=backend, data_dir=data_dir)
    return model.network


def _folder(results: Sequence[Result], margin: float) -> Path:
    names = [result.folder.name for result in results]
    digest = hashlib.sha256(json.dumps([names, margin]).encode()).hexdigest()
    readable = names[0].rpartition("-")[0].rpartition("-seed-")[0]
    return results[0].folder.with_name(f"probe-{readable}-{digest[:12]}".replace("--", "-"))


def _save(report: Result, drawn: Mapping[str, figures.Figure]) -> Result:
    try:
        report.folder.mkdir(exist_ok=True)
        with filelock.FileLock(report.folder / ".lock"):
            for name, figure in drawn.items():
                with replacing(report.folder / name) as draft:
                    figure.savefig(draft, format="png", dpi=150)
            with replacing(report.folder / "probe.json") as draft:
                draft.write_text(json.dumps(report, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise RunError(f"Cannot write to {report.folder}: {error.strerror}.") from None
    return report
