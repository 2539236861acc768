from torch import Tensor

import neurobench_temporal as ntb


class Rectangle(ntb.Surrogate):
    """1 within half the width of the threshold, else 0. Its height is 1, not 1 / width."""

    name = "rectangle"
    citation = "Wu et al., Frontiers in Neuroscience 2018"

    def derivative(self, z: Tensor) -> Tensor:
        return (z.abs() < self.surrogate_width / 2).to(z.dtype)


@ntb.hookimpl
def register_surrogates(register: ntb.Register) -> None:
    register(Rectangle)
