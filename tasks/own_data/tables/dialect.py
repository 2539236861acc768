"""Finds a table's separator, decimal mark, header and first row from its opening lines."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

import neurobench_temporal as ntb

from .cells import kind, may_be_grouped, value
from .names import folded, hint

_SEPARATORS = "\t;|, "
_FEWEST_LINES, _MOST_LINES, _MOST_BYTES = 20, 400, 1 << 16
_EDGE = 32
_GROUPING = re.compile(r"(?<=\d)[.,'’\s](?=\d{3}\b)")


class Row(NamedTuple):
    line: int
    cells: list[str]


class Dialect(NamedTuple):
    separator: str
    decimal: str
    header: Row | None
    rows: list[Row]
    """The first rows of data."""
    width: int
    """The number of cells in most of them."""


def opening(data: bytes) -> str:
    """Return the first lines of a file."""
    lines: list[bytes] = []
    size = 0
    for line in io.BytesIO(data):
        if len(lines) >= (_FEWEST_LINES if size > _MOST_BYTES else _MOST_LINES):
            break
        lines.append(line)
        size += len(line)
    return b"".join(lines).decode()


def ends_rows_with_semicolons(text: str) -> bool:
    """Return whether rows are written as in `1,2,3;`."""
    lines = _last_lines(text)
    return bool(lines) and all("," in line and line.find(";") == len(line) - 1 for line in lines)


def at_edges(width: int) -> list[int]:
    """Return the positions of a row's first and last columns, where all but values stand."""
    return sorted({*range(min(width, _EDGE)), *range(max(0, width - _EDGE), width)})


def find_dialect(text: str, path: Path, known: Collection[str]) -> Dialect:
    """Read the opening lines. A row with one of the `known` names is a header, whatever else."""
    separator = _separator(text)
    rows = list(_rows(text, separator, path))
    if not rows:
        raise ntb.UserError(f"{path} has no rows.")
    body = rows[len(rows) // 2 :]
    width = Counter(len(row.cells) for row in body).most_common(1)[0][0]
    full = Counter(map(_filled, body)).most_common(1)[0][0]
    valued = [n for n in at_edges(width) if _are_values([row.cells[n : n + 1] for row in body[:9]])]
    first_cells = Counter(row.cells[0] for row in rows)

    def has_values(row: Row) -> bool:
        return _are_values([row.cells[n : n + 1] for n in valued])

    def is_sample(n: int) -> bool:
        row, first = rows[n], rows[n].cells[0]
        if not first or kind(first) != "word":
            return has_values(row) and _filled(row) >= min(2, full)
        if first_cells[first] > 1 and 0 not in valued and not names_columns(row):
            return has_values(row) or _filled(row) == 1
        # A line such as "Sampling rate;100" is a title, and not a sample that was cut short.
        header_follows = any(_filled(row) < _filled(r) and not has_values(r) for r in rows[n:][:20])
        is_title = _filled(row) <= min(3, full - 2) or (_filled(row) < full and header_follows)
        return has_values(row) and not is_title

    def names_columns(row: Row) -> bool:
        names = [row.cells[n] for n in at_edges(len(row.cells))]
        words = [name for name in names if kind(name) == "word"]
        return any(folded(word) in known or hint(word) in ("label", "target") for word in words)

    start = next((n for n in range(len(rows)) if is_sample(n)), len(rows))
    if start == len(rows):
        raise ntb.UserError(f"{path} has no rows of numbers. Expected a table of samples.")
    first = rows[start]
    is_stored = len(first.cells) > 1 and all(folded(cell) in known for cell in first.cells)
    is_headed = any(names_columns(row) and _filled(row) >= full for row in rows[:start])
    if not is_headed and (is_stored or names_columns(first) or _numbers_the_columns(first)):
        start += not _shares_a_word(first, rows)  # A class may be called "target".
    above = [row for row in rows[:start] if _filled(row) >= max(min(2, full), full - 1)]
    # Beside the names there may be a row of units, or of headings that span several columns.
    header = max(above, key=lambda row: (names_columns(row), _distinct_names(row)), default=None)
    if not (rows := rows[start:]):
        raise ntb.UserError(f"{path} has a header, but no samples.")
    return Dialect(separator, _decimal(rows, separator), header, rows, width)


def _last_lines(text: str) -> list[str]:
    lines = [re.sub(r'"[^"]*"', '""', line).strip(" ") for line in text.split("\n")]
    lines = [line for line in lines if line.strip()]
    return lines[len(lines) // 2 :][-50:]


def _separator(text: str) -> str:
    """Return the first of `_SEPARATORS` that occurs in most lines."""
    lines = _last_lines(text)
    found = [mark for mark in _SEPARATORS if 2 * sum(mark in line for line in lines) > len(lines)]
    if "," in found[1:]:  # A label may have a semicolon or a bar.
        pieces = "\n".join(lines).replace(found[0], "\n")
        if re.search(r",([-+\d.]+,|(?<=[^\d\s],)[-+\d]|(?<=\d,)[^\W\d])", pieces):
            top = text.lstrip().partition("\n")[0]
            return found[0] if top.count(found[0]) == lines[-1].count(found[0]) > 1 else ","
    return found[0] if found else ","


def _rows(text: str, separator: str, path: Path) -> Iterator[Row]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for cells in reader:
            cells = list(map(str.strip, cells))
            if any(cells):
                yield Row(line, list(filter(None, cells)) if separator == " " else cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise ntb.UserError(f"{path}, line {line}: {error}. Is a quote left open?") from None


def _decimal(rows: Sequence[Row], separator: str) -> str:
    """Return the mark of most numbers whose mark cannot set off thousands, or the usual one."""
    cells = (cell for row in rows[:50] for cell in row.cells[:_EDGE] if kind(cell) == "number")
    marks = Counter(m for cell in cells for m in ".," if m in cell and not may_be_grouped(cell))
    return marks.most_common(1)[0][0] if marks else "," if separator == ";" else "."


def _filled(row: Row) -> int:
    return len(row.cells) - row.cells.count("")


def _distinct_names(row: Row) -> int:
    """Count a row's different cells. The first may be empty, above row numbers."""
    return len(set(row.cells[1:]) - {""})


def _are_values(cells: Sequence[list[str]]) -> bool:
    """Return whether at least half of the filled cells are not words, as in data."""
    kinds = [kind(_GROUPING.sub("", cell)) for own in cells for cell in own if cell]
    return bool(kinds) and 2 * kinds.count("word") <= len(kinds)


def _shares_a_word(row: Row, rows: Sequence[Row]) -> bool:
    words = [n for n in at_edges(len(row.cells)) if kind(row.cells[n]) == "word"]
    others = (other.cells for other in rows if other.cells != row.cells)
    return any(cells[n : n + 1] == [row.cells[n]] for cells in others for n in words)


def _numbers_the_columns(row: Row) -> bool:
    """Return whether a row counts up, as pandas' default header and a header of times do."""
    numbers = [value(cell) for cell in row.cells if kind(cell) == "number"]
    if len(numbers) < max(4, _filled(row) - 6) or not np.isfinite(numbers).all():
        return False
    steps = np.diff(numbers)
    if any(kind(cell) == "word" for cell in row.cells):
        return bool(steps[0] > 0 and np.allclose(steps, steps[0], rtol=0.01))
    is_whole = all(cell.isdecimal() for cell in row.cells if cell)
    return is_whole and numbers[0] <= 1 and bool((steps == 1).all())
