"""The time index that methods are given, and parameters with one row for each step."""

import torch
from torch import Tensor

from ..base.errors import UserError


def step_numbers(start: int, steps: int, device: torch.device) -> Tensor:
    """Return the time indices `t`, tagged with their end so that `rows_at` need not read a GPU."""
    t = torch.arange(start, start + steps, device=device)
    vars(t)["end"] = start + steps
    return t


def rows_at(table: Tensor, t: Tensor, method: str) -> Tensor:
    """Return the rows for the steps `t` [T] of a table [max_steps, ...] with a row for each step.

    Raises a `UserError` that names `method` if the sequence is longer than the table.
    """
    end = vars(t).get("end") or int(t.max()) + 1
    if end > len(table):
        raise UserError(
            f"{method} has parameters for {len(table)} steps, and this sequence reaches step "
            f"{end}. Raise max_steps, or restart the count with state.next_window()."
        )
    return table[end - len(t) : end] if "end" in vars(t) else table[t]
