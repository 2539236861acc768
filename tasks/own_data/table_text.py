"""Parses a text table, as people and spreadsheets save it, into a header and rows of cells."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

import neurobench_temporal as ntb

from .samples import number, read_text

_SEPARATORS = "\t;|, "
_SNIFFED_LINES = 50
_SNIFFED_ROWS = 1_000
_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2}[,.]\d{3}")


class Row(NamedTuple):
    line: int
    cells: list[str]


class Table(NamedTuple):
    path: Path
    header: list[str] | None
    rows: list[Row]
    """Every row has the same number of cells."""
    separator: str

    def place(self, row: Row) -> str:
        return f"{self.path}, line {row.line}"


def read_table(path: Path, column_names: Sequence[str]) -> Table:
    """Read a table. A first row with one of `column_names` is a header, even among numbers."""
    text = read_text(path)
    separator = _separator(text)
    rows = list(_rows(text, separator, path))
    opening_rows = [row for row in rows[:_SNIFFED_ROWS] if _has_values(row)]
    widths = Counter(map(_filled_cells, opening_rows))
    if not widths:
        raise ntb.UserError(f"{path} has no rows of a label and numbers.")
    width = widths.most_common(1)[0][0]
    first_cells = Counter(row.cells[0] for row in opening_rows)

    def is_title(row: Row) -> bool:  # Such as "Sampling rate;100", but not a sample cut short.
        is_word = not is_number(row.cells[0]) and first_cells[row.cells[0]] == 1
        return is_word and bool(row.cells[0]) and _filled_cells(row) <= min(3, width - 2)

    def is_sample(row: Row) -> bool:
        has_label = bool(row.cells[0]) and first_cells[row.cells[0]] > 1
        return has_label or (_has_values(row) and not is_title(row))

    start = next(n for n, row in enumerate(rows) if is_sample(row))
    first = rows[start]
    if _has_column_name(first, column_names) or _numbers_the_columns(first):
        start += not _shares_a_word(first, rows)  # A class may be called "target".
    above, rows = rows[:start], rows[start:]
    headers = [row for row in above if _filled_cells(row) >= max(2, width - 1)]
    # Of several header rows, the upper one names the columns and the lower gives their units.
    header = next((row for row in headers if _has_column_name(row, column_names)), None)
    header = header or next(iter(headers), None)
    if header:  # Concatenated files repeat the header.
        rows = [row for row in rows if row.cells != header.cells]
    if not rows:
        raise ntb.UserError(f"{path} has a header, but no samples.")
    return _rectangular(Table(path, None, rows, separator), header)


def with_decimal_points(table: Table, columns: Sequence[int]) -> list[list[str]]:
    """Return the cells of `columns` with decimal points. Raise if the decimal mark is ambiguous."""
    values = [[row.cells[n] for n in columns] for row in table.rows]

    def having(mark: str) -> Iterator[tuple[Row, str]]:
        rows = (pair for pair in zip(table.rows, values, strict=True) if mark in "".join(pair[1]))
        return ((row, cell) for row, cells in rows for cell in cells if mark in cell)

    comma, point = next(having(","), None), next(having("."), None)
    unexpected = "." if table.separator == ";" else ","
    doubtful = comma if comma and point else None
    if all(_GROUPED.fullmatch(cell) for _, cell in having(unexpected)):
        doubtful = doubtful or next(having(unexpected), None)
    if doubtful:
        row, cell = doubtful
        other = f", and line {point[0].line} has a point" if comma and point else ""
        raise ntb.UserError(
            f"{table.place(row)}: the mark in {cell[:40]!r} could be for decimals or "
            f"thousands{other}. Save all numbers with one decimal mark and no grouping."
        )
    return [[cell.replace(",", ".") for cell in cells] for cells in values] if comma else values


def is_number(cell: str) -> bool:
    return bool(cell) and number(cell.replace(",", ".")) is not None


def _separator(text: str) -> str:
    """Return the first of `_SEPARATORS` that occurs in most of the last lines."""
    lines = [line for line in text.rsplit("\n", 4 * _SNIFFED_LINES) if line.strip()]
    lines = [re.sub(r'"[^"]*"', "", line).strip(" ") for line in lines[-_SNIFFED_LINES:]]
    found = [mark for mark in _SEPARATORS if 2 * sum(mark in line for line in lines) > len(lines)]
    if found and found[0] != " " and "," in found:  # A label may have a semicolon or a bar.
        pieces = [piece for line in lines for piece in line.split(found[0])]
        if any(re.search(r"\d,[-+\d.]+,", piece) for piece in pieces):
            return ","
    return found[0] if found else ","


def _rows(text: str, separator: str, path: Path) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            cells = [cell.strip() for cell in cells]
            if any(cells):
                yield Row(line, list(filter(None, cells)) if separator == " " else cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise ntb.UserError(f"{path}, line {line}: {error}. Is a quote left open?") from None


def _filled_cells(row: Row) -> int:
    return sum(map(bool, row.cells))


def _has_values(row: Row) -> bool:
    """Return whether a row is mostly numbers, as data are and titles or headers are not."""
    cells = [cell for cell in row.cells[:8] + row.cells[8:][-8:] if cell]
    count = sum(map(is_number, cells))
    return len(cells) > 1 and count >= max(1, len(cells) - 4)


def _has_column_name(row: Row, column_names: Sequence[str]) -> bool:
    return _filled_cells(row) > 1 and any(cell.casefold() in column_names for cell in row.cells)


def _shares_a_word(row: Row, rows: Sequence[Row]) -> bool:
    words = [(n, cell) for n, cell in enumerate(row.cells) if cell and not is_number(cell)]
    others = (other.cells for other in rows if other.cells != row.cells)
    return any(cells[n : n + 1] == [word] for cells in others for n, word in words)


def _numbers_the_columns(row: Row) -> bool:
    """Return whether a row counts up from 0 or 1, as pandas' default header does."""
    counts = [int(cell) for cell in row.cells if cell.isdecimal() and len(cell) < 10]
    is_run = all(b == a + 1 for a, b in pairwise(counts))
    return len(counts) >= max(4, _filled_cells(row) - 2) and counts[0] <= 1 and is_run


def _rectangular(table: Table, header: Row | None) -> Table:
    """Refuse ragged rows, and drop the empty columns that are only margins or spacing."""
    rows = table.rows
    width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    for row in rows:
        if any(row.cells[width:]) or len(row.cells) < width:
            raise ntb.UserError(
                f"{table.place(row)} has {len(row.cells)} cells, and most rows have {width}. "
                "Complete or remove it. A shorter sequence is filled up with NaN."
            )
    names = [header.cells[0].removeprefix("# "), *header.cells[1:]] if header else []
    if header and any(names[width:]):
        raise ntb.UserError(
            f"{table.place(header)} names {len(names)} columns, and the rows have {width}."
        )
    if header and len(names) < width and any(row.cells[-1] for row in rows):
        names = ["", *names]  # R leaves out the name of the row numbers.
    names = (names + [""] * width)[:width]
    used = [n for n in range(width) if names[n] or any(row.cells[n] for row in rows)]
    if not header:  # Without names, an empty column between others is a missing value.
        used = list(range(used[0], used[-1] + 1))
    return table._replace(
        header=[names[n] for n in used] if header else None,
        rows=[Row(row.line, [row.cells[n] for n in used]) for row in rows],
    )
