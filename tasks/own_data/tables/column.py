"""One column of a table, as numbers and as the text that was written."""

import math
from collections import Counter
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..samples import Array, Floats
from . import cells
from .names import hint

_SAMPLED = 500
_KEYWORDS = ("first", "last", "none", "row")


class Text(NamedTuple):
    """Cells as indices into their distinct spellings."""

    codes: Array
    words: Array

    def merged(self, spell: Callable[[str], object]) -> "Text":
        """Return the text in which each word is replaced by `spell(word)`."""
        spelled = np.fromiter(map(spell, self.words), object, len(self.words))
        if (spelled == self.words).all():
            return self
        codes, words = pd.factorize(spelled)
        return Text(codes[self.codes], words)

    def at(self, rows: Array | slice | int) -> Array:
        words: Array = self.words[self.codes[rows]]
        return words

    def equals(self, word: str) -> Array:
        """Return which rows hold this word."""
        found = np.flatnonzero(self.words == word)
        return self.codes == found[0] if len(found) else np.zeros(len(self.codes), bool)

    def first(self, holds: Callable[[str], object]) -> int | None:
        """Return the first row whose cell `holds` is true of, if any."""
        found = np.fromiter(map(holds, self.words), bool, len(self.words))
        if not (found.any() and (rows := found[self.codes]).any()):
            return None
        return int(rows.argmax())


def thinned(values: Array, count: int = _SAMPLED) -> Array:
    """Return at most `count` values from all over an array, the same ones each time."""
    if len(values) <= count:
        return values
    return values[np.sort(np.random.default_rng(0).choice(len(values), count, replace=False))]


class Column:
    """A column that was parsed as numbers or as text. The other form is made when needed."""

    def __init__(self, title: str, number: int, parsed: Array | None, read: Callable[[], Text]):
        self.title = title
        """As in the header; empty if there is none."""
        self.number = number
        self.name = title or f"column {number}"
        self.is_text = parsed is None
        self._parsed, self._read = parsed, read

    def __str__(self) -> str:
        return f"column {self.name!r}" if self.title else self.name

    @property
    def flag(self) -> str:
        """How an option names this column."""
        is_plain = self.name.isidentifier() and self.name.lower() not in _KEYWORDS
        return self.name if is_plain else str(self.number)

    @cached_property
    def hint(self) -> str:
        return hint(self.title) if self.title else ""

    @cached_property
    def text(self) -> Text:
        return self._read()

    @cached_property
    def values(self) -> Floats:
        """The numbers, with truth as 0 and 1, and NaN for any other cell."""
        if self._parsed is not None:
            return self._parsed.astype(np.float64, copy=False)
        values: Floats = cells.values(self.text.words)[self.text.codes]
        return values

    @property
    def numbers(self) -> Array:
        """`values`, or the same as integers, which spares a copy."""
        return self.values if self._parsed is None else self._parsed

    @cached_property
    def kind(self) -> str:
        """What most filled cells are: number, truth, date, sound or word. Else missing."""
        if not self.is_text:
            is_empty = math.isnan(self.numbers[0]) and np.isnan(self.values).all()
            return "missing" if is_empty else "number"
        codes, words = self.text
        counts = Counter(map(cells.kind, words[thinned(codes)]))
        if set(counts) == {"missing"}:  # It may be filled in a few rows.
            counts.update(map(cells.kind, words[np.unique(codes)]))
        del counts["missing"]
        if not counts:
            return "missing"
        if 2 * counts["number"] >= counts.total():
            return "number"
        kind = counts.most_common(1)[0][0]
        return "word" if kind == "truth" and counts[kind] < 0.9 * counts.total() else kind

    def first_stray(self) -> int | None:
        """Return the first row that is not missing, and holds no number or no truth value."""
        allowed = ("truth" if self.kind == "truth" else "number", "missing")
        return self.text.first(lambda cell: cells.kind(cell) not in allowed)

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("number", "truth")

    @cached_property
    def is_whole(self) -> bool:
        """Whether it holds only whole numbers or truth values, where it is filled."""
        if self._parsed is not None and self._parsed.dtype.kind in "iu":
            return True
        return self.is_numeric and not any(
            (part > np.floor(part)).any() for part in (self.values[:9], self.values)
        )

    @property
    def is_discrete(self) -> bool:
        return self.kind == "word" or self.is_whole

    @cached_property
    def codes(self) -> Array:
        """For each row, a number from 0 that rows with the same value share."""
        starts = np.flatnonzero(np.r_[True, self.changes])
        codes = pd.factorize(self._identity()[starts], use_na_sentinel=False)[0]
        return np.repeat(codes, np.diff(starts, append=len(self.changes) + 1))

    @cached_property
    def distinct(self) -> int:
        return int(self.codes.max()) + 1

    @cached_property
    def changes(self) -> Array:
        """For each row but the first, whether it differs from the one before."""
        own = self._identity()
        after, before = own[1:], own[:-1]
        changes: Array = after != before
        return changes & ~(np.isnan(after) & np.isnan(before))

    def _identity(self) -> Array:
        """Return what tells values apart: 1 is 1.0, but the names 1.1 and 1.10 differ."""
        is_value = self.is_numeric and (not self.is_text or self.is_whole)
        return self.values if is_value else self.text.codes

    @cached_property
    def runs(self) -> int:
        """The number of stretches of equal rows."""
        return int(np.count_nonzero(self.changes)) + 1

    @property
    def is_steady(self) -> bool:
        """Whether its value stays the same for two rows or more, on average."""
        return 2 * self.runs <= len(self.changes) + 1

    @property
    def is_contiguous(self) -> bool:
        """Whether the rows of each value stand together."""
        return self.runs == self.distinct
