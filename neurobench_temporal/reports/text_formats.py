"""Writes tables for the terminal, Markdown, CSV and LaTeX, escaping names for each."""

import csv
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import rich.table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from ..base.spreadsheets import as_text
from .tables import Entry, Heading, Table, printable, wrapped

_MISSING = "–"
_HEADING_WIDTH, _NAME_WIDTH = 26, 36
_TERMINAL_STYLES = {"best": "bold", "second": "underline", "own": "bold cyan"}
_LATEX_STYLES = {"best": r"\textbf{%s}", "own": r"\textbf{%s}", "second": r"\underline{\smash{%s}}"}
_LATEX_COLUMNS, _LATEX_ROWS = 7, 36
_LATEX = str.maketrans(
    {character: f"\\{character}" for character in "#$%&_{}"}
    # At the start of a row, LaTeX would read these as options of the preceding \\.
    | {character: f"{{{character}}}" for character in "[]*"}
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\texttt{\char34}",
        "±": r"$\pm$",
        "↑": r"$\uparrow$",
        "↓": r"$\downarrow$",
        _MISSING: "--",
    }
)


def _letters(item: Heading | Entry, marks: Mapping[str, str]) -> str:
    return ",".join(sorted(marks[note] for note in item.notes))


def _marked(text: str, item: Heading | Entry, marks: Mapping[str, str]) -> str:
    return printable(text or _MISSING) + (f" [{_letters(item, marks)}]" if item.notes else "")


