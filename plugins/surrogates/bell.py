"""The curve of which the Gaussian surrogates are made."""

import math

import torch
from torch import Tensor


def bell(x: Tensor, deviation: float, weight: float) -> Tensor:
    """The normal density with mean 0 and this deviation, times `weight`."""
    height = weight / (deviation * math.sqrt(2 * math.pi))
    return height * torch.exp(x * x * (-0.5 / deviation**2))
