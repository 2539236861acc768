"""Refusing work that cannot fit in memory before any of it is allocated."""

import psutil
import torch

from .errors import UserError

FLOAT_BYTES = 4
FLOAT_BITS = 8 * FLOAT_BYTES


def require_memory(
    needed_bytes: int, what: str, remedy: str, device: torch.device | None = None
) -> None:
    """Raise a `UserError` if `needed_bytes` exceeds the machine's memory, or a CUDA `device`'s.

    The message starts with `what` and ends with `remedy`:

        ntb.require_memory(4 * samples * steps, "The data", "Use fewer steps.")
    """
    where, installed = "machine", psutil.virtual_memory().total
    if device is not None and device.type == "cuda":
        where, installed = "GPU", torch.cuda.get_device_properties(device).total_memory
    if needed_bytes > installed:
        raise UserError(
            f"{what} would need {needed_bytes / 1e9:,.1f} GB of memory, "
            f"and this {where} has {installed / 1e9:,.1f} GB. {remedy}"
        )
