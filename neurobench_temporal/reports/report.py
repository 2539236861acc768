"""`ntb.report` and the `Report` that it returns."""

from __future__ import annotations

import io
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich.console import Console

from ..base.errors import UserError, unknown
from ..base.files import PathLike
from ..plugin.ownership import METHOD_KINDS
from ..runs.store.results import write_beside_runs
from .comparison import Comparison, leading_kind, task_name
from .folds import join_folds
from .naming import renamed, with_baseline
from .records import Record, Source, read_records
from .significance import intervals, tests
from .tables import Table, energy, metrics, parameters, printable, published, scores
from .text_formats import as_csv, as_latex, as_markdown, print_table
from .tradeoff import tradeoff

if TYPE_CHECKING:
    from ..plugin.registry import PluginRef
    from .figures import Plot

FORMAT_OF_SUFFIX = {
    ".txt": "text",
    ".md": "markdown",
    ".csv": "csv",
    ".tex": "latex",
    ".html": "html",
}
TABLES = {
    table.__name__: table
    for table in (scores, published, tests, tradeoff, intervals, metrics, energy, parameters)
}
_WHY_EMPTY = {
    "published": "No run here has published settings",
    "metrics": "No run here has several metrics",
    "tests": "No row here shares a task with a baseline, which --against names",
}
_TEXT_WIDTH = 200
_DEFAULT_TABLES = {"csv": ["scores"], "html": list(TABLES)}


def report(
    *sources: Source | Iterable[Source],
    tasks: Sequence[str] | str = (),
    kind: str | None = None,
    baselines: bool = False,
    against: str | None = None,
    names: Mapping[str, str] | None = None,
    plugins: Sequence[PluginRef] = (),
    data_dir: PathLike | None = None,
) -> Report:
    """Compare finished runs, as `ntb report` does, and return a `Report`.

    A source is a folder of runs (by default `runs`), a file of `ntb run --json` lines, or results.
    `tasks` keeps only those tasks, and `kind` only the default methods and the runs that vary that
    kind, such as "neuron". `baselines` adds the results that come with the installed studies.
    `against` names the row, such as "lstm", that the others are tested against. `names` maps
    rows, methods and tasks to the names to display, as in `{"tclif": "TC-LIF"}`.
    `plugins` and `data_dir` are needed only by the figures that run a plugin's code.
    Raises `UserError` if no finished run is found.

    >>> ntb.report("runs", kind="neuron").save("table.tex")
    """
    default = [] if baselines and not Path("runs").exists() else ["runs"]
    listed = [s for given in sources or default for s in _as_list(given)]
    problems: list[str] = []
    records = join_folds(read_records(listed, problems), problems)
    if baselines and (records or not listed):
        records += _baselines(records, problems)
    if not records:
        paths = ", ".join(str(source) for source in listed if not isinstance(source, Mapping))
        found = "".join(f"\n{printable(problem)}" for problem in problems[:5])
        raise UserError(f"There is no finished run in {paths or 'these records'}.{found}")
    records = _filtered(records, _as_list(tasks), kind)
    comparison, names = Comparison.of(records, problems), names or {}
    if against is not None:
        original = {shown: name for name, shown in names.items()}
        comparison = with_baseline(comparison, original.get(against, against))
    return Report(renamed(comparison, names), problems, _as_list(plugins), data_dir)


