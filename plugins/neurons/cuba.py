import math
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from torch import Tensor, nn

import neurobench_temporal as ntb

from .nir_forms import current_based_node


class CuBa(ntb.ResettingNeuron):
    """Current-based LIF: the input passes a leaky synaptic current before the potential.

    `hard` is the form of SpikingJelly, Lava-DL and NIR. `soft` is snnTorch's `Synaptic`, and has a
    recurrent bias. `delayed` is SpyTorch's: an input acts on the spikes two steps later, there are
    no biases, and weights start with a deviation of 0.2 / √inputs. The last two libraries detach
    the reset, which is `detach_reset=true`.
    """

    name = "cuba"
    citation = "Cramer et al., IEEE TNNLS 2022"
    default_methods: ClassVar[Mapping[str, str]] = {"surrogate": "superspike"}

    form: Literal["hard", "soft", "delayed"] = ntb.option(
        "hard", "A spike zeroes the potential, subtracts θ, or zeroes it and comes a step late"
    )
    syn_decay: float = ntb.option(
        math.exp(-1 / 5),
        "Share α of the current that a step keeps",
        ge=0,
        le=1,
        search=ntb.Between(0.1, 1.0),
    )
    decay: float = ntb.option(
        math.exp(-1 / 10),
        "Share β of the potential that a step keeps",
        ge=0,
        le=1,
        search=ntb.Between(0.1, 1.0),
    )
    threshold: float = ntb.option(1.0, "Firing threshold θ", gt=0, search=ntb.Between(0.1, 1.0))

    def build(self) -> None:
        self.input_bias, self.recurrent_bias = self.form != "delayed", self.form == "soft"

    def init_synapses(self, input: nn.Linear | None, recurrent: nn.Linear | None) -> None:
        for synapses in (input, recurrent):
            if synapses is not None and self.form == "delayed":
                synapses.weight.normal_(0, 0.2 / math.sqrt(synapses.in_features))

    def initial_state(self, batch: int) -> dict[str, float]:
        return {"v": 0.0, "current": 0.0}

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        c = self.syn_decay * state.current + current
        if self.form == "delayed":
            s = self.spike(state.v - self.threshold)
            v = (self.decay * state.v + state.current) * (1 - self.resetting(s))
            return s, ntb.State(v=v, current=c)
        if self.form == "hard":
            v = self.decay * state.v * (1 - self.resetting(state.s)) + c
        else:
            v = self.decay * state.v + c - self.threshold * self.resetting(state.s)
        return self.spike(v - self.threshold), ntb.State(v=v, current=c)

    def nir_node(self, dt: float) -> Any:
        if self.form != "hard" or 1 in (self.syn_decay, self.decay):
            raise ntb.UserError("NIR's CubaLIF is cuba.form=hard, with both decays below 1.")
        return current_based_node(self.size, self.syn_decay, self.decay, self.threshold, dt)

    def operations(self, rate: float) -> ntb.Operations:
        return ntb.Operations(macs=2, acs=rate if self.form == "soft" else 0)


@ntb.hookimpl
def register_neurons(register: ntb.Register) -> None:
    register(CuBa)
