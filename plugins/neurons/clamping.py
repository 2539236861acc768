"""A clamp for learned constants that may sit exactly on a bound."""

from torch import Tensor


def within(parameter: Tensor, low: float, high: float) -> Tensor:
    """Clamp, with a gradient on the bounds too, where some versions of PyTorch's give none."""
    clamped = parameter.detach().clamp(low, high)
    return parameter.where(parameter == clamped, clamped)
