"""Score against cost: the Pareto front of each task, and the table that marks it."""

from collections.abc import Iterator
from typing import NamedTuple

from .comparison import Column, Comparison, Contender
from .tables import (
    ENERGY,
    Entry,
    Heading,
    Table,
    count_entry,
    energy_entry,
    name_entry,
    number_entry,
    score_entry,
    task_entry,
)


class Place(NamedTuple):
    """A point of the Pareto front. Equal runs share one."""

    number: int
    price: float | None
    """The extra energy for each unit of score gained over the point before it."""


def pareto_front(comparison: Comparison, task: Column) -> dict[Contender, Place]:
    """Return the runs that no other beats in both mean test score and energy, cheapest first.

    Runs at chance take no part, nor do those whose energy is unknown or counted in part.
    """
    sign = comparison.sign(task)
    points = {
        contender: (energy.mean, sign * contender.group.rounded_test)
        for contender in comparison.tasks[task]
        if (energy := contender.group.summary(ENERGY))
        and not any(record.energy.uncounted for record in contender.group.records)
        and not comparison.is_at_chance(contender)
    }
    places: dict[tuple[float, float], Place] = {}
    for cost, loss in sorted(set(points.values())):
        last = next(reversed(places), None)
        if last is None or loss < last[1]:
            price = (cost - last[0]) / (last[1] - loss) if last else None
            places[cost, loss] = Place(len(places) + 1, price)
    on_front = [contender for contender, point in points.items() if point in places]
    return {c: places[points[c]] for c in sorted(on_front, key=points.__getitem__)}


def tradeoff(comparison: Comparison) -> Table:
    return Table(
        "Score, parameters and energy",
        "Mean ± standard deviation (seeds); kB is the footprint. "
        "No row beats one on the Pareto front in both test "
        "score and estimated energy. The front is numbered from its cheapest row, and nJ per "
        "point is the extra energy of a step for each unit of score gained over the row before.",
        [
            *(Heading(name, numeric=False) for name in ("method", "task")),
            *map(Heading, ("test", "parameters", "kB", "nJ per step", "front", "nJ per point")),
        ],
        [row for task in comparison.tasks for row in _rows(comparison, task)],
    )


def _rows(comparison: Comparison, task: Column) -> Iterator[list[Entry]]:
    front = pareto_front(comparison, task)
    for contender in comparison.tasks[task]:
        place, price = front.get(contender, (None, None))
        footprint = contender.group.summary("energy.neurobench.Footprint")
        yield [
            name_entry(comparison, contender),
            task_entry(comparison, task),
            score_entry(comparison, contender),
            count_entry(contender.group.summary("parameters")),
            number_entry(footprint and footprint.mean / 1000),
            energy_entry(contender.group),
            Entry(str(place), {"": place}) if place else Entry(),
            number_entry(price),
        ]
