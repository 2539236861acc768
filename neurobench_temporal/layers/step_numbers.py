"""The time index that methods are given, and parameters with one row for each step."""

import torch
from torch import Tensor

from ..base.errors import UserError
from ..base.torch_private import has_no_values


def step_numbers(start: int | Tensor, steps: int, device: torch.device) -> Tensor:
    """Return the time indices `t`, tagged with their end so that `rows_at` need not read a GPU.

    `start` is a tensor only while a graph is recorded. One from `any_step` is the index already.
    """
    if isinstance(start, Tensor):
        return start if "limits" in vars(start) else torch.arange(steps, device=device) + start
    t = torch.arange(start, start + steps, device=device)
    vars(t)["end"] = start + steps
    return t


def any_step(t: Tensor, limits: dict[str, int]) -> Tensor:
    """Tag the index [1] of a step as one that Python must not read, since it is being traced.

    `rows_at` then leaves the check to the caller, and notes each method's rows in `limits`.
    """
    vars(t)["limits"] = limits
    return t


def rows_at(table: Tensor, t: Tensor, method: str) -> Tensor:
    """Return the rows for the steps `t` [T] of a table [max_steps, ...] with a row for each step.

    Raises a `UserError` that names `method` if the sequence is longer than the table.
    """
    if (limits := vars(t).get("limits")) is not None:
        limits[method] = min(len(table), limits.get(method, len(table)))
        return table.index_select(0, t)
    if "end" not in vars(t) and has_no_values():
        return table[t]
    end = vars(t).get("end") or int(t.max()) + 1
    require_rows(method, len(table), end)
    return table[end - len(t) : end] if "end" in vars(t) else table[t]


def require_rows(method: str, rows: int, end: int) -> None:
    """Raise a `UserError` if a sequence of `end` steps is too long for a method's table."""
    if end > rows:
        raise UserError(
            f"{method} has parameters for {rows} steps, and this sequence reaches step "
            f"{end}. Raise max_steps, or restart the count with state.next_window()."
        )
