"""`ntb.probe`: trains the rules and the reference, judges them, and saves the report."""

import hashlib
import json
import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
import torch

from ..base.checkpoints import FORMAT
from ..base.errors import RunError, UserError
from ..base.files import PathLike, replacing
from ..contracts.objective import Metric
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
from . import figures, needs
from .frames import examples
from .plan import plan
from .reference import NO_REFERENCE, Reference, plan_reference
from .sampling import scores_without_each_part
from .verdict import FULL, RULES, default_margin, judge


def probe(
    task: PluginRef | None = None,
    plugins: Sequence[PluginRef] | PluginRef = (),
    *,
    seeds: int | None = None,
    margin: float | None = None,
    reference: bool = True,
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
    """Find out whether a task needs memory, and whether it needs order, as `ntb probe` does.

    Trains one network under `stbp`, `sdbp` and `notd` for the paper's verdict, by default over
    three seeds. Unless `reference` is false, it also trains a network with a long memory on the
    data, on shuffled steps and without state. `margin` is the largest gain that counts as none; the
    other arguments are those of `run_grid`. Returns the content of `probe.json`, in which
    `needs_memory` and `needs_order` are True, False or None for undecided. Raises `RunError` if a
    run of the three rules fails.

    >>> ntb.probe("walks.csv").needs_order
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

    def train(runs: Sequence[Settings]) -> list[Outcome]:
        with open_slots([run.keys.device for run in runs], jobs, ray) as slots:
            return run_cells(runs, Path(out), data_dir, slots, Screen(quiet=not progress))

    planned = plan_reference(cells, data_dir) if reference else NO_REFERENCE
    return conclude(cells, planned, train, margin, data_dir)


def check_margin(margin: float | None) -> None:
    if margin is not None and not 0 <= margin < math.inf:
        raise UserError(f"margin = {margin}: expected 0 or more, in the unit of the task's metric.")


def conclude(
    cells: Sequence[Settings],
    reference: Reference,
    train: Callable[[Sequence[Settings]], Sequence[Outcome]],
    margin: float | None,
    data_dir: PathLike | None,
) -> Result:
    """Train and judge `plan`'s cells and the reference, and save the report beside the runs."""
    outcomes = train([*cells, *reference.cells])
    first, means = runs_of(cells[0])[0], _results(cells, outcomes[: len(cells)])
    results = [run for mean in means for run in _folds(mean)]
    runs = {rule: [r for r in results if r.methods["rule"] == rule] for rule in RULES}
    scores = {rule: [r.test for r in means if r.methods["rule"] == rule] for rule in RULES}
    with torch.random.fork_rng(devices=[]):
        task, data = load_task(first, data_dir)
        metric, chance = chosen_metric(task, first.keys), means[0].chance
        targets = all_targets(task, data.test, first.keys.batch_size)
        count = int(task.target_objective.labelled(targets).count_nonzero()) * first.keys.folds
        answers = _answers(
            reference, outcomes[len(cells) :], metric, margin, chance, count, scores[FULL], data_dir
        )
        if margin is None:
            margin = default_margin(metric, scores[FULL], chance, count)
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
            "per_step": task.per_step,
            "seeds": [r.config["seed"] for r in means if r.methods["rule"] == FULL],
            **answers,
            "network": means[0].methods,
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
    folder = _folder(results, [margin, answers["reference"]])
    return _save(Result(report | {"figures": list(drawn)}, folder), drawn)


def _answers(
    reference: Reference,
    outcomes: Sequence[Outcome],
    metric: Metric,
    margin: float | None,
    chance: float | None,
    targets: int,
    rival: Sequence[float],
    data_dir: PathLike | None,
) -> dict[str, Any]:
    """Return the entries of `probe.json` that rest on the reference network's `outcomes`."""
    described, remarks = None, list(reference.remarks)
    try:
        means = iter(_results(reference.cells, outcomes))
        trained = {form: [next(means) for _ in cells] for form, cells in reference.forms.items()}
    except (RunError, UserError) as error:
        trained, remarks = {}, [f"The reference network failed. {' '.join(str(error).split())}"]
    found = needs.undecided(" ".join(remarks))
    if trained:
        forms = {
            form: _scores(reference.forms[form][0], own, metric, data_dir)
            for form, own in trained.items()
        }
        if margin is None:
            margin = needs.default_margin(metric, forms[needs.ORDERED].seeds, chance, targets)
        found = needs.judge_needs(
            forms,
            metric,
            margin=margin,
            chance=chance,
            targets=targets,
            rival=rival,
            is_cut_short=reference.is_cut_short,
        )
        described = {
            "config": reference.cells[0].config(),
            "scores": {form: scores.seeds for form, scores in forms.items()},
            "margin": margin,
            "comparisons": [comparison._asdict() for comparison in found.comparisons],
            "remarks": remarks,
            "runs": {
                form: [run.folder.name for mean in own for run in _folds(mean)]
                for form, own in trained.items()
            },
        }
    return {
        "needs_memory": found.memory.needed,
        "needs_order": found.order.needed,
        "memory_reason": found.memory.reason,
        "order_reason": found.order.reason,
        "reference": described,
    }


def _scores(
    cell: Settings, means: Sequence[Result], metric: Metric, data_dir: PathLike | None
) -> needs.Scores:
    """Return the test scores of one form. `means` are its results, seed by seed."""
    without_parts = []
    for fold, *runs in zip(runs_of(cell), *map(_folds, means), strict=True):
        test, size = load_task(fold, data_dir)[1].test, cell.keys.batch_size
        networks = (_load_network(run, fold, data_dir) for run in runs)
        without_parts += [scores_without_each_part(n, test, size, metric.name) for n in networks]
    by_part = zip(*without_parts, strict=True)
    return needs.Scores([mean.test for mean in means], list(map(statistics.fmean, by_part)))


def _folds(mean: Result) -> list[Result]:
    return mean.get("folds", [mean])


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


def _folder(results: Sequence[Result], judged_by: Any) -> Path:
    names = [result.folder.name for result in results]
    digest = hashlib.sha256(json.dumps([names, judged_by]).encode()).hexdigest()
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
