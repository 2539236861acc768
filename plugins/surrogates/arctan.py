import math

from torch import Tensor

import neurobench_temporal as ntb


class Arctan(ntb.Surrogate):
    """The slope of an arctangent, with area 1 and peak k / 2 at a width of 1."""

    name = "arctan"
    citation = "Fang et al., ICCV 2021"

    surrogate_slope: float = ntb.option(2.0, "Steepness k", gt=0)

    def derivative(self, z: Tensor) -> Tensor:
        x = z * (math.pi / 2 * self.surrogate_slope / self.surrogate_width)
        return self.surrogate_slope / 2 / (1 + x * x)


@ntb.hookimpl
def register_surrogates(register: ntb.Register) -> None:
    register(Arctan)
