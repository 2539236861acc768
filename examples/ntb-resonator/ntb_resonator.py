import math

import torch

import neurobench_temporal as ntb

ntb.require_contract(1)


class Resonator(ntb.Neuron):
    """Resonate-and-fire: a damped oscillation, with a learned frequency, as one complex number."""

    name = "resonator"
    citation = "Izhikevich, Neural Networks 2001"

    threshold: float = ntb.option(0.5, "Firing threshold, on the imaginary part", gt=0)

    def build(self):
        self.log_frequency = torch.nn.Parameter(torch.linspace(math.log(0.01), 0, self.size))
        self.log_damping = torch.nn.Parameter(torch.full((self.size,), math.log(0.02)))

    def initial_state(self, batch):
        return {"z": 0j}

    def step(self, current, state):
        # Learning logarithms keeps the damping positive, and the clamps keep `exp` finite.
        damping = self.log_damping.clamp(max=20).exp()
        frequency = self.log_frequency.clamp(max=20).exp()
        z = torch.exp(-damping + 1j * frequency) * state.z + current
        s = self.spike(z.imag - self.threshold)
        return s, ntb.State(z=z - 1j * self.threshold * s)

    def operations(self, rate):
        return ntb.Operations(macs=4, acs=rate)


@ntb.hookimpl
def register_neurons(register):
    register(Resonator)
