from typing import Any

import torch
from torch import Tensor, nn

import neurobench_temporal as ntb


class GLIF(ntb.ResettingNeuron):
    """LIF with learned gates between two kinds each of decay, input weighting and reset.

    Every neuron has an input conductance for each step, so sequences cannot exceed `max_steps`.
    """

    name = "glif"
    citation = "Yao et al., NeurIPS 2022"

    threshold: float = ntb.option(
        0.5, "Initial threshold and soft reset", gt=0, lt=1, search=ntb.Between(0.1, 0.9)
    )

    def build(self) -> None:
        def logits(start: float, *steps: int) -> nn.Parameter:
            return nn.Parameter(torch.full((*steps, self.size), start).logit())

        self.decay_gate_logit = logits(0.65)
        self.input_gate_logit = logits(0.35)
        self.reset_gate_logit = logits(0.65)
        self.decay_logit = logits(0.25)
        self.leak_logit = logits(0.0625)
        self.threshold_logit = logits(self.threshold)
        self.reset_logit = logits(self.threshold)
        self.conductance_logit = logits(0.5, self.spec.require_max_steps(self.name))

    def initial_state(self, batch: int) -> dict[str, float]:
        return {"v": 0.0}

    def signals(self, t: Tensor, batch: int) -> dict[str, Tensor]:
        conductance = ntb.rows_at(self.conductance_logit, t, self.name).sigmoid()
        return {"input_gain": 1 - self.input_gate_logit.sigmoid() * (1 - conductance[:, None])}

    def step(self, current: Tensor, state: ntb.State) -> tuple[Tensor, ntb.State]:
        alpha, gamma = self.decay_gate_logit.sigmoid(), self.reset_gate_logit.sigmoid()
        s = self.resetting(state.s)
        v = (
            (1 - alpha * (1 - self.decay_logit.sigmoid())) * state.v * (1 - gamma * s)
            - (1 - alpha) * self.leak_logit.sigmoid()
            + state.input_gain * current
            - (1 - gamma) * self.reset_logit.sigmoid() * s
        )
        return self.spike(v - self.threshold_logit.sigmoid()), ntb.State(v=v)

    def operations(self, rate: float) -> ntb.Operations:
        return ntb.Operations(macs=2, acs=rate)

    def implementations(self) -> dict[str, ntb.LibraryNode]:
        node = ntb.LibraryNode(
            "GatedLIFNode",
            {"T": 1},
            enter=self._enter_gated_node,
            leave=lambda node, current: {"v": node.v.flatten(1)},
            images=True,
        )
        return {} if self.detach_reset else {"spikingjelly": node}

    def _enter_gated_node(self, state: ntb.State, t: Tensor) -> dict[str, Any]:
        # SpikingJelly's node assumes no earlier spike, so apply the pending reset to `v`.
        alpha, gamma = self.decay_gate_logit.sigmoid(), self.reset_gate_logit.sigmoid()
        kept = 1 - alpha * (1 - self.decay_logit.sigmoid())
        reset = gamma * state.v + (1 - gamma) * self.reset_logit.sigmoid() / kept
        return {
            "v": (state.v - reset * state.s)[..., None, None],
            "T": len(t),
            "alpha": self.decay_gate_logit,
            "beta": self.input_gate_logit,
            "gamma": self.reset_gate_logit,
            "tau": self.decay_logit,
            "linear_decay": self.leak_logit,
            "v_threshold": self.threshold_logit,
            "v_subreset": self.reset_logit,
            "conduct": self.conductance_logit[t],
        }


@ntb.hookimpl
def register_neurons(register: ntb.Register) -> None:
    register(GLIF)
