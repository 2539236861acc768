"""The currents that a layer's synapses deliver, for a whole sequence or for one step."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ..base.errors import UserError
from ..contracts.handles import SpikingLayer
from ..contracts.neuron import Neuron
from ..contracts.state import HISTORY, State
from .history import ARRIVING, GAIN, advanced, filtered
from .synapses import Linear, RedirectedProduct, advance_trace, is_dense, transmit


def input_current(
    layer: SpikingLayer, x: Tensor, state: State, linear: Linear
) -> tuple[Tensor, State]:
    """The output [T, B, width] of the input synapses, and the state with their trace."""
    if layer.input is None:
        return x, state
    if layer.delayed == "input":
        past = state[HISTORY]
        x, state = filtered(x, past, layer.taps().to(x)), State(state, history=advanced(past, x))
    traces = None
    if "input_trace" in state:
        history, decay = [state.input_trace], trace_decay(layer)
        for row in x:
            history.append(advance_trace(history[-1], row, decay))
        traces, state = torch.stack(history[1:]), State(state, input_trace=history[-1])
    if is_dense(layer.input):
        weight = layer.neuron.input_weight(layer.input.weight)
        return transmit(x, weight, layer.input.bias, traces, linear).to(x.dtype), state
    return _call_synapses(layer, "input", x, traces).to(x.dtype), state


def step_current(layer: SpikingLayer, name: str, x: Tensor, traces: dict[str, Tensor]) -> Tensor:
    """One step's current of the "input" or "recurrent" synapses. It advances their trace."""
    synapses, trace = getattr(layer, name), traces.get(f"{name}_trace")
    if trace is not None:
        trace = traces[f"{name}_trace"] = advance_trace(trace, x, trace_decay(layer))
    if not is_dense(synapses):
        return _call_synapses(layer, name, x, trace).unflatten(-1, layer.current_shape)
    weight, bias = getattr(layer.neuron, f"{name}_weight")(synapses.weight), synapses.bias
    if not (count := layer.neuron.branch_count):
        return transmit(x, weight, bias, trace)
    # One product per branch gives kernels rows of neurons, not interleaved branches.
    branches = [
        transmit(x, weight[k::count], None if bias is None else bias[k::count], trace)
        for k in range(count)
    ]
    return torch.stack(branches, -1)


def delayed_current(
    layer: SpikingLayer,
    spikes: Tensor,
    carried: dict[str, Tensor],
    signals: Mapping[str, Tensor],
    taps: Tensor | None,
) -> Tensor:
    """The current of recurrent synapses with delays. It advances the history in `carried`."""
    gain = signals[GAIN][..., None] if layer.neuron.branch_count else signals[GAIN]
    if ARRIVING in signals:
        return gain * step_current(layer, "recurrent", signals[ARRIVING], carried)
    taps = layer.taps().to(spikes) if taps is None else taps
    past = torch.cat([spikes[:, None], carried[HISTORY]], 1)
    carried[HISTORY] = past[:, :-1]
    if taps.dim() == 2:
        return gain * step_current(layer, "recurrent", (past * taps).sum(1), carried)
    if layer.recurrent is None or not is_dense(layer.recurrent):
        raise UserError(
            "A delay for each synapse needs `layer.recurrent` without a hook or a forward "
            "of its own. Use one delay for each source."
        )
    weight = (taps * layer.neuron.recurrent_weight(layer.recurrent.weight)).transpose(0, 1)
    current = functional.linear(past.flatten(1), weight.flatten(1), layer.recurrent.bias)
    return gain * current.unflatten(-1, layer.current_shape)


def trace_decay(layer: SpikingLayer) -> Any:
    """The decay of the rule's traces: its own, or else the neuron's."""
    return layer.neuron.trace_decay() if layer.rule.trace_decay is None else layer.rule.trace_decay


def _call_synapses(layer: SpikingLayer, name: str, x: Tensor, trace: Tensor | None) -> Tensor:
    """Call a synapse module that has hooks or a `forward` of its own."""
    synapses, weight_of = getattr(layer, name), getattr(layer.neuron, f"{name}_weight")
    if trace is None and weight_of.__func__ is getattr(Neuron, f"{name}_weight"):
        return synapses(x)
    with RedirectedProduct(name, (layer.width, x.shape[-1]), weight_of, trace):
        return synapses(x)
