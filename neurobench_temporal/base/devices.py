"""Choosing a device, and isolating trial runs from the caller's random state and modes."""

import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from .draws import separate_sequences
from .errors import UserError
from .tape import recorder
from .torch_private import outside_dispatch_modes, without_saved_tensor_hooks

AUTO_DEVICE = "auto"
_CPU = torch.device("cpu")


def usable_device(name: str) -> torch.device:
    """The named device, or a `UserError`. `auto` is an NVIDIA GPU if there is one, else the CPU."""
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


@contextmanager
def forked_random(device: torch.device = _CPU) -> Iterator[None]:
    """Restore the random state of Python, NumPy and PyTorch, also on `device`, after the block."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(
            [] if device.type == "cpu" else [device], device_type=device.type
        ):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


@contextmanager
def isolated(device: torch.device, seed: int | None = None) -> Iterator[None]:
    """Run a trial with gradients on, without autocast, and on a fork of the random state."""
    if recording := recorder.get():
        recording.refuse("a layer had to be compiled again during the recording")
    with (
        forked_random(device),
        separate_sequences(),
        outside_dispatch_modes(),
        without_saved_tensor_hooks(),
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
