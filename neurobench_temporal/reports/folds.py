"""Makes one record of the runs of a cross-validation."""

import hashlib
import statistics
from collections import defaultdict
from collections.abc import Sequence

from ..runs.store.folds import mean_over
from .records import IGNORED_KEYS, Confusion, Record

_SCORES = {"config", "valid", "test", "chance", "warnings"}
_METRICS = {"metrics", "chance_metrics", "last_value_metrics"}


def join_folds(records: Sequence[Record], problems: list[str]) -> list[Record]:
    """Replace each complete set of folds with its mean. Other folds stay runs of their own."""
    joined, sets = [], defaultdict(list)
    for record in records:
        if record.config.fold:
            config = record.config.model_dump_json(exclude={"fold", *IGNORED_KEYS})
            task_code = record.plugin_sources.get(record.config.task)
            sets[config, record.source, task_code, record.label].append(record)
        else:
            joined.append(record)
    for found in sets.values():
        # Of a fold that was trained twice, the first by path counts, whatever its score.
        found.sort(key=lambda record: (record.folder is None, record.origin), reverse=True)
        distinct = {(record.config.fold, record.data.hash): record for record in found}
        folds, wanted = [distinct[key] for key in sorted(distinct)], found[0].config.folds
        numbers = [record.config.fold for record in folds]
        if wanted > 1 and numbers == [*range(1, wanted + 1)]:
            joined.append(_mean(folds))
            continue
        joined += found
        problems.append(
            f"There is no mean over folds for {folds[0].origin}: expected each of {wanted} folds "
            f"on one version of the data, found fold {', '.join(map(str, numbers))}."
        )
    return joined


def _mean(folds: list[Record]) -> Record:
    first = folds[0]
    means = mean_over([fold.model_dump(include=_SCORES | _METRICS) for fold in folds])
    costs = [cost for fold in folds if (cost := fold.energy.nj_per_step) is not None]
    data = hashlib.sha256("".join(fold.data.hash for fold in folds).encode()).hexdigest()
    return first.model_copy(
        update={key: means[key] for key in _SCORES | _METRICS}
        | {
            "config": first.config.model_copy(update={"fold": 0}),
            "data": first.data.model_copy(update={"hash": data}),
            "energy": first.energy.model_copy(
                update={"nj_per_step": statistics.fmean(costs) if costs else None}
            ),
            "confusion": _summed([fold.confusion for fold in folds]),
            "fold_records": folds,
        }
    )


def _summed(matrices: Sequence[Confusion | None]) -> Confusion | None:
    first = matrices[0]
    alike = [
        m for m in matrices if m and first and (m.rows, m.columns) == (first.rows, first.columns)
    ]
    if first is None or len(alike) < len(matrices):
        return None
    rows = zip(*(matrix.counts for matrix in alike), strict=True)
    counts = [[*map(sum, zip(*row, strict=True))] for row in rows]
    return first.model_copy(update={"counts": counts})
