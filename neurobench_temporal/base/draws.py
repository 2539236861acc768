"""Random draws, such as a dropout mask, that all chunks of one sequence must share."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from torch import Tensor

_draws: ContextVar[dict[object, Tensor] | None] = ContextVar("draws", default=None)


def once_per_sequence(owner: object, draw: Callable[[], Tensor]) -> Tensor:
    """Return `draw()`, drawn once for all chunks of a sequence that runs in chunks.

    For randomness that must stay fixed over time, such as a dropout mask. `owner` tells the draws
    of different modules apart: `ntb.once_per_sequence(self, lambda: torch.rand(batch, size))`.
    """
    held = _draws.get()
    if held is None:
        return draw()
    if owner not in held:
        held[owner] = draw()
    return held[owner]


def one_sequence() -> AbstractContextManager[None]:
    """All calls in the block are chunks of one sequence."""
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
