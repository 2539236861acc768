"""Parses a text table, as people and spreadsheets save it, into columns."""

import codecs
import io
import re
import warnings
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

import neurobench_temporal as ntb

from ..samples import MISSING, Array
from . import cells
from .column import Column, Text
from .dialect import at_edges, ends_rows_with_semicolons, find_dialect, opening
from .names import folded, hint

_MEMORY_PER_BYTE = 10
_SUMMARIES = ("total", "totals", "sum", "mean", "average", "summe", "gesamt", "合计", "总计")


@dataclass(frozen=True)
class Table:
    path: Path
    columns: list[Column]
    lines: Array
    """The line of the file on which each row starts."""
    has_header: bool
    decimal: str

    def __len__(self) -> int:
        return len(self.lines)

    def place(self, row: int) -> str:
        return f"{self.path}, line {self.lines[row]}"

    def places(self, rows: Array | slice) -> list[str]:
        start = f"{self.path}, line "
        return [f"{start}{line}" for line in self.lines[rows].tolist()]

    @cached_property
    def by_name(self) -> dict[str, Column]:
        """The columns by their names as written, and by their folded names."""
        loosely = {folded(column.name): column for column in reversed(self.columns)}
        return loosely | {column.name: column for column in self.columns}

    def named(self, name: str) -> Column | None:
        return self.by_name.get(name) or self.by_name.get(folded(name))

    def listing(self) -> str:
        """Say which columns there are, for a message."""
        if not self.has_header:
            return f"It has {len(self.columns)} columns and no header."
        names = [column.name[:40] for column in self.columns]
        shown = names if len(names) <= 12 else [*names[:8], "...", *names[-3:]]
        return f"Its columns are {', '.join(shown)}."

    def require_numbers(self, columns: Sequence[Column]) -> None:
        """Refuse a cell that is neither a number nor missing, or that has two readings."""
        other = "," if self.decimal == "." else "."
        marked = []
        for column in columns:
            if not column.is_text:
                continue
            if (row := column.first_stray()) is not None:
                raise ntb.UserError(
                    f"{self.place(row)}: found {column.text.at(row)[:40]!r}, not a number, in "
                    f"{column}. Write a plain number, with no unit and no grouping of thousands."
                )
            if (row := column.text.first(lambda cell: other in cell)) is not None:
                marked.append((row, column))
        if not marked:
            return
        has_both = any(
            c.text.first(lambda cell: self.decimal in cell) is not None
            if c.is_text
            else c.is_numeric and not c.is_whole
            for c in columns
        )
        words = (word for _, column in marked for word in column.text.words if other in word)
        if has_both or all(map(cells.may_be_grouped, words)):
            row, column = min(marked, key=lambda found: found[0])
            raise ntb.UserError(
                f"{self.place(row)}: the mark in {column.text.at(row)[:40]!r} could be for "
                "decimals or thousands. Save all numbers with one decimal mark and no grouping."
            )


def load_table(path: Path, known: Collection[str]) -> Table:
    """Parse a file. `known` are the folded names of columns that it is expected to have."""
    parser = _Parser(path, known)
    columns, lines, dialect = parser.columns(), parser.lines, parser.dialect
    parser.release()
    last = str(columns[0].text.at(-1)) if columns[0].is_text else ""
    if folded(last) in _SUMMARIES and columns[0].text.first(last.__eq__) == len(lines) - 1 > 0:
        raise ntb.UserError(f"{path}, line {lines[-1]}: {last!r} sums up the table. Remove it.")
    return Table(path, columns, lines, dialect.header is not None, dialect.decimal)


def _content(path: Path) -> tuple[bytes, bool]:
    """Return a file's UTF-8 text without a BOM and with plain line ends, and if it was so."""
    try:
        size = path.stat().st_size
        ntb.require_memory(_MEMORY_PER_BYTE * size, f"Reading {path}", "Save it as .npz.")
        data = (saved := path.read_bytes()).removeprefix(codecs.BOM_UTF8)
    except OSError as error:
        raise ntb.UserError(f"Cannot read {path}: {error.strerror}.") from None
    is_plain = len(data) == len(saved) and b"\r" not in data
    del saved
    if not is_plain:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    try:
        data.isascii() or data.decode()
        fault, what = data.find(b"\0"), "a NUL character"  # pandas would end the cell there.
    except UnicodeDecodeError as error:
        fault, what = error.start, "not UTF-8"
    if fault >= 0:
        line = data.count(b"\n", 0, fault) + 1
        raise ntb.UserError(f"{path}, line {line}: {what}. Save it as UTF-8 text.")
    if ends_rows_with_semicolons(opening(data)):
        return data.replace(b";\n", b"\n").removesuffix(b";"), False
    return data, is_plain


def _version(path: Path) -> tuple[int, int] | None:
    """Return what changes with a file's content, or None if it cannot be read twice."""
    return (path.stat().st_size, path.stat().st_mtime_ns) if path.is_file() else None


