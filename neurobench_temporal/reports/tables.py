"""Builds the tables of a report, independent of the output format."""

import itertools
import statistics
import string
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..base.digits import metric_heading, score_text
from ..runs.store.results import REFERENCES
from .budgets import budget_notes
from .comparison import Column, Comparison, Contender, Group, Row, Summary

ENERGY = "energy.nj_per_step"
_AT_CHANCE = "At chance: no better than a constant prediction, or too near to tell."
_STATISTICS = {"test_best": "best test epoch", "test": "test"}


@dataclass(frozen=True)
class Entry:
    """One cell of a table."""

    text: str = ""
    numbers: Mapping[str, float | None] = field(default_factory=dict)
    """The numbers in `text`, unrounded. The HTML page sorts by the first."""
    rank: float | None = None
    notes: Sequence[str] = ()
    is_own: bool = False
    """True for the name of a user's run that stands among shipped ones."""

    @property
    def emphasis(self) -> str:
        """The style: "own"; "best" or "second" if at most two entries share that rank; or ""."""
        if self.is_own:
            return "own"
        return {1: "best", 1.5: "best", 2: "second", 2.5: "second"}.get(self.rank or 0, "")


@dataclass(frozen=True)
class Heading:
    name: str
    above: Sequence[str] = ()
    """The heading's lines above `name`. Neighbouring columns with equal lines share them."""
    numeric: bool = True
    notes: Sequence[str] = ()

    def __str__(self) -> str:
        return " ".join([*self.above, self.name])


@dataclass(frozen=True)
class Table:
    title: str
    caption: str
    headings: Sequence[Heading]
    rows: Sequence[Sequence[Entry]]
    """The first entry of each row is its name."""
    footer: Sequence[Sequence[Entry]] = ()
    """Rows that stay below the others, such as chance. CSV has their numbers beside each score."""

    def marks(self) -> dict[str, str]:
        """Return the footnote mark of each note: a, b, …, z, aa, ab and so on."""
        marked: list[Heading | Entry] = [*self.headings, *itertools.chain(*self.rows)]
        notes = dict.fromkeys(note for item in marked for note in item.notes)
        letters = (itertools.product(string.ascii_lowercase, repeat=n) for n in itertools.count(1))
        return dict(zip(notes, map("".join, itertools.chain.from_iterable(letters)), strict=False))

    def spans(self) -> list[list[tuple[str, int]]]:
        """Return, for each shared heading line, its texts and how many columns each one spans."""
        depth = max(len(heading.above) for heading in self.headings)
        lines = []
        for line in range(depth):
            runs = itertools.groupby(self.headings, lambda h, line=line: h.above[: line + 1])  # type: ignore[misc]
            lines.append([(key[-1] if key else "", len(list(run))) for key, run in runs])
        return lines

    def part(self, columns: Iterable[int]) -> "Table":
        """Return a table of the first column and `columns`, without the rows left empty."""
        kept = [0, *columns]
        rows, footer = (
            [[row[n] for n in kept] for row in part if any(row[n].text for n in kept[1:])]
            for part in (self.rows, self.footer)
        )
        return replace(self, headings=[self.headings[n] for n in kept], rows=rows, footer=footer)


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot break a line or steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def wrapped(text: str, width: int) -> list[str]:
    """Escape `text` and break it into lines, at spaces only."""
    return textwrap.wrap(printable(text), width, break_long_words=False, break_on_hyphens=False)


def name_entry(comparison: Comparison, named: Row | Contender) -> Entry:
    row = named.row if isinstance(named, Contender) else named
    return Entry(str(named), is_own=row in comparison.highlighted)


def score_entry(comparison: Comparison, cell: Contender) -> Entry:
    """Return a cell's test score, with the notes that qualify it."""
    notes = [_AT_CHANCE] * comparison.is_at_chance(cell)
    if any(record.warnings for record in cell.group.records):
        notes.append("A run had a warning, such as of a silent layer: see its result.json.")
    notes += budget_notes(comparison, cell)
    return replace(_summary_entry(cell.group.summary("test")), notes=notes)


def energy_entry(group: Group) -> Entry:
    notes = ["Parts of this network are not counted: see its result.json."]
    entry = _summary_entry(group.summary(ENERGY))
    return replace(entry, notes=notes if group.first.energy.uncounted else [])


def count_entry(count: Summary | None) -> Entry:
    return Entry(f"{count.mean:,.0f}", {"": round(count.mean)}) if count else Entry()


def task_entry(comparison: Comparison, task: Column) -> Entry:
    return Entry(f"{task.title}, {_metric(comparison, task)}")


def scores(comparison: Comparison) -> Table:
    references = {column: comparison.references(column) for column in comparison.cells}

    def entry(column: Column, row: Row, group: Group) -> Entry:
        score = score_entry(comparison, Contender(row, column, group))
        rank = None if _AT_CHANCE in score.notes else comparison.ranks.get(column, {}).get(row)
        return replace(score, numbers={**score.numbers, **references[column]}, rank=rank)

    def heading(column: Column) -> Heading:
        caveats = (group.first.data.caveat for group in comparison.cells[column].values())
        notes = [_not_comparable(caveat) for caveat in dict.fromkeys(caveats) if caveat]
        config = next(iter(comparison.cells[column].values())).first.config
        if config.fold:
            notes.append(f"Only fold {config.fold} of {config.folds}.")
        elif config.folds > 1:
            notes.append(f"Each seed's score is the mean of {config.folds} folds.")
        return Heading(column.network, (column.title, _metric(comparison, column)), notes=notes)

    caption = "By default at the best validation epoch: mean ± standard deviation (seeds)."
    table = _methods_by_columns(comparison, "Test scores", caption, heading, entry)
    footer = [
        [Entry(name), *(number_entry(known.get(name)) for known in references.values())]
        for name in REFERENCES
        if any(name in known for known in references.values())
    ]
    if not comparison.ranks:
        return replace(table, footer=footer)
    ranks = [_average_rank(comparison, row) for row in comparison.rows]
    return replace(
        table,
        caption=f"{caption} Rank 1 is the best.",
        headings=[*table.headings, Heading("average rank")],
        rows=[[*row, rank] for row, rank in zip(table.rows, ranks, strict=True)],
        footer=[[*row, Entry()] for row in footer],
    )


