"""Refusing work that cannot fit in memory before any of it is allocated."""

import psutil
import torch

from .errors import UserError

FLOAT_BYTES = 4


def require_memory(
    needed_bytes: int, what: str, remedy: str, device: torch.device | None = None
) -> None:
    """Raise a `UserError` if `what` needs more memory than this machine has, or that GPU."""
    where, installed = "machine", psutil.virtual_memory().total
    if device is not None and device.type == "cuda":
        where, installed = "GPU", torch.cuda.get_device_properties(device).total_memory
    if needed_bytes > installed:
        raise UserError(
            f"{what} would need {needed_bytes / 1e9:,.1f} GB of memory, "
            f"and this {where} has {installed / 1e9:,.1f} GB. {remedy}"
        )
