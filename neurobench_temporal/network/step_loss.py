"""The cross-entropy of a prediction at every step, without the logits of all steps at once."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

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
                block = block.detach().to(features.dtype).requires_grad_()
                term = share * functional.cross_entropy(
                    block, wanted, reduction="sum", label_smoothing=label_smoothing
                )
                found.copy_(*torch.autograd.grad(term, block))
                loss += term.detach()
            logits.backward(gradient)
    assert features.grad is not None
    return loss, features.grad
