"""The metrics of NeuroBench (Yik et al., Nature Communications 2025), under its names."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ..contracts.architecture import CountedModule
from ..layers.layer import SpikingLayer
from ..network.weights import footprint
from .measurement import Measurement, connections, gates

_CONNECTIONS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)


def neurobench_metrics(measured: Measurement) -> dict[str, Any]:
    network = measured.network
    weights = list(_connection_weights(network))
    activations = measured.outputs.values()
    return {
        "Footprint": footprint(network),
        "ParameterCount": sum(parameter.numel() for parameter in network.parameters()),
        "ConnectionSparsity": round(
            _sparsity(
                sum(int(w.count_nonzero()) for w in weights), sum(w.numel() for w in weights)
            ),
            4,
        ),
        "ActivationSparsity": _sparsity(
            sum(signal.nonzero for signal in activations),
            sum(signal.values for signal in activations),
        ),
        "SynapticOperations": _synaptic_operations(measured),
    }


def _synaptic_operations(measured: Measurement) -> dict[str, float]:
    counts = {"Effective_MACs": 0.0, "Effective_ACs": 0.0, "Dense": 0.0}
    for work in measured.work.values():
        for products in (place for place in work.places.values() if place.weighted):
            counts["Dense"] += products.dense
            effective = "Effective_MACs" if products.left_real else "Effective_ACs"
            counts[effective] += products.both - products.unsent
    for layer in measured.layers:
        rows = measured.outputs[layer].values // layer.spec.size
        for weight in gates(layer):
            counts["Dense"] += rows * weight.numel()
            counts["Effective_MACs"] += rows * int(weight.count_nonzero())
    return {name: count / measured.samples for name, count in counts.items()}


def _connection_weights(module: nn.Module) -> Iterator[Tensor]:
    if isinstance(module, SpikingLayer | CountedModule):
        yield from connections(module).values()
        yield from gates(module) if isinstance(module, SpikingLayer) else ()
    elif isinstance(module, _CONNECTIONS):
        yield module.weight
    elif isinstance(module, nn.RNNBase | nn.RNNCellBase):
        yield from module.parameters()
    else:
        for child in module.children():
            yield from _connection_weights(child)


def _sparsity(nonzero: float, count: int) -> float:
    return (count - nonzero) / count if count else 0.0
