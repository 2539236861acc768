"""The results of Ma et al., and the settings behind them, from liyc5929/neuroseqbench."""

import csv
import functools
import json
from pathlib import Path

import neurobench_temporal as ntb


class Paper(ntb.Study):
    """The cells of the paper's tables."""

    name = "paper"
    citation = "Ma et al., Spiking Neural Networks for Temporal Processing"

    def cells(self) -> list[ntb.Cell]:
        return _read_cells()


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
