"""Finds a table's label, settles the objective, and reads the targets."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import neurobench_temporal as ntb

from ..samples import Array
from . import cells
from .column import Column, Text, thinned
from .evidence import combined, determines
from .names import folded, stem_and_number
from .plan import Plan
from .table import Table

BY_PLACE = "holds few distinct values"
_MOST_NUMBERED_CLASSES = 20
_NO_LABEL = ("", "?", "nan", "n/a", "#n/a")
_LIST = re.compile(r"[;|,]")


class Labels(NamedTuple):
    """Each row's targets."""

    values: Array
    """Of shape [rows, names]: floats, or indices into `words`."""
    words: Array | None
    names: tuple[str, ...]
    codes: Array
    """A number that rows with the same targets share."""
    present: Array

    def at(self, rows: Array | slice) -> Array:
        return self.values[rows] if self.words is None else self.words[self.values[rows]]


def find_label(table: Table, free: Sequence[Column], is_real: bool) -> tuple[Column, str]:
    """Return the label and the reason: its name, its words, or its place at an end of the row."""
    named = [c for c in free if c.hint in ("label", "target")]
    if not named and not table.named("x"):
        named = [c for c in free if folded(c.title) == "y"]
    last_resort = [c for c in free if folded(c.title) == "group"]  # As in patients and controls.
    free = [c for c in free if not c.hint]
    words = [c for c in free if c.kind == "word"]
    classes = [c for c in words if _has_classes(c)]
    classes = [c for c in classes if not is_code(c)] or classes
    lists_sounds = any(c.kind == "sound" for c in free)
    ends = free if lists_sounds else list(dict.fromkeys(free[:1] + free[-1:]))
    ends = [c for c in ends if c.is_numeric and _has_classes(c)]
    if named and not (folded(named[0].title) == "y" and classes and not is_real):
        found, reason = named, "by its name"
    elif classes and not is_real:
        rivals = [c for c in ends if c is free[-1] and _stands_out(c, free)]
        rivals = [c for c in rivals if not determines(c.codes, classes[0].codes)]
        found, reason = classes + rivals, "the column of words"
    elif is_archive(table) and free and free[0].number == 1:
        found, reason = [free[0]], "the first column, as in the UCR archive"
    else:
        found, reason = [] if is_real else ends or words[:1] or last_resort, BY_PLACE
    if not found:
        raise ntb.UserError(
            f"{table.path}: no column is clearly the label. Name it with --set label_column=NAME, "
            f"or predict the signal's future with --set objective=forecast. {table.listing()}"
        )
    found = [c for c in found if not any(_names_samples(c, other) for other in found)]
    best = found[0]
    if others := [c for c in found[1:] if not _are_alike(best, c)]:
        raise ntb.UserError(
            f"{table.place(0)}: {best} and {others[0]} could both be the label. Choose with "
            f"--set label_column={best.flag} or --set label_column={others[0].flag}."
        )
    return best, reason


def is_archive(table: Table) -> bool:
    return not table.has_header and table.path.suffix.lower() == ".tsv"


def is_code(column: Column) -> bool:
    """Return whether a column's words are one stem with a number, as S01 and S02 are."""
    if column.kind != "word":
        return False
    parts = [
        stem_and_number(word) for word in column.text.at(thinned(np.arange(len(column.codes))))
    ]
    return all(parts) and len({part[0].lower() for part in parts if part}) == 1


def _has_classes(column: Column) -> bool:
    return column.is_discrete and 1 < column.distinct <= max(2, len(column.codes) / 2)


def _stands_out(column: Column, free: Sequence[Column]) -> bool:
    """Return whether a column of few whole numbers is unlike the signal beside it."""
    numeric = [c for c in free if c.is_numeric and c is not column]
    return column.kind == "number" and not (numeric and numeric[-1].is_whole)


def _names_samples(column: Column, label: Column) -> bool:
    """Return whether a column has many values, each of which belongs to one class."""
    is_finer = column.distinct > max(_MOST_NUMBERED_CLASSES, 3 * label.distinct)
    return is_finer and not column.hint and determines(column.codes, label.codes)


def _are_alike(one: Column, other: Column) -> bool:
    return one.distinct == other.distinct and determines(one.codes, other.codes)


def settle_objective(table: Table, columns: Sequence[Column], plan: Plan) -> None:
    """Decide what the label columns ask for, unless the user has said it."""
    first = columns[0]
    if plan.objective is None and len(columns) > 1:
        are_flags = all(np.isin(c.values[~np.isnan(c.values)], (0, 1)).all() for c in columns)
        plan.objective = "multi-label" if are_flags else "regress"
        if not are_flags and all(c.is_discrete for c in columns):
            raise ntb.UserError(
                f"{table.path}: several label columns hold 0 and 1, or real values. Name one "
                "column of classes, or predict their numbers with --set objective=regress."
            )
    elif plan.objective is None:
        plan.objective = "regress" if _is_real(table, first) else "classify"
        if first.kind == "word" and (example := _listing_cell(first)):
            raise ntb.UserError(
                f"{table.path}: {example[:40]!r} in {first} could be one class or a list of "
                "labels. Say which: --set objective=classify or --set objective=multi-label."
            )
    is_flag = first.is_numeric and not (np.nan_to_num(first.values) > 1).any() and first.is_whole
    if plan.objective == "multi-label" and len(columns) == 1 and not is_flag:
        spellings = {ntb.class_key(n): n for word in first.text.words[::-1] for n in _listed(word)}
        plan.listed = [spellings[k] for k in sorted(spellings, key=lambda k: (type(k) is str, k))]


