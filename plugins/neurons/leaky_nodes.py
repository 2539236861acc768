"""LIF and PLIF as nodes of SpikingJelly and snnTorch. Our `v` is the potential before the reset."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

import neurobench_temporal as ntb


def as_spikingjelly_node(
    neuron: Any, node: str, leak: Callable[[], Mapping[str, Any]]
) -> ntb.LibraryNode:
    """Describe the neuron as a SpikingJelly node, whose `v` is the potential after the reset.

    `leak` returns the attribute of the node that sets its decay.
    """
    return ntb.LibraryNode(
        node,
        {
            "decay_input": False,
            "v_threshold": float(neuron.threshold),
            "detach_reset": neuron.detach_reset,
        },
        enter=lambda state, t: {"v": state.v * (1 - neuron.resetting(state.s)), **leak()},
        leave=lambda node, current: {"v": neuron.trace_decay() * node.v + current[-1]},
        leaves_early=True,
    )


def as_snntorch_leaky(neuron: Any, reset_mechanism: str) -> ntb.LibraryNode:
    """Describe the neuron as snnTorch's `Leaky`."""
    return ntb.LibraryNode(
        "Leaky",
        {"beta": 0.0, "threshold": float(neuron.threshold), "reset_mechanism": reset_mechanism},
        enter=lambda state, t: {
            "mem": state.v,
            "beta": torch.as_tensor(neuron.trace_decay()),
            # By default, Leaky recomputes the last spikes from `mem` and detaches them.
            "mem_reset": lambda mem: neuron.resetting(state.s),
        },
        leave=lambda node, current: {"v": node.mem},
    )
