"""From logits at every step to predictions.

With a decay κ the logits z first pass a leaky integrator: y[t] = κ y[t−1] + (1 − κ) z[t].
"""

import functools

import torch
from torch import Tensor

from ..contracts.architecture import Readout


def time_weights(readout: Readout, decay: float, x: Tensor, lengths: Tensor | None) -> Tensor:
    """The weight [T, B] of each step's logits in a sequence's one prediction; zero on padding."""
    steps, batch = x.shape[:2]
    if lengths is None and x.is_cpu:
        return _without_padding(readout, decay, steps).expand(steps, batch)
    ends = torch.full((1,), steps, device=x.device) if lengths is None else lengths
    return _until(ends, readout, decay, steps).expand(steps, batch)


@functools.lru_cache(8)
def _without_padding(readout: Readout, decay: float, steps: int) -> Tensor:
    with torch.inference_mode(False):
        return _until(torch.full((1,), steps, device="cpu"), readout, decay, steps)


def _until(ends: Tensor, readout: Readout, decay: float, steps: int) -> Tensor:
    remaining = ends - 1 - torch.arange(steps, device=ends.device)[:, None]
    fading = decay ** remaining.clamp(min=0).float()
    weights = ((1 - decay) * fading if readout == "last" else 1 - decay * fading) * (remaining >= 0)
    return weights / ends if readout == "mean" else weights


def pool(sequence: Tensor, weights: Tensor) -> Tensor:
    """Σ_t weights[t] · sequence[t]."""
    weights = weights.to(sequence.dtype)
    if weights.stride(1) == 0:  # The same for all samples: one product, and no transposed copy.
        return (weights[:, 0] @ sequence.flatten(1)).view(sequence.shape[1:])
    return torch.einsum("tb,tbn->bn", weights, sequence)


def integrate(logits: Tensor, decay: float, previous: Tensor | None) -> Tensor:
    """The leaky integrator's output at every step."""
    outputs = [torch.zeros_like(logits[0]) if previous is None else previous]
    for row in logits.unbind():
        outputs.append(torch.lerp(row, outputs[-1], decay))
    return torch.stack(outputs[1:])
