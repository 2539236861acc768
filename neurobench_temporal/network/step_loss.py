"""The cross-entropy of a prediction at every step, without the logits of all steps at once."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..base.draws import one_sequence
from ..data.schema import UNLABELLED

MOST_LOGITS = 1 << 24
_CACHED_LOGITS = 1 << 18


def loss_and_gradient(
    decode: Callable[[Tensor], Tensor],
    features: Tensor,
    targets: Tensor,
    classes: int,
    label_smoothing: float,
) -> tuple[Tensor, Tensor]:
    """The mean loss of features [T, B, N], and their gradient. The decoder's goes to `.grad`."""
    features = features.detach().requires_grad_()
    share = 1 / (targets != UNLABELLED).sum().clamp(min=1).to(features)
    loss = features.new_zeros(())
    steps = max(1, MOST_LOGITS // (features.shape[1] * classes))
    with one_sequence():
        for start in range(0, len(features), steps):
            logits = decode(features[start : start + steps]).flatten(0, 1)
            gradient = torch.empty_like(logits)
            rows = max(1, _CACHED_LOGITS // classes) if logits.is_cpu else len(logits)
            parts = (logits.detach(), targets[start : start + steps].flatten(), gradient)
            for block, wanted, found in zip(*(part.split(rows) for part in parts), strict=True):
                loss += _cross_entropy(block.to(share), wanted, share, label_smoothing, found)
            logits.backward(gradient)
    assert features.grad is not None
    return loss, features.grad


def _cross_entropy(
    logits: Tensor, targets: Tensor, share: Tensor, smoothing: float, gradient: Tensor
) -> Tensor:
    """`share` times the summed loss of logits [rows, classes]. It fills in their `gradient`.

    Autograd would take each exponential twice.
    """
    labelled = targets[:, None] != UNLABELLED
    targets, shares = targets[:, None] * labelled, share * labelled
    shifted = logits - logits.amax(1, keepdim=True)
    expected = shifted.gather(1, targets)
    if smoothing:
        expected = expected.lerp(shifted.mean(1, keepdim=True), smoothing)
    powers = shifted.mul_(math.log2(math.e)).exp2_()  # MKL's exp is slow on AMD's processors.
    total = powers.sum(1, keepdim=True)
    if smoothing:
        powers -= smoothing / powers.shape[1] * total
    powers.scatter_add_(1, targets, (smoothing - 1) * total)
    torch.mul(powers, shares / total, out=gradient)
    return share * (total.log() - expected).where(labelled, 0).sum()
