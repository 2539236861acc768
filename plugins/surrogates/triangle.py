from torch import Tensor

import neurobench_temporal as ntb


class Triangle(ntb.Surrogate):
    """A triangle of area 1 that reaches zero one width from the threshold."""

    name = "triangle"
    citation = "Deng et al., ICLR 2022"

    def derivative(self, z: Tensor) -> Tensor:
        return (self.surrogate_width - z.abs()).clamp(min=0) / self.surrogate_width**2


@ntb.hookimpl
def register_surrogates(register: ntb.Register) -> None:
    register(Triangle)
