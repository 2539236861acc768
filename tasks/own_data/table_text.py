"""From the text of a table, as people and spreadsheets save it, to a header and rows of cells."""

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
_LINES_TO_JUDGE_BY = 50
_GROUPED = re.compile(r"[-+−]?[1-9]\d{0,2},\d{3}")


class Row(NamedTuple):
    line: int
    cells: list[str]


class Table(NamedTuple):
    path: Path
    header: list[str] | None
    rows: list[Row]
    """All equally wide."""
    separator: str

    def place(self, row: Row) -> str:
        return f"{self.path}, line {row.line}"


def read_table(path: Path, column_names: Sequence[str]) -> Table:
    """A first row that has one of `column_names` is a header, even if the rest are numbers."""
    text = read_text(path)
    separator = _separator(text)
    rows = list(_rows(text, separator, path))
    # A title has words alone, and fewer than the table has columns.
    width = Counter(len(row.cells) for row in rows if _has_values(row)).most_common(1)
    if not width:
        raise ntb.UserError(f"{path} has no rows of a label and numbers.")
    start = next(n for n, row in enumerate(rows) if _has_values(row) or _names(row, column_names))
    start += _names(rows[start], column_names) or _numbers_the_columns(rows[start])
    above, rows = rows[:start], rows[start:]
    if not rows:
        raise ntb.UserError(f"{path} has a header, but no samples.")
    headers = [row for row in above if _filled(row) > 1 and len(row.cells) >= _filled(rows[0]) - 1]
    header = max(reversed(headers), key=_filled, default=None)
    if header:  # Joined files repeat it.
        rows = [row for row in rows if row.cells != header.cells]
    return _squared(Table(path, None, rows, separator), header)


def with_decimal_points(table: Table, columns: Sequence[int]) -> Iterator[list[str]]:
    """Each row's cells in these columns. A comma in them must be the decimal mark throughout."""
    values = [[row.cells[n] for n in columns] for row in table.rows]
    marks = {
        mark: next((n for n, cells in enumerate(values) if mark in "".join(cells)), None)
        for mark in ",."
    }
    if (first := marks[","]) is None:
        return iter(values)
    could_group = table.separator != ";" and all(
        _GROUPED.fullmatch(cell) for cells in values for cell in cells if "," in cell
    )
    if marks["."] is not None or could_group:
        cell = next(cell for cell in values[first] if "," in cell)
        point = marks["."]
        other = "" if point is None else f", and line {table.rows[point].line} has a point"
        raise ntb.UserError(
            f"{table.place(table.rows[first])}: the comma in {cell[:40]!r} could mark decimals or "
            f"thousands{other}. Save all numbers with one decimal mark and no grouping."
        )
    return ([cell.replace(",", ".") for cell in cells] for cells in values)


def is_number(cell: str) -> bool:
    return bool(cell) and number(cell.replace(",", ".")) is not None


def _separator(text: str) -> str:
    """The first that most of the last lines have. A comma may also be a decimal mark."""
    lines = [line for line in text.rsplit("\n", 4 * _LINES_TO_JUDGE_BY) if line.strip()]
    lines = [re.sub(r'"[^"]*"', "", line).strip(" ") for line in lines[-_LINES_TO_JUDGE_BY:]]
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


def _filled(row: Row) -> int:
    return sum(map(bool, row.cells))


def _has_values(row: Row) -> bool:
    """Whether a row has the numbers of a sample or a step, unlike a title or most headers."""
    cells = [cell for cell in row.cells[:8] + row.cells[8:][-8:] if cell]
    count = sum(map(is_number, cells))
    return len(cells) > 1 and count >= max(1, len(cells) - 4) and not cells[0].startswith("#")


def _names(row: Row, column_names: Sequence[str]) -> bool:
    return _filled(row) > 1 and any(cell.casefold() in column_names for cell in row.cells)


def _numbers_the_columns(row: Row) -> bool:
    """Whether a row counts 0, 1, 2, … from its first or second number on, as pandas writes."""
    counts = [int(cell) for cell in row.cells if cell.isdecimal() and len(cell) < 10]
    is_run = all(b == a + 1 for a, b in pairwise(counts))
    return len(counts) >= max(4, _filled(row) - 2) and counts[0] <= 1 and is_run


def _squared(table: Table, header: Row | None) -> Table:
    """Refuse ragged rows, and drop the columns that are empty from top to bottom."""
    rows = table.rows
    width = Counter(len(row.cells) for row in rows).most_common(1)[0][0]
    for row in rows:
        if any(row.cells[width:]) or len(row.cells) < width:
            raise ntb.UserError(
                f"{table.place(row)} has {len(row.cells)} cells, and most rows have {width}. "
                "Complete or remove it. A shorter sequence is filled up with NaN."
            )
    names = header.cells if header else []
    if header and any(names[width:]):
        raise ntb.UserError(
            f"{table.place(header)} names {len(names)} columns, and the rows have {width}."
        )
    if header and len(names) < width and any(row.cells[-1] for row in rows):
        names = ["", *names]  # R leaves out the name of the row numbers.
    names = (names + [""] * width)[:width]
    used = [n for n in range(width) if any(row.cells[n] for row in rows)]
    return table._replace(
        header=[names[n] for n in used] if header else None,
        rows=[Row(row.line, [row.cells[n] for n in used]) for row in rows],
    )
