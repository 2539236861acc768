"""The contract of a study: published results, and the settings behind them."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..plugin.component import Component

NO_METHOD = "none"


@dataclass(frozen=True)
class Cell:
    """One published number of a study's table, with the settings of the run behind it."""

    table: str
    task: str
    method: str
    """A plugin's name, or `none` for the default methods."""
    recurrent: bool
    settings: Mapping[str, Any]
    """Training keys by name, and options as `component.option`."""
    value: float | None = None
    statistic: str = "test"
    """The entry of a result that `value` compares with, such as `test_best` or `energy.name`."""
    inferred: bool = False
    """True if the settings were not published with the value."""
    quirks: Mapping[str, Any] = field(default_factory=dict)
    """Further settings that repeat a bug behind `value`. A recipe leaves them out."""
    caveat: str = ""
    """Why `value` cannot be compared with ours, if it cannot."""
    plugins: Sequence[str] = ()
    """Other methods that the recipe takes in place of the defaults, such as a surrogate."""
    remarks: Sequence[str] = ()
    """Sentences that are shown wherever `value` is, such as that it is known at second hand."""


class Study(Component, ABC):
    """Base of studies: published cells, for `--recipe NAME` and `ntb reproduce`."""

    kind = "study"

    @abstractmethod
    def cells(self) -> Sequence[Cell]:
        """Every cell of the study."""

    def default_cells(self) -> Sequence[Cell]:
        """The cells whose recipes also apply without `--recipe`, where the paper has no cell."""
        return ()

    def baselines(self) -> Path | None:
        """A file of measured results, one `result.json` object a line, for `ntb report`."""
        return None

    def tables(self) -> dict[str, list[Cell]]:
        """The cells, by the name that `ntb reproduce` takes for their table."""
        tables: dict[str, list[Cell]] = {}
        for cell in self.cells():
            tables.setdefault(self.table_name(cell.table), []).append(cell)
        return tables

    def table_name(self, table: str) -> str:
        """The name on the command line, in any letter case, of a `Cell.table`."""
        return table
