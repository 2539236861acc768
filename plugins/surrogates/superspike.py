from torch import Tensor

import neurobench_temporal as ntb


class SuperSpike(ntb.Surrogate):
    """The slope of a fast sigmoid, with peak 1 and long tails."""

    name = "superspike"
    citation = "Zenke and Ganguli, Neural Computation 2018"

    surrogate_slope: float = ntb.option(100.0, "Steepness k; SpyTorch has 100, snnTorch 25", gt=0)

    def derivative(self, z: Tensor) -> Tensor:
        return 1 / (1 + z.abs() * (self.surrogate_slope / self.surrogate_width)) ** 2


@ntb.hookimpl
def register_surrogates(register: ntb.Register) -> None:
    register(SuperSpike)