class _Parser:
    """Runs pandas' parser over the rows of data, and again for a column's text if that is asked."""

    def __init__(self, path: Path, known: Collection[str]) -> None:
        self.path, self.version = path, _version(path)
        data, is_plain = _content(path)
        self.data = data
        # Given a path, pandas 3.1 parses on several threads. A quote could hide a line to skip.
        self.by_path = is_plain and bool(self.version) and b'"' not in data
        self.dialect = dialect = find_dialect(opening(data), path, known)
        self.first_line = dialect.rows[0].line
        # pandas does not check the first row of each block for extra cells: a spare column does.
        self.slots = max(len(row.cells) for row in dialect.rows) + 1
        # Other spellings make pandas give text, which is slower to read but means the same.
        seen = {cell for row in dialect.rows for cell in row.cells[-3:] if cell.lower() in MISSING}
        self.missing = sorted({"", "NaN", *seen})
        # Skipping spaces slows pandas down, and only quotes and missing values need it.
        self.is_spaced = f"{dialect.separator} " in opening(data) or (
            b'"' in data and b' "' in data
        )
        self.kept: Array | slice = slice(None)
        self.lines = np.empty(0, np.int64)

    def columns(self) -> list[Column]:
        dialect, width = self.dialect, self.dialect.width
        titles = self._titles()
        texts = self._text_columns(titles)
        frame = self._read(texts)
        arrays = [own.to_numpy() for _, own in frame.items()]
        del frame
        extra = [~pd.isna(own) for own in arrays[width:]]
        parsed: dict[int, Any] = dict(enumerate(arrays[:width]))
        del arrays
        if odd := [n for n in parsed if n not in texts and parsed[n].dtype.kind not in "iuf"]:
            parsed |= self._texts(odd)
        for n in texts:
            parsed[n] = _text(parsed[n])
        self._choose_rows(parsed, titles, extra)
        used = [n for n in range(width) if titles[n] or not _is_empty(parsed[n])[self.kept].all()]
        if not dialect.header:  # Without names, an empty column between others is a missing value.
            used = list(range(used[0], used[-1] + 1))
        columns, seen = [], Counter[str]()
        for number, n in enumerate(used, 1):
            seen[titles[n]] += 1
            title = f"{titles[n]} ({number})" if titles[n] and seen[titles[n]] > 1 else titles[n]
            if isinstance(own := parsed[n], Text):
                text = partial(Text, own.codes[self.kept], own.words)
                columns.append(Column(title, number, None, text))
            else:
                columns.append(Column(title, number, own[self.kept], partial(self._reread, n)))
        return columns

    def release(self) -> None:
        """Free the file's content, which is seldom needed again."""
        if self.version:
            self.data = b""

    def _titles(self) -> list[str]:
        header, width = self.dialect.header, self.dialect.width
        if not header:
            return [""] * width
        names = [header.cells[0].removeprefix("# "), *header.cells[1:]]
        if any(names[width:]):
            raise ntb.UserError(
                f"{self.path}, line {header.line} names {len(names)} columns, "
                f"and the rows have {width}."
            )
        if len(names) < width and any(row.cells[-1] for row in self.dialect.rows):
            names = ["", *names]  # R leaves out the name of the row numbers.
        return (names + [""] * width)[:width]

    def _text_columns(self, titles: Sequence[str]) -> list[int]:
        """Choose the columns to parse as text: words, and whole numbers that may name things."""
        texts = []
        rows = [row.cells for row in self.dialect.rows if len(row.cells) >= len(titles)]
        for n in at_edges(len(titles)):
            own = [row[n] for row in rows]
            is_words = any(cells.kind(cell) not in ("number", "missing") for cell in own[:20])
            repeats = (2 if n in (0, len(titles) - 1) else 8) * len(set(own)) <= len(own)
            is_codes = repeats and min(n, len(titles) - 1 - n) < 4 and "".join(own).isdecimal()
            if is_words or is_codes or hint(titles[n]) in ("sample", "group"):
                texts.append(n)
        return texts

    def _read(self, texts: Sequence[int], *, only: bool = False) -> pd.DataFrame:
        stream = io.BytesIO(b"" if self.by_path else self.data or _content(self.path)[0])
        skipped = self.first_line - 1 if self.by_path else 0
        for _ in range(self.first_line - 1):
            stream.readline()
        if _version(self.path) != self.version:
            raise ntb.UserError(f"{self.path} changed while it was read. Try again.")
        separator, width = self.dialect.separator, self.dialect.width
        numbers = set() if only else set(range(self.slots)) - set(texts)
        missing: dict[Any, list[str]] = {n: self.missing if n < width else [""] for n in numbers}
        try:
            with warnings.catch_warnings(action="ignore"):  # Of mixed types, which are read again.
                frame: pd.DataFrame = pd.read_csv(
                    self.path if self.by_path else stream,
                    skiprows=skipped,
                    sep=r"\s+" if separator == " " else separator,
                    decimal=self.dialect.decimal,
                    header=None,
                    names=range(self.slots - 1 if only else self.slots),
                    index_col=False,
                    usecols=np.array(texts) if only else None,
                    dtype=dict.fromkeys(texts, object),
                    na_values=missing,
                    keep_default_na=False,
                    skipinitialspace=self.is_spaced,
                    skip_blank_lines=False,
                )
        except pd.errors.ParserError as error:
            if found := re.search(r"in line (\d+), saw (\d+)", str(error)):
                number = self.first_line - skipped + int(found[1]) - 1
                raise self._ragged(number, int(found[2])) from None
            found = re.search(r"inside string starting at row (\d+)", str(error))
            line = f", line {self.first_line + int(found[1])}" if found else ""
            cause = "a quote is left open" if found else str(error).strip()
            raise ntb.UserError(f"{self.path}{line}: {cause}. Correct the file.") from None
        return frame

    def _texts(self, positions: Sequence[int]) -> dict[int, Text]:
        frame = self._read(positions, only=True)
        return {n: _text(frame[n].to_numpy()) for n in positions}

    def _reread(self, position: int) -> Text:
        codes, words = self._texts([position])[position]
        return Text(codes[self.kept], words)

    def _choose_rows(
        self, parsed: Mapping[int, Any], titles: Sequence[str], extra: Sequence[Array]
    ) -> None:
        """Find each row's line, refuse ragged rows, and pass over empty rows and headers."""
        width = self.dialect.width
        count = len(_is_empty(parsed[0]))
        lines, breaks = np.arange(self.first_line, self.first_line + count), np.zeros(count, int)
        if b'"' in self.data:
            for own in parsed.values():
                if isinstance(own, Text):
                    breaks += np.array([word.count("\n") for word in own.words])[own.codes]
            lines += breaks.cumsum() - breaks
        for n, filled in reversed(list(enumerate(extra, width + 1))):
            if filled.any():
                raise self._ragged(lines[filled.argmax()], n)
        keep = ~_rows_like(parsed, [""] * width) if width > 1 else _before_blank_end(parsed[0])
        if any(cells.kind(titles[n]) == "word" for n in at_edges(width)):
            keep &= ~_rows_like(parsed, titles)  # Joined files repeat the header.
        self._refuse_short(lines[keep & _is_empty(parsed[width - 1]) & (breaks == 0)])
        if not keep.any():
            raise ntb.UserError(f"{self.path} has a header, but no samples.")
        self.kept = slice(None) if keep.all() else np.flatnonzero(keep)
        self.lines = lines[self.kept]

    def _refuse_short(self, suspects: Array) -> None:
        """Refuse a line that lacks cells, which pandas reads as if they were empty."""
        if not len(suspects):
            return
        chosen = np.zeros(suspects[-1], bool)
        chosen[suspects - 1] = True
        separator = self.dialect.separator.encode()
        for n, line in enumerate(compress(io.BytesIO(self.data), chosen.tolist())):
            count = len(line.split()) if separator == b" " else line.count(separator) + 1
            if count < self.dialect.width:
                raise self._ragged(suspects[n], count)

    def _ragged(self, line: int, count: int) -> ntb.UserError:
        return ntb.UserError(
            f"{self.path}, line {line} has {count} cells, and most rows have {self.dialect.width}. "
            "Complete or remove it. A shorter sequence is filled up with NaN."
        )


