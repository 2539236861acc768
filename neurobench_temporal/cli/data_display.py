"""Shows what a task reads, without training."""

import contextlib
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..datasets.display import paragraphs
from ..runs.config.assembly import load_task
from ..runs.config.settings import Settings
from . import display


def described_data(cell: Settings, data_dir: Path | None) -> dict[str, Any]:
    """Return the entry `data` that the cell's result would have, with the data's `warnings`."""
    cell.pin_imports()
    with contextlib.redirect_stdout(sys.stderr):  # Keep plugins' prints out of the results.
        _, data = load_task(cell, data_dir)
        return data.describe() | {"warnings": list(data.warnings)}


def show_data(name: str, data: Mapping[str, Any], said: set[str]) -> None:
    """Print each paragraph about these data that is not yet among those `said`."""
    notes = [f"Warning: {text}" for text in (*data["warnings"], data["caveat"]) if text]
    for paragraph in (*paragraphs(name, data), *notes):
        if paragraph not in said:
            said.add(paragraph)
            display.say(paragraph, "")