@dataclass(eq=False, repr=False)
class Report:
    """Tables and figures that compare runs. Made by `ntb.report`; `print` shows the scores.

    The `tables` argument of a method names some of "scores", "published", "tests", "tradeoff",
    "intervals", "metrics", "energy" and "parameters". The default is the first three, but all in
    HTML and the first in CSV.
    """

    comparison: Comparison
    problems: list[str]
    """A line for each run or figure that was left out, with the reason."""
    plugins: Sequence[PluginRef]
    data_dir: PathLike | None

    def __str__(self) -> str:
        return self.render("text")

    def _repr_markdown_(self) -> str:
        return self.render("markdown")

    def show(self, console: Console, tables: Sequence[str] = ()) -> None:
        """Print the tables on a rich console, split to fit its width."""
        for table in self._tables("text", tables):
            print_table(table, console)

    def render(self, format: str, tables: Sequence[str] = ()) -> str:
        """Return the report in the format "text", "markdown", "csv", "latex" or "html"."""
        if format == "text":
            text = io.StringIO()
            console = Console(file=text, width=_TEXT_WIDTH, color_system=None, force_jupyter=False)
            self.show(console, tables)
            return text.getvalue()
        chosen = self._tables(format, tables)
        if format == "html":
            from .page import as_page

            return as_page(self.comparison, chosen, self._plots, self.problems)
        if format == "csv" and len(chosen) > 1:
            raise UserError("A CSV file holds one table. Ask for each by itself.")
        writers = {"markdown": as_markdown, "csv": as_csv, "latex": as_latex}
        if format not in writers:
            raise unknown("format", format, FORMAT_OF_SUFFIX.values())
        preamble = "% Needs \\usepackage{booktabs,graphicx}\n" if format == "latex" else ""
        return preamble + "\n".join(map(writers[format], chosen))

    def save(self, file: PathLike, tables: Sequence[str] = ()) -> None:
        """Write the report to a .txt, .md, .csv, .tex or .html file."""
        format = format_of(Path(file))
        # Excel reads a CSV file as UTF-8 only after a byte order mark.
        encoding = "utf-8-sig" if format == "csv" else "utf-8"
        write_beside_runs(Path(file), self.render(format, tables).encode(encoding))

    def save_figures(self, folder: PathLike) -> list[Path]:
        """Write every figure into `folder` as PDF and as PNG, and return the files' paths."""
        paths, formats, taken = [], ("pdf", "png"), Counter[str]()
        for plot in self._plots:
            name = f"{plot.section} {plot.title}".lower()
            stem = re.sub(r"[^a-z0-9]+", "-", name)[:120].strip("-")
            taken[stem] += 1
            stem += f"_{taken[stem]}" if taken[stem] > 1 else ""
            for suffix, content in zip(formats, plot.render(*formats), strict=True):
                paths.append(Path(folder) / f"{stem}.{suffix}")
                write_beside_runs(paths[-1], content)
        return paths

    def _tables(self, format: str, names: Sequence[str]) -> list[Table]:
        wanted = _as_list(names) or _DEFAULT_TABLES.get(format, ["scores", "published", "tests"])
        for name in set(wanted) - TABLES.keys():
            raise unknown("table", name, TABLES)
        tables = [table for name in wanted if (table := TABLES[name](self.comparison)).rows]
        if not tables:
            raise UserError(f"{_WHY_EMPTY[wanted[0]]}, so that table would be empty.")
        return tables

    @cached_property
    def _plots(self) -> list[Plot]:
        # Imported here, since tables need neither matplotlib nor PyTorch.
        from .figures import result_plots
        from .network_figures import raster_plot, surrogate_plot
        from .truth_figures import truth_plots

        plots = [*result_plots(self.comparison, self.problems), *truth_plots(self.comparison)]
        plots.append(surrogate_plot(self.plugins))
        raster = raster_plot(self.comparison, self.plugins, self.data_dir, self.problems)
        return [*plots, raster] if raster else plots


def format_of(file: Path) -> str:
    if file.suffix.lower() not in FORMAT_OF_SUFFIX:
        raise UserError(
            f"Cannot tell the format of {file}. End it in {', '.join(FORMAT_OF_SUFFIX)}."
        )
    return FORMAT_OF_SUFFIX[file.suffix.lower()]


def _as_list(given: Any) -> list[Any]:
    return [given] if isinstance(given, str | os.PathLike | Mapping | type) else list(given)


def _baselines(own: Sequence[Record], problems: list[str]) -> list[Record]:
    """Return the baselines measured on the same data as one of `own`, or all if `own` is empty."""
    from ..plugin.registry import installed

    files = [study().baselines() for study in installed().of_kind("study").values()]
    data = {record.data.hash for record in own}
    read = read_records(filter(None, files), problems)
    shipped = [record.model_copy(update={"is_shipped": True}) for record in read]
    means = join_folds(shipped, problems)
    # A run of one fold, or without folds, may have the data of a single shipped fold.
    candidates = means + [fold for mean in means for fold in mean.fold_records]
    found = [r for r in candidates if r.data.hash in data] if own else means
    if not found:
        problems.append("No baseline has the data of these runs: a task's options change its data.")
    return found


def _filtered(records: list[Record], tasks: Sequence[str], kind: str | None) -> list[Record]:
    if tasks:
        names = [{record.config.task, task_name(record)} for record in records]
        for task in set(tasks) - (present := set().union(*names)):
            raise unknown("task among these runs", task, present)
        records = [r for r, own in zip(records, names, strict=True) if own.intersection(tasks)]
    if kind:
        if kind not in METHOD_KINDS:
            raise unknown("kind", kind, METHOD_KINDS)
        records = [record for record in records if leading_kind(record) in (None, kind)]
        if not records:
            raise UserError(f"None of these runs varies the {kind}.")
    return records
