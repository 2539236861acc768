"""Random draws, such as a dropout mask, that all chunks of one sequence must share."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar

from torch import Tensor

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
