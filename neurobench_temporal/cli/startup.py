"""Settings of the interpreter that suit a command, and that a library should leave alone."""

import gc
from typing import Any

_WHILE_IMPORTING = 100
"""More collections of the middle generation than importing PyTorch and Numba brings about."""


def postpone_full_collection() -> None:
    """Keep the garbage collector from scanning all of PyTorch again and again as it is imported."""
    young, middle, old = gc.get_threshold()
    if old >= _WHILE_IMPORTING:
        return

    def resume(phase: str, details: dict[str, Any]) -> None:
        if phase == "stop" and details["generation"] == 2:
            gc.callbacks.remove(resume)
            gc.set_threshold(*gc.get_threshold()[:2], old)

    gc.set_threshold(young, middle, _WHILE_IMPORTING)
    gc.callbacks.append(resume)
