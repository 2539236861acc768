"""Converts and checks a neuron's variables. A layer's state holds them all as real floats."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..base.blame import bad_return
from ..contracts.neuron import Neuron


def as_declared(stored: Tensor, dtype: torch.dtype | None) -> Tensor:
    """A state variable as the neuron's step sees it: complex, boolean or real."""
    if dtype is not None and dtype.is_complex:
        return torch.complex(stored[..., 0], stored[..., 1])
    return stored != 0 if dtype == torch.bool else stored


def as_stored(value: Tensor, like: Tensor) -> Tensor:
    """A state variable as floats: [B, N, 2] for a complex [B, N], and 0 or 1 for a boolean."""
    if value.is_complex():
        return torch.stack([value.real, value.imag], -1)
    return value.to(like.dtype) if value.dtype == torch.bool else value


def declared_value(neuron: Neuron, name: str, value: Any, batch: int, like: Tensor) -> Tensor:
    """An entry of `initial_state` as a tensor [B, N] or [B, N, K]: complex, boolean or float."""
    if name == "t":
        raise bad_return(neuron.initial_state, "declares 't', the time index. Rename it.")
    if isinstance(value, int | float):
        tensor = like.new_full((), value, dtype=torch.bool if isinstance(value, bool) else None)
    elif isinstance(value, complex):
        tensor = torch.complex(like.new_full((), value.real), like.new_full((), value.imag))
    else:
        tensor = torch.as_tensor(value)
        dtype = like.dtype.to_complex() if tensor.is_complex() else like.dtype
        tensor = tensor.to(like.device, torch.bool if tensor.dtype == torch.bool else dtype)
    try:
        return tensor.expand(batch, neuron.size, *tensor.shape[2:])
    except RuntimeError:
        raise bad_return(
            neuron.initial_state,
            f"returned {name!r} with shape {list(tensor.shape)}; expected a number, "
            f"[{neuron.size}], [{batch}, {neuron.size}] or [{batch}, {neuron.size}, branches].",
        ) from None


def next_state(neuron: Neuron, returned: Any, before: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Check what `step` returned against the variables that it was given."""
    if not (
        isinstance(returned, tuple) and len(returned) == 2 and isinstance(returned[1], Mapping)
    ):
        raise bad_return(neuron.step, "must return (spikes, ntb.State(...)).")
    after = {**returned[1], "s": returned[0]}
    if after.keys() != before.keys():
        raise bad_return(
            neuron.step,
            f"returned the state {sorted(after.keys() - {'s'})}; "
            f"initial_state declares {sorted(before.keys() - {'s'})}.",
        )
    for name, value in before.items():
        if problem := _mismatch(after[name], value):
            raise bad_return(neuron.step, f"returned {name!r} {problem}.")
    return {name: as_stored(after[name], before["s"]) for name in before}


def _mismatch(found: Any, expected: Tensor) -> str | None:
    if not isinstance(found, Tensor):
        return f"as {type(found).__name__}; expected a tensor"
    if found.shape != expected.shape:
        return f"with shape {list(found.shape)}; expected {list(expected.shape)}"
    if found.is_complex() != expected.is_complex():
        return f"as {found.dtype}, but it starts as {expected.dtype}; a complex one starts as 0j"
    if expected.dtype == torch.bool:
        return None if found.dtype == torch.bool else f"as {found.dtype}, but it starts as bool"
    if not (found.is_complex() or found.is_floating_point()):
        return (
            f"as {found.dtype}; expected floats, as self.spike(v - threshold) gives. "
            "A boolean variable starts as False"
        )
    return None
