"""Energy of inference, from operations counted at measured firing rates."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .activity import Activity, Tally
from .contracts.neuron import Operations
from .layer import SpikingLayer
from .network import Network

# 32-bit floats at 45 nm: Horowitz, ISSCC 2014, as in Ma et al., Appendix C.
E_MAC_PJ = 4.6
E_AC_PJ = 0.9
EXCLUDED = (
    "embedding look-ups",
    "biases",
    "normalization",
    "threshold comparisons",
    "memory traffic",
)


def estimate_energy(
    network: Network, activities: Sequence[Activity], samples: int
) -> dict[str, Any]:
    """The whole network's cost per step and per sample, and each layer's share of a step."""
    layers = network.spiking_layers()
    rows, uncounted = [], []
    for (name, layer), activity in zip(layers.items(), activities, strict=True):
        parts = _layer_operations(layer, activity)
        if "neurons" not in parts:
            uncounted.append(f"{name}: {layer.neuron.name} does not define `operations`")
        rows.append(_row(name, parts, activity.output.rate))
    counted = {id(p) for layer in layers.values() for p in layer.parameters()}
    uncounted += [n for n, p in network.body.named_parameters() if id(p) not in counted]

    last = activities[-1].output if network.body.chain() else Tally(analogue=1)
    steps = activities[0].output.values / next(iter(layers.values())).spec.size / samples
    reads_once = network.readout == "last" and not (network.task.per_step or network.readout_decay)
    share = 1 / steps if reads_once else 1.0
    decoder = _synaptic(network.decoder.weight, last)
    parts = {"input": _scaled(decoder, share)}
    if network.readout_decay:
        parts["neurons"] = Operations(network.decoder.out_features, 0.0)
    rows.append(_row("readout", parts, None))
    nj_per_step = sum(row["nj"] for row in rows)
    return {
        "nj_per_step": nj_per_step,
        "nj_per_sample": nj_per_step * steps,
        "layers": rows,
        "e_mac_pj": E_MAC_PJ,
        "e_ac_pj": E_AC_PJ,
        "excluded": list(EXCLUDED),
        "uncounted": uncounted,
    }


def _layer_operations(layer: SpikingLayer, activity: Activity) -> dict[str, Operations]:
    neuron, parts = layer.neuron, {}
    if layer.input is not None:
        parts["input"] = _synaptic(neuron.input_weight(layer.input.weight), activity.input)
    if layer.recurrent is not None:
        weight = neuron.recurrent_weight(layer.recurrent.weight)
        parts["recurrent"] = _synaptic(weight, activity.output)
    if (per_neuron := neuron.operations(activity.output.rate)) is not None:
        parts["neurons"] = _scaled(per_neuron, layer.spec.size)
    return parts


def _synaptic(weight: Tensor, source: Tally) -> Operations:
    """A spike costs an AC at each of its synapses; real values cost a MAC at all of them."""
    synapses = float(weight.count_nonzero())
    return Operations(synapses, 0.0) if source.analogue else Operations(0.0, synapses * source.rate)


def _scaled(operations: Operations, factor: float) -> Operations:
    return Operations(operations.macs * factor, operations.acs * factor)


def _row(name: str, parts: dict[str, Operations], rate: float | None) -> dict[str, Any]:
    macs = sum(part.macs for part in parts.values())
    acs = sum(part.acs for part in parts.values())
    return {
        "name": name,
        "firing_rate": rate,
        "macs": macs,
        "acs": acs,
        "nj": (macs * E_MAC_PJ + acs * E_AC_PJ) / 1000,
        "parts": {part: operations._asdict() for part, operations in parts.items()},
    }
