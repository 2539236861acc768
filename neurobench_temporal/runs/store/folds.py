"""One result for all the runs of a cross-validation."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

_MEANS = ("valid", "test", "chance", "metrics", "chance_metrics", "last_value_metrics")
_SHARED = ("format", "methods", "metric", "higher_is_better", "unit", "metric_kinds")


def mean_over(folds: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the mean scores of the folds' results, with those results under `folds`."""
    first = folds[0]
    return {
        **{key: first[key] for key in _SHARED if key in first},
        "config": first["config"] | {"fold": 0},
        **{key: _mean([fold[key] for fold in folds]) for key in _MEANS if key in first},
        "test_std": statistics.stdev(fold["test"] for fold in folds),
        "warnings": list(dict.fromkeys(text for fold in folds for text in fold["warnings"])),
        "folds": list(folds),
    }


def _mean(values: Sequence[Any]) -> Any:
    if isinstance(values[0], Mapping):
        return {key: _mean([own.get(key) for own in values]) for key in values[0]}
    return None if None in values else statistics.fmean(values)