def print_table(table: Table, console: Console) -> None:
    """Print a table. Columns that do not fit the console continue in further tables below."""
    marks = table.marks()

    def header(heading: Heading) -> list[str]:
        above = (line for text in heading.above for line in wrapped(text, _HEADING_WIDTH))
        return [*above, _marked(heading.name, heading, marks)]

    rows = [*table.rows, *table.footer]
    widths = [
        2 + max(map(cell_len, [*header(h), *(_marked(r[n].text, r[n], marks) for r in rows)]))
        for n, h in enumerate(table.headings)
    ]
    room = console.width - min(widths[0], console.width // 2)
    parts: list[list[int]] = [[]]
    for n in range(1, len(widths)):
        # Only a table of methods by tasks is split. The others wrap their text instead.
        if table.spans() and parts[-1] and sum(widths[m] for m in [*parts[-1], n]) > room:
            parts.append([])
        parts[-1].append(n)
    console.print(Text.assemble((f"{table.title}. ", "bold"), table.caption))
    for part in map(table.part, parts):
        shown = rich.table.Table(box=None, pad_edge=False)
        for heading in part.headings:
            name = Text("\n".join(header(heading)))
            shown.add_column(name, justify="right" if heading.numeric else "left", overflow="fold")
        for row in (*part.rows, *part.footer):
            cells = ((_marked(e.text, e, marks), _TERMINAL_STYLES.get(e.emphasis, "")) for e in row)
            shown.add_row(*map(Text.assemble, cells))
        console.print("", shown)
    console.print("", *(Text(f"[{m}] {printable(note)}") for note, m in marks.items()), sep="\n")
    if marks:
        console.print()


def as_markdown(table: Table) -> str:
    marks = table.marks()

    def line(texts: Sequence[str]) -> str:
        return f"| {' | '.join(texts)} |"

    def cell(entry: Entry) -> str:
        text = _markdown_text(_marked(entry.text, entry, marks))
        return f"**{text}**" if entry.emphasis in ("best", "own") else text

    return "\n".join(
        [
            f"**{table.title}.** {table.caption}\n",
            line([_markdown_text(_marked(str(h), h, marks)) for h in table.headings]),
            line(["--:" if heading.numeric else "---" for heading in table.headings]),
            *(line([cell(entry) for entry in row]) for row in (*table.rows, *table.footer)),
            *(f"\n{_markdown_text(f'[{m}] {printable(note)}')}" for note, m in marks.items()),
            "",
        ]
    )


def _markdown_text(text: str) -> str:
    # Character references, since not every Markdown dialect lets a backslash escape these.
    text = re.sub(r"[&<>~$@]|:(?=//)|(?<=www)\.", lambda found: f"&#{ord(found[0])};", text)
    return re.sub(r"[\\`*_\[\]|]", r"\\\g<0>", text)


def as_csv(table: Table) -> str:
    """Return CSV with an unrounded column for each number, and each row's notes in the last."""
    columns = [
        (n, heading, name)
        for n, heading in enumerate(table.headings)
        for name in dict.fromkeys(name for row in table.rows for name in row[n].numbers) or [""]
    ]
    text = io.StringIO()
    writer = csv.writer(text, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")
    writer.writerow([*(_csv_text(f"{h} {name}".strip()) for _, h, name in columns), "notes"])
    for row in table.rows:
        values = (
            row[n].numbers.get(name) if h.numeric else _csv_text(row[n].text)
            for n, h, name in columns
        )
        filled = ((h, entry) for h, entry in zip(table.headings, row, strict=True) if entry.text)
        notes = (f"{h}: {note}" for h, entry in filled for note in (*h.notes, *entry.notes))
        writer.writerow([*values, _csv_text(" ".join(notes))])
    return text.getvalue()


def _csv_text(text: str) -> str:
    return printable(as_text(text))


def as_latex(table: Table) -> str:
    """Return LaTeX floats, several if the table exceeds a page. They need booktabs and graphicx."""
    count = len(table.headings)
    step = _LATEX_COLUMNS if count <= _LATEX_COLUMNS + 1 else _LATEX_COLUMNS - 1
    wide = [table.part(range(n, min(n + step, count))) for n in range(1, count, step)]
    parts = [
        replace(part, rows=part.rows[n : n + _LATEX_ROWS])
        for part in wide
        for n in range(0, len(part.rows), _LATEX_ROWS)
    ]
    # LaTeX can defer only a limited number of floats, so each page is flushed.
    return "\\clearpage\n".join(
        "\n".join([*_latex_float(part, continued=n > 0), ""]) for n, part in enumerate(parts)
    )


def _latex_float(table: Table, continued: bool) -> Iterator[str]:
    marks = table.marks()

    def cell(text: str, item: Heading | Entry, emphasis: str = "") -> str:
        mark = rf"\textsuperscript{{{_letters(item, marks)}}}" if item.notes else ""
        text = _latex_lines(text or _MISSING, _NAME_WIDTH, "[t]{@{}l@{}}")
        return _LATEX_STYLES.get(emphasis, "%s") % text + mark

    title = f"{table.title}, continued" if continued else table.title
    yield r"\begin{table*}"
    yield r"\centering"
    yield rf"\caption{{{_latex_text(f'{title}. {table.caption}')}}}\smallskip"
    yield r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
    yield rf"\begin{{tabular}}{{{''.join('r' if h.numeric else 'l' for h in table.headings)}}}"
    yield r"\toprule"
    rules = ""
    for line in table.spans():
        cells, rules, start = [], "", 1
        for text, span in line:
            lines = _latex_lines(text, _HEADING_WIDTH, "[b]{@{}c@{}}")
            cells.append(rf"\multicolumn{{{span}}}{{c}}{{{lines}}}" if text else "")
            rules += rf"\cmidrule(lr){{{start}-{start + span - 1}}}" if text else ""
            start += span
        yield rf"{' & '.join(cells)} \\"
    yield rf"{rules} {' & '.join(cell(h.name, h) for h in table.headings)} \\".lstrip()
    for rows in filter(None, (table.rows, table.footer)):
        yield r"\midrule"
        for row in rows:
            yield rf"{' & '.join(cell(e.text, e, e.emphasis) for e in row)} \\"
    yield r"\bottomrule"
    yield r"\end{tabular}}\par\smallskip"
    for note, mark in marks.items():
        yield rf"{{\footnotesize\raggedright\textsuperscript{{{mark}}}{_latex_text(note)}\par}}"
    yield r"\end{table*}"


def _latex_lines(text: str, width: int, layout: str) -> str:
    lines = r"\\".join(map(_latex_text, broken := wrapped(text, width)))
    return rf"\begin{{tabular}}{layout}{lines}\end{{tabular}}" if len(broken) > 1 else lines


def _latex_text(text: str) -> str:
    pieces = re.split(r"(?<=-)(?=-)", printable(text))  # Two hyphens would become a dash.
    return "{}".join(piece.translate(_LATEX) for piece in pieces)