def _text(parsed: Array) -> Text:
    """Number the cells. Only the first of each run of equal cells needs to be looked up."""
    starts = np.flatnonzero(np.r_[True, parsed[1:] != parsed[:-1]])
    words = parsed[starts]
    ascends = all((own[1:] > own[:-1]).all() for own in (words[:200], words))  # As dates do.
    codes, words = (np.arange(len(words)), words) if ascends else pd.factorize(words)
    codes = np.repeat(codes.astype(np.int32), np.diff(starts, append=len(parsed)))
    return Text(codes, words).merged(str.strip)


def _is_empty(parsed: Text | Array) -> Array:
    empty: Array = parsed.equals("") if isinstance(parsed, Text) else np.isnan(parsed)
    return empty


def _rows_like(parsed: Mapping[int, Any], row: Sequence[str]) -> Array:
    """Return which rows have these cells."""
    alike = np.ones(len(_is_empty(parsed[0])), bool)
    for n, cell in enumerate(row):
        if isinstance(own := parsed[n], Text):
            alike &= own.equals(cell)
        else:
            alike &= own == cells.value(cell) if cell else np.isnan(own)
        if not alike.any():
            break
    return alike


def _before_blank_end(parsed: Text | Array) -> Array:
    """Return the rows up to the last value. In a lone column, an empty row is a missing value."""
    return np.logical_or.accumulate(~_is_empty(parsed)[::-1])[::-1].copy()