def metrics(comparison: Comparison) -> Table:
    found = [
        (
            name_entry(comparison, row),
            (str(column), metric_heading(name, kind.higher_is_better, kind.unit)),
            cells[row].summary(f"metrics.{name}"),
            cells[row].references(name),
        )
        for column, cells in comparison.cells.items()
        for row in comparison.rows
        if row in cells
        for name, kind in cells[row].first.metric_kinds.items()
    ]
    shown = [name for name in REFERENCES if any(name in known for *_, known in found)]
    headings = [Heading(name, numeric=False) for name in ("method", "task", "metric")]
    return Table(
        "All metrics",
        "On the test split, at the epoch kept: mean ± standard deviation (seeds).",
        [*headings, *map(Heading, ("test", *shown))],
        [
            [
                method,
                *map(Entry, names),
                _summary_entry(score),
                *map(number_entry, map(known.get, shown)),
            ]
            for method, names, score, known in found
        ],
    )


def energy(comparison: Comparison) -> Table:
    def entry(column: Column, row: Row, group: Group) -> Entry:
        return energy_entry(group)

    caption = "Estimated nJ per step of inference: mean ± standard deviation (seeds)."
    return _methods_by_columns(comparison, "Energy", caption, _plain_heading, entry)


def parameters(comparison: Comparison) -> Table:
    def entry(column: Column, row: Row, group: Group) -> Entry:
        return count_entry(group.summary("parameters"))

    return _methods_by_columns(comparison, "Parameters", "Trained weights.", _plain_heading, entry)


def published(comparison: Comparison) -> Table:
    names = ("method", "task", "statistic")
    headings = [Heading(name, numeric=False) for name in names]
    return Table(
        "Beside published values",
        "Runs with the published settings, by the statistic that was published. "
        "The best test epoch is chosen on the test split, and so flatters.",
        [*headings, *map(Heading, ("here", "published", "difference", "chance"))],
        list(_published_rows(comparison)),
    )


def _published_rows(comparison: Comparison) -> Iterator[list[Entry]]:
    for row, (column, cells) in itertools.product(comparison.rows, comparison.cells.items()):
        if row not in cells or (cell := cells[row].first.published) is None:
            continue
        ours, caveat = cells[row].summary(cell.statistic), cells[row].first.data.caveat
        difference = Entry("not comparable" if caveat or cell.caveat else "")
        if ours and not difference.text:
            gap = ours.mean - cell.value
            difference = Entry(score_text(gap, cell.value, "+"), {"": gap})
        notes = [f"From the study {cell.study}, table {cell.table}.", *cell.remarks]
        notes += [_not_comparable(cell.caveat)] if cell.caveat else []
        notes += ["The settings behind this value are inferred."] * cell.inferred
        chance = comparison.references(column).get("chance")
        statistic = _STATISTICS.get(cell.statistic, cell.statistic)
        yield [
            name_entry(comparison, row),
            *map(Entry, (str(column), statistic)),
            replace(_summary_entry(ours), notes=[_not_comparable(caveat)] if caveat else []),
            Entry(score_text(cell.value), {"": cell.value}, notes=notes),
            difference,
            number_entry(chance if cell.statistic in _STATISTICS else None),
        ]


def _methods_by_columns(
    comparison: Comparison,
    title: str,
    caption: str,
    heading: Callable[[Column], Heading],
    entry: Callable[[Column, Row, Group], Entry],
) -> Table:
    columns, empty = comparison.cells.items(), Entry()
    rows = [
        [
            name_entry(comparison, row),
            *(entry(c, row, own[row]) if row in own else empty for c, own in columns),
        ]
        for row in comparison.rows
    ]
    headings = [Heading("method", numeric=False), *map(heading, comparison.cells)]
    return Table(title, caption, headings, rows)


def _metric(comparison: Comparison, column: Column) -> str:
    return metric_heading(column.metric, comparison.sign(column) < 0, comparison.unit(column))


def _plain_heading(column: Column) -> Heading:
    return Heading(column.network, (column.title,))


def _summary_entry(summary: Summary | None) -> Entry:
    if summary is None:
        return Entry()
    mean, deviation, seeds = summary
    spread = "" if deviation is None else f" ± {score_text(deviation, like=mean)}"
    return Entry(
        f"{score_text(mean)}{spread} ({seeds})", {"mean": mean, "std": deviation, "seeds": seeds}
    )


def number_entry(score: float | None) -> Entry:
    return Entry() if score is None else Entry(score_text(score), {"": score})


def _average_rank(comparison: Comparison, row: Row) -> Entry:
    ranked = [column for column, ranks in comparison.ranks.items() if row in ranks]
    if all(comparison.is_at_chance(Contender(row, c, comparison.cells[c][row])) for c in ranked):
        return Entry()
    own = [comparison.ranks[column][row] for column in ranked]
    mean = statistics.fmean(own)
    notes = ["Averaged over only the columns that this row has."]
    return Entry(f"{mean:.2f}", {"": mean}, notes=notes if len(own) < len(comparison.ranks) else [])


def _not_comparable(caveat: str) -> str:
    return f"Not comparable with published work: {caveat}"
