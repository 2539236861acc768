from torch import Tensor

import neurobench_temporal as ntb

from .bell import bell


class MultiGaussian(ntb.Surrogate):
    """A Gaussian minus two wider ones on either side, so slightly negative in the tails."""

    name = "multi-gaussian"
    citation = "Yin, Corradi and Bohté, Nature Machine Intelligence 2021"

    def derivative(self, z: Tensor) -> Tensor:
        x = z * (2 / self.surrogate_width)
        return bell(x, 1, 1.15) - bell(x - 1, 6, 0.15) - bell(x + 1, 6, 0.15)


@ntb.hookimpl
def register_surrogates(register: ntb.Register) -> None:
    register(MultiGaussian)
