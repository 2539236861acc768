"""A forward Euler simulator of NIR nodes, with which export checks a neuron's NIR form."""

import graphlib
from collections.abc import Callable
from typing import Any

import nir
import numpy as np
from numpy.typing import NDArray

from ..base.errors import UserError

Signal = NDArray[Any]


def simulate(node: Any, x: Signal, dt: float) -> Signal:
    """Return the output [T, B, N] of a node or an acyclic graph, starting from a zero state."""
    match node:
        case nir.Input() | nir.Output():
            return x
        case nir.Scale():
            return node.scale * x
        case nir.Linear() | nir.Affine():
            return x @ node.weight.T + getattr(node, "bias", 0)
        case nir.Threshold():
            return (x > node.threshold).astype(x.dtype)
        case nir.Delay():
            earlier = np.arange(len(x))[:, None, None] - np.rint(node.delay / dt).astype(int)
            return np.take_along_axis(x, earlier.clip(0), 0) * (earlier >= 0)
        case nir.IF():
            return _integrate(node, x, lambda v, i: dt * node.r * i)
        case nir.LI() | nir.LIF():
            return _integrate(node, x, lambda v, i: dt / node.tau * (node.v_leak - v + node.r * i))
        case nir.CubaLIF():
            x = _integrate(None, x, lambda i, s: dt / node.tau_syn * (node.w_in * s - i))
            rate = dt / node.tau_mem
            return _integrate(node, x, lambda v, i: rate * (node.v_leak - v + node.r * i))
        case nir.NIRGraph():
            sources = {name: [a for a, b in node.edges if b == name] for name in node.nodes}
            outputs: dict[str, Any] = {}
            for name in graphlib.TopologicalSorter(sources).static_order():
                arriving: Any = sum(outputs[a] for a in sources[name]) if sources[name] else x
                outputs[name] = simulate(node.nodes[name], arriving, dt)
            return outputs[next(iter(node.outputs))]
    raise UserError(f"The neuron's NIR form has a {type(node).__name__}, which cannot be checked.")


def _integrate(node: Any, x: Signal, change: Callable[[Signal, Signal], Signal]) -> Signal:
    """Integrate `change` over time. Return spikes if the node has a threshold, else potentials."""
    v, outputs = np.zeros_like(x[0]), []
    for row in x:
        v = output = v + change(v, row)
        if hasattr(node, "v_threshold"):
            output = (v > node.v_threshold).astype(x.dtype)
            v = np.where(output, node.v_reset, v)
        outputs.append(output)
    return np.stack(outputs)
