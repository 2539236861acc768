"""Confidence intervals over seeds, and paired tests against a baseline."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..base.digits import score_text
from ..base.intervals import CONFIDENCE, half_width
from .comparison import Comparison, Contender
from .tables import Entry, Heading, Table, name_entry, score_entry, task_entry

_FEWEST_TASKS = 6
"""With fewer, no signed-rank test can reach p < 0.05."""
_SEEDS_ONLY = "They cover the spread over seeds, and not the sampling error of the test split."


class _Test(NamedTuple):
    entries: list[Entry]
    """The row up to its p-value."""
    p: float | None
    is_better: bool
    obstacle: str = ""
    """Why there is no p-value."""


def intervals(comparison: Comparison) -> Table:
    return Table(
        "Confidence intervals",
        f"Mean ± standard deviation (seeds), and Student's t intervals of the mean. {_SEEDS_ONLY}",
        [
            *(Heading(name, numeric=False) for name in ("method", "task")),
            *map(Heading, ("test", f"{CONFIDENCE} % interval")),
        ],
        [
            [
                name_entry(comparison, cell),
                task_entry(comparison, task),
                score_entry(comparison, cell),
                _interval([r.test for r in cell.group.records], cell.group.mean("test")),
            ]
            for task, cells in comparison.tasks.items()
            for cell in cells
        ],
    )


def tests(comparison: Comparison) -> Table:
    pairs = [
        (cell, baseline)
        for cells in comparison.tasks.values()
        for cell in cells
        if (baseline := comparison.baseline(cell)) and baseline.row != cell.row
    ]
    found = [_over_seeds(comparison, *pair) for pair in pairs]
    found += _over_tasks(comparison, pairs)
    values = [test.p for test in found if test.p is not None]
    adjusted = iter(_adjusted(values))
    return Table(
        "Paired tests",
        "Each difference is the method's test score less the baseline's. Two-sided t-tests, paired "
        f"by seed. {_SEEDS_ONLY} Adjusted p is by Benjamini and Hochberg, over all "
        f"{len(values)} of these tests, and the outcome is at a false discovery rate of "
        f"{100 - CONFIDENCE} %.",
        [
            *(Heading(name, numeric=False) for name in ("method", "task", "baseline")),
            *map(Heading, ("pairs", "difference", f"{CONFIDENCE} % interval", "p", "adjusted p")),
            Heading("outcome", numeric=False),
        ],
        [_row(test, None if test.p is None else next(adjusted)) for test in found],
    )


def _over_seeds(comparison: Comparison, cell: Contender, baseline: Contender) -> _Test:
    from scipy import stats

    ours, theirs = ({r.config.seed: r.test for r in c.group.records} for c in (cell, baseline))
    seeds, like = sorted(ours.keys() & theirs.keys()), baseline.group.mean("test")
    first, second = ([scores[seed] for seed in seeds] for scores in (ours, theirs))
    gaps = [a - b for a, b in zip(first, second, strict=True)]
    gap, p, obstacle = statistics.fmean(gaps) if gaps else None, None, ""
    if len(seeds) < 2:
        obstacle = "A test needs two or more seeds that both methods have."
    elif statistics.stdev(gaps) <= 1e-11 * max(map(abs, first + second)):
        obstacle = "Every seed gives the same difference, so a t-test does not apply."
    else:
        p = float(stats.ttest_rel(first, second).pvalue)
    entries = [
        name_entry(comparison, cell),
        task_entry(comparison, cell.column),
        Entry(str(baseline)),
        Entry(str(len(seeds)), {"": len(seeds)}),
        replace(_difference(gap, like), notes=score_entry(comparison, cell).notes),
        Entry() if obstacle else _interval(gaps, like, "+"),
    ]
    return _Test(entries, p, comparison.sign(cell.column) * (gap or 0) < 0, obstacle)


def _over_tasks(
    comparison: Comparison, pairs: Sequence[tuple[Contender, Contender]]
) -> Iterator[_Test]:
    """Yield a signed-rank test for each method that meets one baseline on enough data sets."""
    series = defaultdict(list)
    for cell, baseline in pairs:
        series[str(cell), str(baseline), cell.column.metric].append((cell, baseline))
    for (_, against, metric), own in series.items():
        by_name = defaultdict(list)  # Variants of one data set are not independent.
        for cell, baseline in own:
            by_name[cell.column.task].append(cell.group.mean("test") - baseline.group.mean("test"))
        # Rounded, so that floating-point error breaks no tie.
        gaps = [float(f"{statistics.fmean(found):.9g}") for found in by_name.values()]
        if len(gaps) < _FEWEST_TASKS:
            continue
        from scipy import stats

        unequal, cell = [gap for gap in gaps if gap], own[0][0]
        p = float(stats.wilcoxon(unequal).pvalue) if unequal else 1.0
        ranks = stats.rankdata([abs(gap) for gap in unequal])
        lean = sum(rank if gap > 0 else -rank for rank, gap in zip(ranks, unequal, strict=True))
        note = "Wilcoxon's signed-rank test, on each data set's mean over seeds."
        entries = [
            name_entry(comparison, cell),
            Entry(f"all {len(gaps)} data sets, {metric}", notes=[note]),
            Entry(against),
            Entry(str(len(gaps)), {"": len(gaps)}),
            _difference(statistics.fmean(gaps), cell.group.mean("test")),
            Entry(),
        ]
        yield _Test(entries, p, comparison.sign(cell.column) * lean < 0)


def _adjusted(values: Sequence[float]) -> list[float]:
    if not values:
        return []
    from scipy import stats

    return stats.false_discovery_control(values).reshape(-1).tolist()


def _row(test: _Test, adjusted: float | None) -> list[Entry]:
    if test.p is None or adjusted is None:
        return [*test.entries, Entry(), Entry(), Entry("not tested", notes=[test.obstacle])]
    is_shown = adjusted < (100 - CONFIDENCE) / 100
    outcome = ("better" if test.is_better else "worse") if is_shown else "undecided"
    values = (Entry("< 0.001" if p < 0.001 else f"{p:.3f}", {"": p}) for p in (test.p, adjusted))
    return [*test.entries, *values, Entry(outcome)]


def _difference(gap: float | None, like: float) -> Entry:
    return Entry() if gap is None else Entry(score_text(gap, like, "+"), {"": gap})


def _interval(values: Sequence[float], like: float, sign: str = "") -> Entry:
    if (half := half_width(values)) is None:
        return Entry()
    low, high = (statistics.fmean(values) + end for end in (-half, half))
    text = f"{score_text(low, like, sign)} to {score_text(high, like, sign)}"
    return Entry(text, {"low": low, "high": high})
