"""Pieces for plugins that work on sequences [T, B, N]."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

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


@contextmanager
def one_sequence() -> Iterator[None]:
    """All calls in the block are pieces of one sequence."""
    token = _draws.set({})
    try:
        yield
    finally:
        _draws.reset(token)


def rows_at(table: Tensor, t: Tensor, method: str) -> Tensor:
    """The rows for the steps `t` of a parameter that has one row for each step."""
    if t[-1] >= len(table):
        raise UserError(
            f"{method} has parameters for {len(table)} steps, and this sequence reaches step "
            f"{int(t[-1]) + 1}. Raise max_steps, or restart the count with state.next_window()."
        )
    return table[t]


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


class SequenceBatchNorm(nn.BatchNorm1d):
    """Batch norm over steps and samples together, which leaves padding out."""

    def forward(self, input: Tensor, mask: Tensor | None = None) -> Tensor:
        if mask is None:
            return super().forward(input.flatten(0, 1)).view(input.shape)
        return input.new_zeros(input.shape).index_put((mask,), super().forward(input[mask]))
