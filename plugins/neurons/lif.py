from typing import Any, Literal

from torch import Tensor

import neurobench_temporal as ntb

from .leaky_nodes import as_snntorch_leaky, as_spikingjelly_node
from .nir_forms import leaky_node


class LIF(ntb.ResettingNeuron):
    """Leaky integrate-and-fire.

    `v` is stored before the reset, which acts at the start of the next step.
    """

    name = "lif"
    citation = "Burkitt, Biological Cybernetics 2006"

    decay: float = ntb.option(
        0.5, "Share λ of the potential that a step keeps", ge=0, le=1, search=ntb.Between(0.1, 1.0)
    )
    threshold: float = ntb.option(0.5, "Firing threshold θ", gt=0, search=ntb.Between(0.1, 1.0))
    reset: Literal["hard", "soft", "subtract"] = ntb.option(
        "hard", "A spike zeroes the potential, subtracts θ after the leak, or subtracts it before"
    )

    def initial_state(self, batch: int) -> dict[str, float]:
        return {"v": 0.0}

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        s = self.resetting(state.s)
        if self.reset == "hard":
            v = self.decay * state.v * (1 - s) + current
        elif self.reset == "soft":
            v = self.decay * state.v - self.threshold * s + current
        else:
            v = self.decay * (state.v - self.threshold * s) + current
        return self.spike(v - self.threshold), ntb.State(v=v)

    def nir_node(self, dt: float) -> Any:
        if self.reset != "hard":
            raise ntb.UserError(f"NIR resets to a value, and lif.reset={self.reset} subtracts.")
        return leaky_node(self.size, self.decay, self.threshold, dt)

    def trace_decay(self) -> float:
        return self.decay

    def operations(self, rate: float) -> ntb.Operations:
        return ntb.Operations(macs=1, acs=0 if self.reset == "hard" else rate)

    def implementations(self) -> dict[str, ntb.LibraryNode]:
        if self.reset == "subtract":  # snnTorch's reset of that name is our `soft`.
            return {}
        mechanism = "zero" if self.reset == "hard" else "subtract"
        nodes = {"snntorch": as_snntorch_leaky(self, mechanism)}
        # SpikingJelly's LIFNode needs a finite τ above 1, and its soft reset precedes the leak.
        if self.reset == "hard" and 0 < 1 - self.decay < 1:
            tau = 1 / (1 - self.decay)
            nodes["spikingjelly"] = as_spikingjelly_node(self, "LIFNode", lambda: {"tau": tau})
        return nodes


@ntb.hookimpl
def register_neurons(register: ntb.Register) -> None:
    register(LIF)
