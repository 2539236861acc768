import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import neurobench_temporal as ntb

from .filters import causal_filter
from .widths import width_maps

HIGHEST_MODE_LR = 1e-3


class Modes(ntb.CountedModule):
    """For each feature, a bank of damped oscillators that it drives, and a weighted sum of them."""

    def __init__(self, width: int, modes: int, per_step: bool) -> None:
        super().__init__()
        self.per_step, self.state_size = per_step, 2 * modes * width
        self.log_damping = nn.Parameter(torch.full((width, modes), math.log(0.5)))
        self.frequency = nn.Parameter(math.pi * torch.arange(modes).repeat(width, 1))
        self.log_dt = nn.Parameter(torch.empty(width, 1).uniform_(math.log(1e-3), math.log(0.1)))
        self.c = nn.Parameter(torch.randn(width, modes, 2) * math.sqrt(0.5))
        self.skip = nn.Parameter(torch.randn(width))

    def kernel(self, steps: int) -> Tensor:
        """The response [steps, width] to one input."""
        a = torch.complex(-self.log_damping.exp(), self.frequency)
        rate = self.log_dt.exp() * a
        gain = torch.view_as_complex(self.c) * (rate.exp() - 1) / a
        # With lag = side · i + j, it takes 2 √steps exponentials for each mode, not steps.
        side = math.isqrt(steps - 1) + 1
        j = torch.arange(side, device=a.device)
        coarse = gain[..., None] * torch.exp(rate[..., None] * (side * j))
        response = 2 * (coarse.mT @ torch.exp(rate[..., None] * j)).real.flatten(1).T
        return torch.cat([response[:1] + self.skip, response[1:steps]])

    def forward(self, u: Tensor) -> Tensor:
        direct = self.per_step and not self.training
        return causal_filter(u, self.kernel(len(u)), len(u), direct=direct)

    def operations(self) -> ntb.Operations:
        # As a recurrence: for each mode a complex product, and two each for input and output.
        return ntb.Operations(macs=4 * self.state_size + len(self.skip), acs=0)


class Block(nn.Module):
    def __init__(self, width: int, modes: int, per_step: bool, dropout: float) -> None:
        super().__init__()
        self.mix = ntb.make_synapses(width, 2 * width)
        self.norm = nn.LayerNorm(width)
        self.modes = Modes(width, modes, per_step)
        self.dropout = ntb.LockedDropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        w = functional.gelu(self.modes(self.norm(x)))
        return x + functional.glu(self.mix(self.dropout(w)))


class SSM(ntb.Architecture):
    """A diagonal state-space model (S4D) in gated residual blocks."""

    name = "ssm"
    citation = "Gu, Goel and Ré, ICLR 2022"
    uses = ()
    takes_recurrent = False

    modes: int = ntb.option(32, "Complex modes of each feature", gt=0, le=1024)

    def build(self, blueprint: ntb.Blueprint) -> None:
        self.maps = width_maps(blueprint)
        self.blocks: Any = nn.ModuleList(
            Block(n, self.modes, blueprint.per_step, blueprint.dropout) for n in blueprint.hidden
        )
        self.out_features = blueprint.hidden[-1]

    def forward(self, x: Tensor, state: Any, lengths: Tensor | None) -> tuple[Tensor, None]:
        for width_map, block in zip(self.maps, self.blocks, strict=True):
            x = block(width_map(x))
        return x, None

    def kept_floats(self, steps: int) -> int:
        return 7 * steps * sum(block.mix.in_features for block in self.blocks)

    def parameter_groups(self, lr: float) -> list[ntb.ParameterGroup]:
        banks = [block.modes for block in self.blocks]
        dynamics = [p for bank in banks for p in (bank.log_damping, bank.frequency, bank.log_dt)]
        return [ntb.ParameterGroup(dynamics, min(lr, HIGHEST_MODE_LR))]


@ntb.hookimpl
def register_architectures(register: ntb.Register) -> None:
    register(SSM)