def _is_real(table: Table, column: Column) -> bool:
    if column.kind != "number":
        return False
    values = np.unique(column.values[np.isfinite(column.values)])
    repeats = 2 * len(values) <= len(table)
    if column.is_whole and len(values):
        are_numbered = values[0] in (0, 1) and values[-1] - values[0] == len(values) - 1
        is_classes = is_archive(table) or (column.hint == "label" and are_numbered)
        if len(values) <= _MOST_NUMBERED_CLASSES or (is_classes and repeats):
            return False
        doubt = f"{len(values):,} different whole numbers"
    else:
        spelled = {word for word in column.text.words if word} if repeats else set()
        twins = Counter(cells.value(word) for word in spelled if cells.kind(word) == "number")
        if all(times == 1 or number.is_integer() for number, times in twins.items()):
            return True
        doubt = "numbers that differ only in their spelling, as 1.1 and 1.10 do"
    raise ntb.UserError(
        f"{table.path}: {column} holds {doubt}, which could be classes or amounts. Say which: "
        "--set objective=classify or --set objective=regress."
    )


def _listed(cell: str) -> list[str]:
    names = (name.strip(" '\"") for name in _LIST.split(cell.strip("[]{}")))
    return [name for name in names if name.lower() not in _NO_LABEL]


def _listing_cell(column: Column) -> str:
    """Return a cell that lists labels of which one occurs in another cell too, or ""."""
    lists = {word: _listed(word) for word in column.text.words}
    seen = Counter(name for names in lists.values() for name in set(names))
    found = (
        w for w, names in lists.items() if len(names) > 1 and max(map(seen.__getitem__, names)) > 1
    )
    return next(found, "")


def read_labels(table: Table, columns: Sequence[Column], plan: Plan) -> Labels:
    """Read the label columns as the plan's objective needs them."""
    names = tuple(column.name for column in columns)
    if plan.listed:
        return _read_lists(table, columns[0], plan.listed)
    if plan.objective == "classify" and len(columns) == 1:
        no_label = (*_NO_LABEL, "na") if columns[0].kind == "number" else _NO_LABEL
        text = columns[0].text.merged(lambda word: "" if word.lower() in no_label else word)
        codes = text.merged(ntb.class_key).codes
        return Labels(text.codes[:, None], text.words, names, codes, ~text.equals(""))
    table.require_numbers(columns)
    values = np.stack([column.values for column in columns], 1)
    present = np.asarray(~np.isnan(values).all(1))
    is_real = plan.objective in ("regress", "forecast")
    wrong = np.isinf(values) if is_real else ~np.isnan(values) & (values != 0) & (values != 1)
    if wrong.any():
        row, n = np.argwhere(wrong)[0]
        raise ntb.UserError(
            f"{table.place(row)}: found {values[row, n]:g} in {columns[n]}, and "
            f"objective={plan.objective} needs {'a finite number' if is_real else '0 or 1'} there."
        )
    codes = combined([column.codes for column in columns], len(table))
    if plan.objective != "classify":
        return Labels(values, None, names, codes, present)
    marks = np.nansum(values, 1)
    if (marks > 1).any():
        raise ntb.UserError(
            f"{table.place(int(marks.argmax()))}: several classes are marked. Mark one in each "
            "row, or use --set objective=multi-label."
        )
    chosen = np.where(marks == 1, np.nan_to_num(values).argmax(1), len(names))
    return Labels(chosen[:, None], np.array([*names, ""], object), ("label",), codes, marks == 1)


def _read_lists(table: Table, column: Column, names: Sequence[str]) -> Labels:
    index = {ntb.class_key(name): n for n, name in enumerate(names)}
    text: Text = column.text
    row = text.first(lambda word: any(ntb.class_key(name) not in index for name in _listed(word)))
    if row is not None:
        raise ntb.UserError(
            f"{table.place(row)}: {text.at(row)[:40]!r} lists a label that the training data lack. "
            f"Theirs are {', '.join(names[:20])}."
        )
    ntb.require_memory(
        8 * len(table) * len(names), f"{len(names):,} labels in {column}", "Is it the label?"
    )
    flags = np.zeros((len(text.words), len(names)))
    for n, word in enumerate(text.words):
        flags[n, [index[ntb.class_key(name)] for name in _listed(word)]] = 1
    codes = np.unique(flags, axis=0, return_inverse=True)[1].ravel()[text.codes]
    return Labels(flags[text.codes], None, tuple(names), codes, ~text.equals(""))


def is_constant(labels: Labels | None, samples: Array) -> bool:
    """Return whether no sample has two different labels."""
    if labels is None or not labels.present.any():
        return True
    return determines(samples[labels.present], labels.codes[labels.present])
