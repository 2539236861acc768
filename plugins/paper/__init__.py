"""The results of Ma et al., and the settings behind them, from liyc5929/neuroseqbench."""

import csv
import dataclasses
import functools
import json
import tomllib
from pathlib import Path

import neurobench_temporal as ntb

_NUMERALS = ("I", "II", "III", "IV", "V", "VI", "VII")


class Paper(ntb.Study):
    """The cells of the paper's tables."""

    name = "paper"
    citation = "Ma et al., Spiking Neural Networks for Temporal Processing"

    def cells(self) -> list[ntb.Cell]:
        return _read_cells()

    def baselines(self) -> Path:
        return Path(__file__).with_name("baselines.jsonl")

    def tables(self) -> dict[str, list[ntb.Cell]]:
        # Fig. 8 is kept out of `cells`, so that its lengths never become a method's recipe.
        tables = super().tables() | {"fig8": _figure_8()}
        tables.pop("VIII", None)  # Table VIII lists settings and has no scores.
        return tables

    def table_name(self, table: str) -> str:
        return f"table{_NUMERALS.index(table) + 1}" if table in _NUMERALS else table


def _figure_8() -> list[ntb.Cell]:
    """A cell for each curve and sequence length of Fig. 8."""
    figure = tomllib.loads(Path(__file__).with_name("fig8.toml").read_text(encoding="utf-8"))
    task, cells = figure["task"], []
    known = {(c.table, c.method, c.recurrent): c for c in _read_cells() if c.task == task}
    for curve in figure["curves"]:
        method, recurrent = curve["method"], curve["network"] == "rec"
        base = known.get((curve["table"], method, recurrent)) or ntb.Cell(
            "", task, method, recurrent, {}, statistic="test_best"
        )
        for steps in figure["steps"]:
            settings = {**base.settings, f"{task}.steps": steps}
            # A published value exists only for the sequence length of the model's table.
            is_published = steps == base.settings.get(f"{task}.steps", figure["steps"][0])
            cell = dataclasses.replace(base, table="fig8", settings=settings, inferred=True)
            cells.append(cell if is_published else dataclasses.replace(cell, value=None, caveat=""))
    return cells


@functools.cache
def _read_cells() -> list[ntb.Cell]:
    files = sorted(Path(__file__).parent.glob("*.csv"))
    return [
        ntb.Cell(
            table=row["table"],
            task=row["task"],
            method=row["method"],
            recurrent=row["network"] == "rec",
            settings=json.loads(row["settings"]),
            value=float(row["value"]) if row["value"] else None,
            statistic=row["statistic"],
            inferred=row["source"] == "inferred",
            quirks=json.loads(row["quirks"] or "{}"),
            caveat=row.get("caveat", ""),
        )
        for file in files
        for row in csv.DictReader(file.read_text(encoding="utf-8").splitlines())
    ]


@ntb.hookimpl
def register_studies(register: ntb.Register) -> None:
    register(Paper)
