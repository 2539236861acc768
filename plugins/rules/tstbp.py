import torch
from torch import Tensor

import neurobench_temporal as ntb


class TSTBP(ntb.LearningRule):
    """Truncated back-propagation through time: the gradient stops between segments."""

    name = "tstbp"
    citation = "Ma et al., Spiking Neural Networks for Temporal Processing"

    truncation: int = ntb.option(25, "Steps K in a segment", gt=0)

    def carry(self, value: Tensor, t: Tensor) -> Tensor:
        length = float(self.truncation)
        # Rounded, since a GPU multiplies by 1 / length and may land just under the whole number.
        return torch.where(torch.round(t / length) * length == t, value.detach(), value)


@ntb.hookimpl
def register_rules(register: ntb.Register) -> None:
    register(TSTBP)
