"""What `result.json` says about a trained network."""

import importlib.metadata
import platform
import statistics
from typing import Any

import torch

from ...contracts.architecture import Architecture
from ...energy import estimate_energy
from ...plugin.registry import DISTRIBUTION, installed
from ..config.settings import Settings
from .chance import chance_scores, last_value_scores
from .evaluation import predict_split
from .solving import learns_from_valid
from .training import Trainer
from .transfer import describe_start

SILENT_BELOW = 1e-4
_SATURATED_ABOVE = 0.95


def summarize(settings: Settings, trainer: Trainer) -> dict[str, Any]:
    """Scores and energy at the epoch with the best validation score."""
    network, best, test = trainer.network, trainer.best, trainer.data.test
    trainer.return_to_best()
    trainer.seed_test()
    energy = estimate_energy(network, test, settings.keys.batch_size, settings.keys)
    layers = network.spiking_layers()
    cell = None if trainer.data.caveat else settings.published
    return {
        "methods": {kind: choice.component.name for kind, choice in settings.methods.items()},
        "metric": trainer.metric.name,
        "higher_is_better": trainer.metric.higher_is_better,
        "unit": trainer.metric.unit,
        "valid": best["valid"],
        "test": best["test"],
        "test_best": trainer.best_by("test")["test"],
        "best_epoch": best["epoch"],
        "last_epoch": len(trainer.history),
        "learned_from_valid": learns_from_valid(network, trainer.data, settings.keys),
        **_test_metrics(trainer),
        "published": cell
        and {
            "study": settings.keys.recipe,
            **{key: getattr(cell, key) for key in ("table", "value", "statistic", "inferred")},
            "caveat": cell.caveat,
            "remarks": list(cell.remarks),
        },
        **({"init_from": describe_start(settings, trainer.data)} if settings.start else {}),
        "parameters": network.parameter_count(),
        "receptive_field": network.body.receptive_field,
        "backends": {name: layer.backend_used for name, layer in layers.items()},
        "plan": trainer.plan().describe(),
        "seconds_per_step": statistics.median(row["seconds_per_step"] for row in trainer.history),
        "seconds": sum(row["seconds"] for row in trainer.history),
        "device": str(trainer.device),
        "threads": torch.get_num_threads(),
        "energy": energy,
        "warnings": list(trainer.data.warnings)
        + [
            warning
            for row in energy["layers"]
            if row["firing_rate"] is not None
            and (warning := rate_warning(row["name"], row["firing_rate"]))
        ],
        "versions": _versions(settings),
    }


def _test_metrics(trainer: Trainer) -> dict[str, Any]:
    """Every metric on the test split, each beside chance, and the counts that reports draw."""
    task, data, size = trainer.network.task, trainer.data, trainer.keys.batch_size
    objective, offered = task.target_objective, task.offered_metrics()
    scores, tally = {trainer.metric.name: trainer.best["test"]}, {}
    if task.follows_objective:
        trainer.seed_test()
        own, _, *pairs = predict_split(trainer.network, data.test, size)
        measured = {n: own if n == task.metric else objective.measure(n, *pairs) for n in offered}
        scores, tally = measured | scores, objective.tally(*pairs)
    chance, last_value = chance_scores(task, data, size), last_value_scores(task, data, size)
    return {
        "chance": chance.get(trainer.metric.name),
        "metrics": scores,
        "chance_metrics": chance,
        **({"last_value_metrics": last_value} if last_value else {}),
        "metric_kinds": {
            m.name: {"higher_is_better": m.higher_is_better, "unit": m.unit}
            for m in offered.values()
        },
        **tally,
    }


def rate_warning(layer: str, rate: float) -> str | None:
    if rate < SILENT_BELOW:
        return f"{layer} is silent (firing rate {rate:.2g}). Try a lower threshold."
    if rate > _SATURATED_ABOVE:
        return (
            f"{layer} is saturated (firing rate {rate:.2g}). Try a higher threshold or a lower lr."
        )
    return None


def receptive_field_notice(body: Architecture, steps: int) -> str | None:
    field = body.receptive_field
    if field is None or field >= steps:
        return None
    return (
        f"Note: the receptive field of {body.name} is {field:,} steps, and sequences have "
        f"{steps:,}. The last output cannot see the first {steps - field:,}."
    )


def _versions(settings: Settings) -> dict[str, str]:
    providers = {installed().packages.get(choice.component.name) for choice in settings.choices}
    packages = [
        DISTRIBUTION,
        "torch",
        "numpy",
        "numba",
        settings.keys.backend,
        *sorted(filter(None, providers)),
    ]
    return {"python": platform.python_version()} | {
        package: found.version
        for package in packages
        for found in importlib.metadata.distributions(name=package)
    }
