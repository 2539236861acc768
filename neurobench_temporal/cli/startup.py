"""Settings of the interpreter that suit a command, and that a library should leave alone."""

import gc
from typing import Any

_USUAL = gc.get_threshold()
_WHILE_IMPORTING = 100
"""More collections of the middle generation than importing PyTorch and Numba brings about."""


def postpone_full_collection() -> None:
    """Keep the garbage collector from scanning all of PyTorch again and again as it is imported."""
    gc.set_threshold(*_USUAL[:2], _WHILE_IMPORTING)
    if _resume not in gc.callbacks:
        gc.callbacks.append(_resume)


def _resume(phase: str, details: dict[str, Any]) -> None:
    if phase == "stop" and details["generation"] == 2:
        gc.set_threshold(*_USUAL)
