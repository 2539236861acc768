import math

import torch
from torch import Tensor

import neurobench_temporal as ntb


class MultiGaussian(ntb.Surrogate):
    """A Gaussian minus two wider ones on either side, so slightly negative in the tails."""

    name = "multi-gaussian"
    citation = "Yin, Corradi and Bohté, Nature Machine Intelligence 2021"

    def derivative(self, z: Tensor) -> Tensor:
        def bell(x: Tensor, deviation: float, weight: float) -> Tensor:
            height = weight / (deviation * math.sqrt(2 * math.pi))
            return height * torch.exp(x * x * (-0.5 / deviation**2))

        x = z * (2 / self.surrogate_width)
        return bell(x, 1, 1.15) - bell(x - 1, 6, 0.15) - bell(x + 1, 6, 0.15)


@ntb.hookimpl
def register_surrogates(register: ntb.Register) -> None:
    register(MultiGaussian)
