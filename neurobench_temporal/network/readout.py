"""From logits at every step to one prediction for a sequence.

A pool leaves out the first `skip` steps, but always counts a sample's last step.
"""

import functools

import torch
from torch import Tensor

from ..contracts.architecture import Readout
from ..data.batches import Batch, padding_mask

LINEAR_READOUTS = ("last", "mean", "sum")
"""The pools that are a weighted sum of the steps, and have the task's loss on that sum."""


def time_weights(
    readout: Readout, decay: float, x: Tensor, lengths: Tensor | None, skip: int = 0
) -> Tensor:
    """The weight [T, B] of each step's logits in a linear pool; zero on padding.

    With a decay κ, the weights include a leaky integrator y[t] = κ y[t−1] + (1 − κ) z[t].
    """
    steps, batch = x.shape[:2]
    if lengths is None and x.is_cpu:
        return _without_padding(readout, decay, steps, skip).expand(steps, batch)
    ends = torch.full((1,), steps, device=x.device) if lengths is None else lengths
    return _until(ends, readout, decay, steps, skip).expand(steps, batch)


@functools.lru_cache(8)
def _without_padding(readout: Readout, decay: float, steps: int, skip: int) -> Tensor:
    with torch.inference_mode(False):
        return _until(torch.full((1,), steps, device="cpu"), readout, decay, steps, skip)


def _until(ends: Tensor, readout: Readout, decay: float, steps: int, skip: int) -> Tensor:
    t = torch.arange(steps, device=ends.device)[:, None]
    remaining, first = ends - 1 - t, (ends - 1).clamp(0, skip)
    fading = decay ** remaining.clamp(min=0).float()
    if readout == "last":
        return (1 - decay) * fading * (remaining >= 0)
    weights = (decay ** (first - t).clamp(min=0).float() - decay * fading) * (remaining >= 0)
    return weights / (ends - first) if readout == "mean" else weights


def pool(sequence: Tensor, weights: Tensor) -> Tensor:
    """Σ_t weights[t] · sequence[t]."""
    weights = weights.to(sequence.dtype)
    if weights.stride(1) == 0:  # The same for all samples: one product, and no transposed copy.
        return (weights[:, 0] @ sequence.flatten(1)).view(sequence.shape[1:])
    return torch.einsum("tb,tbn->bn", weights, sequence)


def real_steps(logits: Tensor, batch: Batch) -> tuple[Tensor, Tensor]:
    """Logits [T, B, classes] and their targets, with steps and samples joined and no padding."""
    if (mask := padding_mask(batch.lengths, len(logits))) is not None:
        return logits[mask], batch.targets[mask]
    return logits.flatten(0, 1), batch.targets.flatten(0, 1)


def counted_steps(y: Tensor, lengths: Tensor | None, skip: int) -> Tensor:
    """Whether each step [T, B] of y counts in a pool."""
    return time_weights("sum", 0, y, lengths, skip) > 0


def scores(readout: Readout, y: Tensor, lengths: Tensor | None, skip: int) -> Tensor:
    """Pool a filter's output y [T, B, classes] to [B, classes]."""
    if readout == "max":  # The filter's start at 0 counts too.
        return y.where(counted_steps(y, lengths, skip)[..., None], 0).max(0).values.relu()
    if readout == "softmax-sum":
        y, readout = y.softmax(-1), "sum"
    return pool(y, time_weights("mean" if readout == "step-loss" else readout, 0, y, lengths, skip))


def running_scores(
    readout: Readout, y: Tensor, total: Tensor, done: Tensor, skip: int, memory: int | None
) -> tuple[Tensor, Tensor]:
    """The `scores` of a sequence that goes on with y after `done` [B, 1] earlier steps.

    Also returns the `total` for the next call; it starts at 0. Once `memory` steps have counted,
    it loses the share 1 / memory at each step. The pool `last` needs no total, and is not taken.
    """
    for number, row in enumerate(y.unbind(), 1):
        counted = done + (number - skip)
        if skip:
            total = total * (counted > 1)
        if memory:
            total = torch.where(counted > memory, total - total / memory, total)
        row = row.softmax(-1) if readout == "softmax-sum" else row
        total = total.maximum(row) if readout == "max" else total + row
    if readout not in ("mean", "step-loss"):
        return total, total
    return total / (counted.clamp(1, memory) if skip or memory else counted), total
