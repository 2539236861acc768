"""The time index that methods are given, and parameters with one row for each step."""

import torch
from torch import Tensor

from ..base.errors import UserError


def step_numbers(start: int, steps: int, device: torch.device) -> Tensor:
    """The `t` that methods get. It knows its end, so that `rows_at` need not ask the device."""
    t = torch.arange(start, start + steps, device=device)
    vars(t)["end"] = start + steps
    return t


def rows_at(table: Tensor, t: Tensor, method: str) -> Tensor:
    """The rows for the steps `t` of a parameter that has one row for each step."""
    end = vars(t).get("end") or int(t.max()) + 1
    if end > len(table):
        raise UserError(
            f"{method} has parameters for {len(table)} steps, and this sequence reaches step "
            f"{end}. Raise max_steps, or restart the count with state.next_window()."
        )
    return table[end - len(t) : end] if "end" in vars(t) else table[t]
