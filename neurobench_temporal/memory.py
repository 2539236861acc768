"""Refusing work that cannot fit in memory before any of it is allocated."""

import psutil

from .errors import UserError

FLOAT_BYTES = 4


def require_memory(needed_bytes: int, what: str, remedy: str) -> None:
    """Raise a `UserError` if `what` needs more memory than this machine has."""
    installed = psutil.virtual_memory().total
    if needed_bytes > installed:
        raise UserError(
            f"{what} would need {needed_bytes / 1e9:,.1f} GB of memory, "
            f"and this machine has {installed / 1e9:,.1f} GB. {remedy}"
        )
