from torch import Tensor

import neurobench_temporal as ntb


class SDBP(ntb.LearningRule):
    """Back-propagation through layers only: no gradient through leak, reset or recurrence."""

    name = "sdbp"
    citation = "Ma et al., Spiking Neural Networks for Temporal Processing"

    def carry(self, value: Tensor, t: Tensor) -> Tensor:
        return value.detach()


@ntb.hookimpl
def register_rules(register: ntb.Register) -> None:
    register(SDBP)
