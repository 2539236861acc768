import torch
from torch import Tensor

import neurobench_temporal as ntb


class Exponential(ntb.Surrogate):
    """SLAYER's two-sided exponential, with area c and peak c k / 2 at a width of 1."""

    name = "exponential"
    citation = "Shrestha and Orchard, NeurIPS 2018"

    surrogate_slope: float = ntb.option(5.0, "Steepness k", gt=0)
    surrogate_gain: float = ntb.option(0.4, "Factor c on the gradient", gt=0)

    def derivative(self, z: Tensor) -> Tensor:
        peak = self.surrogate_gain * self.surrogate_slope / 2
        return peak * torch.exp(z.abs() * (-self.surrogate_slope / self.surrogate_width))


@ntb.hookimpl
def register_surrogates(register: ntb.Register) -> None:
    register(Exponential)
