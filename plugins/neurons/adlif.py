import math

import torch
from torch import Tensor, nn

import neurobench_temporal as ntb

from .clamping import within
from .normalized import AdaptiveNeuron

Interval = tuple[float, float]


class AdLIF(AdaptiveNeuron):
    """LIF with an adaptation current, and a built-in batch norm on its input.

    As in Ma et al., a spike subtracts 1 whatever the threshold. Each learned constant is clamped to
    its range. With the decays α and β, the neuron is stable for β − 1 < p < (1 + α)(1 + β)/(1 − α),
    which includes 0 to 1. Its authors' range for p, −1 to 1, is unstable in its lower half.
    """

    name = "adlif"
    citation = "Bittar and Garner, Frontiers in Neuroscience 2022"
    scale_and_shift = AdaptiveNeuron.scale_and_shift

    tau_mem_range: Interval = ntb.option((5, 25), "Time constants of the potential")
    tau_adapt_range: Interval = ntb.option((30, 120), "Time constants of the adaptation")
    coupling_range: Interval = ntb.option(
        (0, 1), "Weights p of the potential in the adaptation; negative ones can be unstable"
    )
    jump_range: Interval = ntb.option((0, 2), "Jumps q of the adaptation after a spike")
    zero_init: bool = ntb.option(False, "Start p and q at 0")
    input_bias: bool = ntb.option(True, "Give the input synapses a bias, which the norm cancels")

    def build(self) -> None:
        if min(*self.tau_mem_range, *self.tau_adapt_range) <= 0:
            raise ntb.UserError("adlif: time constants must be positive.")
        super().build()
        self.intervals = {
            "mem_decay": sorted(math.exp(-1 / tau) for tau in self.tau_mem_range),
            "adapt_decay": sorted(math.exp(-1 / tau) for tau in self.tau_adapt_range),
            "coupling": sorted(self.coupling_range),
            "jump": sorted(self.jump_range),
        }
        for name, interval in self.intervals.items():
            start = torch.empty(self.size).uniform_(*interval)
            if self.zero_init and name in ("coupling", "jump"):
                start.zero_()
            self.register_parameter(name, nn.Parameter(start))

    def constants(self) -> tuple[Tensor, ...]:
        return tuple(within(getattr(self, name), *ends) for name, ends in self.intervals.items())


@ntb.hookimpl
def register_neurons(register: ntb.Register) -> None:
    register(AdLIF)
