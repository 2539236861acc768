"""Turns operation counts into the `energy` entry of a result."""

from collections.abc import Iterable
from typing import Any

import torch

from ..base.memory import FLOAT_BITS, FLOAT_BYTES
from ..contracts.architecture import Firing, Rate
from ..contracts.neuron import Operations
from ..data.batches import Split
from ..network.network import Network
from ..network.weights import weight_bits
from .costs import Costs
from .measurement import ENCODER, READOUT, Measurement
from .neurobench import neurobench_metrics
from .work import Work, scaled, total

EXCLUDED = (
    "embedding look-ups",
    "biases",
    "normalization",
    "threshold comparisons",
    "activation functions",
    "memory traffic",
)


@torch.no_grad()
def estimate_energy(
    network: Network, split: Split, batch_size: int = 128, costs: Costs | None = None
) -> dict[str, Any]:
    """Return the `energy` entry of a result, from what `network` does on a split that it takes."""
    costs = costs or Costs()
    measured = Measurement(network, split, batch_size)
    steps = measured.steps / measured.samples
    if (found := network.readout_filter) is not None:
        classes = network.decoder.out_features or network.body.out_features
        measured.work[READOUT].charge("neurons", found.operations(classes), measured.steps)
        measured.work[READOUT].words += 2 * found.state_size * classes * measured.steps
    reads_once = network.readout == "last" and not (
        network.task.per_step or found is not None or network.body.has_readout
    )
    rates = {
        name: output.share
        for layer, name in measured.layers.items()
        if (output := measured.outputs[layer]).values
    }
    rows: list[dict[str, Any]] = []
    bits = weight_bits(network)
    for name, work in sorted(measured.work.items(), key=lambda item: item[0] == READOUT):
        per_step = 1 / measured.steps / (steps if name == READOUT and reads_once else 1)
        row = _row(work, per_step, costs, bits)
        rows.append({"name": name, "firing_rate": rates.get(name)} | row)
    nj_per_step = sum(row["nj"] for row in rows)
    traffic = sum(row["bytes"] for row in rows)
    with_memory = nj_per_step + costs.nanojoules(Operations(0, 0), traffic)
    hidden, basis = _hidden_layers(measured, steps)
    return {
        "nj_per_step": nj_per_step,
        "nj_per_sample": nj_per_step * steps,
        "layers": rows,
        "paper_nj_per_step": costs.nanojoules(hidden),
        "paper_macs": hidden.macs,
        "paper_acs": hidden.acs,
        "paper_basis": basis,
        "with_memory_nj_per_step": with_memory,
        "with_memory_nj_per_sample": with_memory * steps,
        "neurobench": neurobench_metrics(measured),
        **{name: getattr(costs, name) for name in Costs.model_fields},
        "weight_bits": bits,
        "excluded": list(EXCLUDED),
        "uncounted": measured.uncounted,
    }


def formula_operations(terms: Iterable[tuple[float, Rate]]) -> Operations:
    """Sum the terms of an architecture's `energy_formula`."""
    return total(Operations(n, 0) if f is None else Operations(0, n * f) for n, f in terms)


def _hidden_layers(measured: Measurement, steps: float) -> tuple[Operations, str]:
    """Return the hidden layers' operations per step, and whether a formula gave them."""
    layers = measured.network.spiking_layers().values()
    rates = {layer: measured.outputs[layer].rate for layer in layers}
    terms = measured.network.body.energy_formula(Firing(measured.input.rate, rates, steps))
    if terms is not None:
        return formula_operations(terms), "formula"
    products = total(
        work.product_operations()
        for name, work in measured.work.items()
        if name not in (ENCODER, READOUT)
    )
    return scaled(products, 1 / measured.steps), "counted"


def _row(work: Work, factor: float, costs: Costs, bits: int) -> dict[str, Any]:
    parts = {part: scaled(operations, factor) for part, operations in work.parts().items()}
    whole = total(parts.values())
    # An operation on a weight, and reading it, cost in proportion to the weight's bits.
    saved = scaled(work.weight_operations(), 1 - bits / FLOAT_BITS)
    return {
        **whole._asdict(),
        "nj": costs.nanojoules(whole) - costs.nanojoules(scaled(saved, factor)),
        # Each product reads one weight.
        "bytes": FLOAT_BYTES * (sum(work.product_operations()) - sum(saved) + work.words) * factor,
        "parts": {part: operations._asdict() for part, operations in parts.items()},
    }
