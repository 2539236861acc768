import torch
from torch import Tensor

import neurobench_temporal as ntb


class Sigmoid(ntb.Surrogate):
    """The slope of a logistic function, with area 1 and peak 1 / width."""

    name = "sigmoid"
    citation = "Bittar and Garner, Frontiers in Neuroscience 2022"

    def derivative(self, z: Tensor) -> Tensor:
        slope = 4 / self.surrogate_width
        logistic = torch.sigmoid(slope * z)
        return slope * logistic * (1 - logistic)


@ntb.hookimpl
def register_surrogates(register: ntb.Register) -> None:
    register(Sigmoid)
