"""The number format of dense products. Neurons and their kernels never go below float32."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, Literal

import torch
from torch.backends import cudnn

from .torch_private import onednn_has_bf16

Precision = Literal["float32", "bf16"]


def has_bf16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device.type == "cpu" and onednn_has_bf16()


def dense_products(precision: Precision, device: torch.device) -> AbstractContextManager[Any]:
    """Return a context that runs products in `precision`, or float32 if the device lacks it."""
    if precision == "bf16" and has_bf16(device):
        # A CUDA graph must convert the weights again at each replay.
        return torch.autocast(device.type, torch.bfloat16, cache_enabled=False)
    return without_tf32(device)


@contextmanager
def without_tf32(device: torch.device) -> Iterator[None]:
    """Turn off TF32, in which cuDNN's convolutions and LSTMs round operands to 11 bits."""
    with ExitStack() as restore:
        # Reading the flag fails if the user has set `fp32_precision`. Their choice is kept.
        with suppress(RuntimeError):
            if device.type == "cuda" and cudnn.allow_tf32:
                cudnn.allow_tf32 = False
                restore.callback(setattr, cudnn, "allow_tf32", True)
        yield


def autocast_dtype(device: torch.device) -> torch.dtype | None:
    """The dtype of `torch.autocast` on this device, or None where it is off."""
    is_on = device.type != "meta" and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None
