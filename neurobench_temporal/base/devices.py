"""Choosing a device, and doing work on it that the caller must not notice."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from .draws import separate_sequences
from .errors import UserError

AUTO_DEVICE = "auto"


def usable_device(name: str) -> torch.device:
    """`auto` is an NVIDIA GPU if there is one. Other GPUs have no kernels, so it passes them by."""
    if name == AUTO_DEVICE:
        name = "cuda" if torch.cuda.is_available() and torch.version.cuda else "cpu"
    try:
        return torch.zeros(1, device=name).cpu().to(name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise UserError(f"The device {name!r} cannot be used: {reason}. Try cpu.") from None


def made_on(device: torch.device) -> AbstractContextManager[Any]:
    """New tensors in the block start on this device, since copying them there would wait for it."""
    return nullcontext() if device.type == "cpu" else device


def forked_random(device: torch.device) -> AbstractContextManager[Any]:
    return torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type)


@contextmanager
def isolated(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Gradients on, float32, and random numbers that neither shift nor reuse the caller's."""
    with (
        forked_random(device),
        separate_sequences(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        if seed is not None:
            # Not `torch.manual_seed`, which would also reseed the devices that were not forked.
            torch.default_generator.manual_seed(seed)
            if device.type != "cpu":
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.get_device_module(device).set_rng_state(state, device)
        yield
