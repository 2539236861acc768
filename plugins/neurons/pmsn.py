import math
from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import neurobench_temporal as ntb

# The modes of a chain of four compartments, each damped by 0.5 and coupled to the next by 5 i.
MODES = {
    "log_damping": [math.log(0.5)] * 4,
    "frequency": [-18.251406, -4.109272, 4.109272, 18.251406],
    "b_real": [0.584710, 0.811242, 0.811242, 0.584710],
    "b_imag": [0.160182, 0.987087, -0.987087, -0.160182],
    "c_real": [0.0] * 4,
    "c_imag": [-0.573635, -0.413453, 0.413453, 0.573635],
}
LARGEST_LOG = 20.0
"""Keeps the step size, the damping and their product from overflowing or reaching 0 in float32."""


class PMSN(ntb.Neuron):
    """Parallel multi-compartment neuron: a batch norm, a filter of four modes and an accumulator.

    The filter runs as a scan. Only its last output, `carry`, passes from one call to the next, so
    a sequence gives other spikes in chunks than in one call.
    """

    name = "pmsn"
    citation = "Chen et al., arXiv 2408.14917"
    stepwise = False
    surrogate_defaults: ClassVar[Mapping[str, Any]] = {"surrogate_width": 2.0}

    threshold: float = ntb.option(0.5, "Firing threshold θ", gt=0, search=ntb.Between(0.1, 1.0))

    log_damping: Tensor
    frequency: Tensor
    b_real: Tensor
    b_imag: Tensor
    c_real: Tensor
    c_imag: Tensor

    def build(self) -> None:
        self.norm = ntb.SequenceBatchNorm(self.size, momentum=0.1)
        self.log_dt = nn.Parameter(torch.empty(self.size).uniform_(math.log(1e-3), math.log(0.1)))
        for name, values in MODES.items():
            self.register_parameter(name, nn.Parameter(torch.tensor(values).repeat(self.size, 1)))
        self.skip = nn.Parameter(torch.randn(self.size))

    def initial_state(self, batch: int) -> dict[str, float | Tensor]:
        modes = torch.zeros(1, self.size, 4)
        return {"carry": 0.0, "v": 0.0, "h_real": modes, "h_imag": modes}

    def prepare(
        self, current: Tensor, state: ntb.State, mask: Tensor | None
    ) -> tuple[Tensor, ntb.State]:
        current = torch.cat([current[:1] + state.carry, current[1:]])
        restarted = ntb.State({name: torch.zeros_like(value) for name, value in state.items()})
        return self.norm(current, mask), restarted

    def scale_and_shift(
        self, moments: Callable[[], ntb.Moments], t: Tensor
    ) -> tuple[Tensor, Tensor]:
        return self.norm.scale_and_shift(moments)

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        damping = self.log_damping.clamp(-LARGEST_LOG, LARGEST_LOG).exp()
        a = torch.complex(-damping, self.frequency)
        pole = torch.exp(self.log_dt.clamp(-LARGEST_LOG, LARGEST_LOG).exp()[:, None] * a)
        b, c = torch.complex(self.b_real, self.b_imag), torch.complex(self.c_real, self.c_imag)
        # With C folded into the gain, h holds C times the mode, and y is a plain sum.
        gain = c * (pole - 1) * b / a
        u = current[..., None]
        h_real = pole.real * state.h_real - pole.imag * state.h_imag + gain.real * u
        h_imag = pole.real * state.h_imag + pole.imag * state.h_real + gain.imag * u
        y = h_real.sum(-1)
        rest = state.v.detach() - self.threshold * torch.floor(state.v.detach() / self.threshold)
        v = rest + torch.relu(y + self.skip * current)
        s = 1 - self.spike(self.threshold - v)  # Fires at the threshold too.
        return s, ntb.State(carry=y, v=v, h_real=h_real, h_imag=h_imag)

    def operations(self, rate: float) -> ntb.Operations:
        return ntb.Operations(macs=33, acs=1 + rate)


@ntb.hookimpl
def register_neurons(register: ntb.Register) -> None:
    register(PMSN)
