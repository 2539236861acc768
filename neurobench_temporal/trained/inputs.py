"""Checks what a user hands to a trained model, and finds its padding."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..base.errors import UserError
from ..data.batches import padding_mask
from ..layers.endings import without_padding


def as_tensor(values: Any) -> Tensor:
    """A tensor as it is, or a copy of an array or list, whose floats keep their precision."""
    if isinstance(values, Tensor):
        return values
    try:
        return torch.from_numpy(np.array(values, order="C"))
    except (TypeError, ValueError) as error:
        raise UserError(f"Expected a tensor, array or list of numbers: {error}") from None


def checked_lengths(lengths: Any, x: Tensor) -> Tensor | None:
    """The steps [B] of each sample of x [T, B, …]: `lengths`, or those before its tail of NaN."""
    if lengths is None:
        present = ~x.isnan().reshape(*x.shape[:2], -1).all(2)
        if present[-1].all():
            return None
        # A sample of NaN alone keeps one step, which is then refused.
        return (present * torch.arange(len(x), device=x.device)[:, None]).amax(0) + 1
    ends = as_tensor(lengths).long().to(x.device)
    if ends.shape != x.shape[1:2] or ends.min() < 1 or ends.max() > len(x):
        raise UserError(f"Expected {x.shape[1]} lengths from 1 to {len(x)}, found {ends}.")
    return ends


def finite_features(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Features [T, B, F] with zeros as padding. Raises `UserError` for any other missing value."""
    if (mask := padding_mask(lengths, len(x))) is not None:
        x = without_padding(x, mask.to(x.device))
    if not x.isfinite().all():  # A threshold would turn them into plausible logits.
        step, sample, channel = (~x.isfinite()).nonzero()[0].tolist()
        raise UserError(
            f"The inputs hold NaN or infinity, in channel {channel} of sample {sample} at step "
            f"{step}. Fill it in. Only the end of a sample may be NaN, in all channels."
        )
    return x
