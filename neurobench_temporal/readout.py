"""How much each step counts in a sequence's one prediction."""

from typing import Literal

import torch
from torch import Tensor

Readout = Literal["last", "mean", "sum"]


def time_weights(readout: Readout, x: Tensor, lengths: Tensor | None) -> Tensor:
    """The weights [T, B], zero on padding, for a sequence shaped like `x`."""
    steps, batch = x.shape[:2]
    ends = torch.tensor([steps], device=x.device) if lengths is None else lengths
    remaining = ends - 1 - torch.arange(steps, device=x.device)[:, None]
    weights = (remaining == 0 if readout == "last" else remaining >= 0).float()
    if readout == "mean":
        weights = weights / ends
    return weights.expand(steps, batch)


def pool(sequence: Tensor, weights: Tensor) -> Tensor:
    """Σ_t weights[t] · sequence[t]."""
    return torch.einsum("tb,tbn->bn", weights.to(sequence.dtype), sequence)
