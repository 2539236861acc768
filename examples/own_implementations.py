"""A neuron that brings its own CPU kernel, and names its counterpart in SpikingJelly."""

import numba
import numpy as np
import torch

import neurobench_temporal as ntb


@numba.njit
def integrate(current, v, threshold):
    """The potential at each step, before the reset."""
    potential = np.empty_like(current)
    for t in range(len(current)):
        for n in range(len(v)):
            potential[t, n] = v[n] + current[t, n]
            v[n] = potential[t, n] - (threshold if potential[t, n] > threshold else 0)
    return potential


class IntegrateAndFire(ntb.Neuron):
    """No leak. A spike subtracts the threshold, outside the gradient."""

    name = "integrate-and-fire"
    threshold: float = ntb.option(1.0, "Firing threshold", gt=0)

    def initial_state(self, batch):
        return {"v": 0.0}

    def step(self, current, state):
        v = state.v + current
        s = self.spike(v - self.threshold)
        return s, ntb.State(v=v - self.threshold * s.detach())

    def implementations(self):
        return {
            "numba": ntb.Kernel(self.scan, device="cpu"),
            "spikingjelly": ntb.LibraryNode(
                "IFNode",
                {"v_threshold": self.threshold, "v_reset": None, "detach_reset": True},
                enter=lambda state, t: {"v": state.v},
                leave=lambda node, current: {"v": node.v},
            ),
        }

    def scan(self, call, current):
        arrays = current.detach().flatten(1).numpy(), call.state.v.detach().numpy().flatten()
        v = torch.from_numpy(integrate(*arrays, np.float32(self.threshold))).reshape(current.shape)
        # With the reset detached, v has the gradient of a running sum.
        total = call.state.v + current.cumsum(0)
        v = v + (total - total.detach())
        spikes = call.layer.surrogate(v - self.threshold)
        return spikes, {"v": v[-1] - self.threshold * spikes[-1].detach()}
