"""Says in plain text what was read from a user's files, and how it was split."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.cells import cell_len

from .pipeline import WINDOWS
from .pool import PARTS, TRAIN, listed

Described = Mapping[str, Any]
"""What `Data.describe` returns."""
_MOST_NAMES_IN_A_ROW = 8
_MOST_CLASSES = 40
_WINDOW_LABELS = {
    "constant": ", each within a run of one label (window_label=constant)",
    "last": ", each with its last step's label (window_label=last)",
    "each": ", with a label at each step (window_label=each)",
}


def paragraphs(name: str, data: Described) -> list[str]:
    """Return the description of the columns and samples, and that of the split."""
    fold = (data["summary"] or {}).get("fold")
    title = f"Fold {fold[0]} of {fold[1]} of {name}" if fold else f"Split of {name}"
    return [
        _paragraph(f"Read {name}", [*_columns(data), *_samples(data)]),
        _paragraph(title, list(_split(data))),
    ]


def _paragraph(title: str, lines: Sequence[str]) -> str:
    return "\n".join([_printable(title), *(f"  {_printable(line)}" for line in lines)])


def _printable(text: str) -> str:
    """Spell out control characters, with which a name could rewrite the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def _table(rows: Sequence[Sequence[str]], numbers: range = range(0)) -> Iterator[str]:
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        gaps = [" " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)]
        cells = [gaps[n] + cell if n in numbers else cell + gaps[n] for n, cell in enumerate(row)]
        yield "  ".join(cells).rstrip()


def _shortened(names: Sequence[str]) -> str:
    if len(names) <= _MOST_NAMES_IN_A_ROW:
        return ", ".join(names)
    return f"{names[0]}, {names[1]}, ..., {names[-1]} ({len(names):,})"


def _count(number: int, thing: str) -> str:
    return f"{number:,} {thing}{'s' * (number != 1)}"


def _columns(data: Described) -> Iterator[str]:
    schema = data["schema"]
    if schema and schema["roles"]:
        alike = itertools.groupby(
            schema["roles"], lambda name: (schema["roles"][name], schema["reasons"].get(name, ""))
        )
        rows = [(_shortened(list(names)), *role_and_reason) for role_and_reason, names in alike]
        yield from _table([("column", "role", "why"), *rows])


def _samples(data: Described) -> Iterator[str]:
    schema, summary, target = data["schema"] or {}, data["summary"] or {}, data["target"]
    channels = _count(data["features"], "channel")
    channels += f": {_shortened(data['channels'])}" if data["channels"] else ""
    if lengths := summary.get("lengths"):
        steps = " to ".join(f"{n:,}" for n in dict.fromkeys(lengths))
        rate = f" at {schema['sample_rate']:,.0f} Hz" if schema.get("sample_rate") else ""
        yield f"{_count(summary['recordings'], 'recording')} of {steps} steps{rate}, {channels}"
    else:
        yield f"Up to {_count(data['steps'], 'step')}, {channels}"
    if windows := schema.get("layout", {}).get(WINDOWS):
        label = _WINDOW_LABELS.get(windows["label"], "")
        yield f"Windows of {windows['window']:,} steps, {windows['stride']:,} apart{label}"
    if not target:
        yield f"Objective: {_count(data['classes'], 'output')}"
        return
    names, count = _shortened(target["names"]), len(target["names"])
    what = f"one of {count:,} classes" if target["objective"] == "classify" else names
    when = "at each step" if target["per_step"] else "for each sample"
    when = f"for the next {_count(target['horizon'], 'step')}" if target["horizon"] else when
    yield f"Objective: {target['objective']}, {what} {when}"


def _split(data: Described) -> Iterator[str]:
    summary = data["summary"] or {}
    parts = summary.get("parts")
    rows = [["", *PARTS], ["samples", *(f"{data['sizes'][part]:,}" for part in PARTS)]]
    if not parts:
        yield from _table(rows, range(1, 4))
        return
    drawn = [part for part in PARTS if parts[part]["drawn"]]
    given = [part for part in PARTS if part not in (TRAIN, *drawn)]
    ways = [f"{' and '.join(given)} as given"] if given else []
    ways += [f"{' and '.join(drawn)} held out by {summary['split_by']}"] if drawn else []
    yield "; ".join(ways).capitalize()
    names = data["class_names"] if parts[TRAIN]["classes"] else ()
    unit = "steps of" if data["target"] and data["target"]["per_step"] else "class"
    for n, name in enumerate(names[:_MOST_CLASSES]):
        rows.append([f"{unit} {name}", *(f"{parts[part]['classes'][n]:,}" for part in PARTS)])
    rows.append(["copies from train", "", *(f"{parts[part]['copies']:,}" for part in PARTS[1:])])
    yield from _table(rows, range(1, 4))
    if len(names) > _MOST_CLASSES:
        yield f"{len(names) - _MOST_CLASSES:,} more classes are not shown"
    for part in PARTS:
        if groups := parts[part]["groups"]:
            yield f"{part.capitalize()} has {_count(len(groups), 'group')}: {listed(groups)}"
    if summary.get("repeats"):
        yield f"Samples that repeat another's inputs: {summary['repeats']:,}"
    for reason, count in summary.get("dropped", {}).items():
        yield f"Dropped: {count:,} {reason}"
    yield from summary.get("notes", ())
