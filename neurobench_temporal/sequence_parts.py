"""Pieces for plugins that work on sequences [T, B, N]."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from .errors import UserError

_draws: ContextVar[dict[object, Tensor] | None] = ContextVar("draws", default=None)


def once_per_sequence(owner: object, draw: Callable[[], Tensor]) -> Tensor:
    """`draw()`, but the same for all pieces of a sequence that an online rule has cut up."""
    held = _draws.get()
    if held is None:
        return draw()
    if owner not in held:
        held[owner] = draw()
    return held[owner]


def one_sequence() -> AbstractContextManager[None]:
    """All calls in the block are pieces of one sequence."""
    held = _draws.get()
    return _holding({} if held is None else held)


def separate_sequences() -> AbstractContextManager[None]:
    """Each call in the block is a sequence of its own, also within `one_sequence`."""
    return _holding(None)


@contextmanager
def _holding(draws: dict[object, Tensor] | None) -> Iterator[None]:
    token = _draws.set(draws)
    try:
        yield
    finally:
        _draws.reset(token)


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


class Dropout(nn.Dropout):
    """On the CPU, NumPy draws the mask, several times faster. PyTorch's seed still decides it."""

    def forward(self, input: Tensor) -> Tensor:
        if not (self.training and 0 < self.p < 1 and input.is_cpu):
            return super().forward(input)
        generator = np.random.default_rng(int(torch.randint(2**62, ())))
        draws = torch.from_numpy(generator.random(input.shape, np.float32))
        return input * draws.ge_(self.p).div_(1 - self.p)


class LockedDropout(nn.Module):
    """Dropout with one mask [B, N] for all steps."""

    def __init__(self, share: float) -> None:
        super().__init__()
        self.share = share

    def forward(self, x: Tensor) -> Tensor:
        if not (self.training and self.share):
            return x
        return x * once_per_sequence(
            self, lambda: functional.dropout(x.new_ones(x.shape[1:]), self.share)
        )
