"""Writes a trained network in the Neuromorphic Intermediate Representation."""

import dataclasses
import io
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from ..base.errors import UserError, unknown
from ..base.extras import import_extra
from ..base.files import PathLike
from ..contracts.encoder import Encoder
from ..layers.layer import SpikingLayer
from ..network.filters import Filter, FixedFilter, LearnedTauFilter
from ..plugin.registry import PluginRef, logger
from ..runs.store.results import write_beside_runs
from .loading import load_model
from .model import TrainedModel
from .recording import plain_loop

Form = Literal["folded", "trained"]
_PROBE_SAMPLES, _PROBE_STEPS = 32, 300
_FLIPPED_BY_ROUNDING = 0.01
"""The share of spike trains that may differ between a neuron and its NIR node."""


def export_nir(
    folder: PathLike,
    file: PathLike,
    plugins: Sequence[PluginRef] | PluginRef = (),
    *,
    dt: float = 1e-4,
    form: Form = "folded",
    data_dir: PathLike | None = None,
) -> None:
    """Write the trained network of the run in `folder` to `file`, as a NIR graph.

    Simulated by forward Euler in steps of `dt` seconds, the graph computes what the network does.
    In the `form` "folded", a `LIF` has r = 1 and the weights before it make up for that, as some
    importers need. In "trained", the weights and each recurrent layer stay as they are.
    `plugins` and `data_dir` are as for `load_model`. Raises a `UserError` if NIR cannot express
    the network, or if the extra `nir` is not installed.

        ntb.export_nir(result.folder, "network.nir")
    """
    nir = import_extra("nir", "nir")
    if not (math.isfinite(dt) and dt > 0):
        raise UserError(f"dt is the length of a step in seconds, so it must be positive, not {dt}.")
    if form not in get_args(Form):
        raise unknown("form", form, get_args(Form))
    model = load_model(folder, plugins, data_dir=data_dir).double()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            graph = _graph(model, dt, form)
    except UserError as error:
        raise UserError(f"NIR cannot express this network. {error}") from None
    content = io.BytesIO()
    nir.write(content, graph)
    write_beside_runs(Path(file), content.getvalue())
    _warn_of_importers(graph, form)


def _warn_of_importers(graph: Any, form: Form) -> None:
    """Name the importers that would compute another network from this graph, with no error."""
    import nir

    nodes = list(graph.nodes.values())
    inner = [n for node in nodes if isinstance(node, nir.NIRGraph) for n in node.nodes.values()]
    leaky = [node for node in nodes + inner if isinstance(node, nir.LIF)]
    skipped = nir.LI | nir.Delay | nir.Scale | nir.Threshold
    if names := sorted({type(n).__name__ for n in nodes + inner if isinstance(n, skipped)}):
        logger.warning("Warning: Norse 1.1 leaves out this file's %s.", ", ".join(names))
    elif form == "trained" and (inner or leaky):
        logger.warning("Warning: Norse 1.1 computes another network. It needs the form folded.")
    if form == "folded" and any(np.unique(node.tau).size > 1 for node in leaky):
        logger.warning(
            "Warning: these neurons have time constants of their own, so snnTorch 1.0 computes "
            "another network. It needs the form trained."
        )


def _graph(model: TrainedModel, dt: float, form: Form) -> Any:
    import nir

    network = model.network
    layers = network.chain()
    if not layers:
        raise UserError(f"{network.body.name} is no plain chain of spiking layers.")
    if isinstance(network.encoder, Encoder):
        raise UserError(
            f"Its inputs first pass the encoder {network.encoder.name}. Train with encoder=none."
        )
    if network.encoder is not None:
        raise UserError(f"The inputs of {network.task.name} first pass an encoder of its own.")
    path = {"input": nir.Input(np.array([model.features]))}
    cycles = {}
    for number, layer in enumerate(layers):
        if layer.synapses is not None:
            raise UserError(f"The delays of {layer.synapses.name} have no NIR form.")
        node = layer.neuron.nir_node(dt)
        if node is None or layer.neuron.branch_count:
            raise UserError(f"The neuron {layer.neuron.name} declares no NIR form.")
        width = layer.spec.in_features or layer.width
        probe = torch.randn(min(model.steps, _PROBE_STEPS), _PROBE_SAMPLES, width).double()
        # Amplitudes range from 0.1 to 100, so that some samples bring neurons near their threshold.
        probe *= torch.logspace(-1, 2, _PROBE_SAMPLES)[:, None]
        weight, bias = _folded_input(layer, probe)
        _check_spikes(layer, node, probe, dt)
        if number == 0 and model.input_units.scaling:
            offset, divisor = model.input_units.terms()
            weight, bias = weight / divisor, bias - weight @ (offset / divisor)
        feedback = None
        if layer.recurrent is not None:
            feedback = layer.neuron.recurrent_weight(layer.recurrent.weight)
            if layer.recurrent.bias is not None:  # Importers feed nothing back in the first step.
                bias = bias + layer.recurrent.bias
        if form == "folded" and isinstance(node, nir.LIF):
            r = torch.as_tensor(node.r)
            weight, bias = weight * r[:, None], bias * r
            feedback = None if feedback is None else feedback * r[:, None]
            node = dataclasses.replace(node, r=np.ones_like(node.r))
        # A file lists its nodes by name, and nirtorch 2.6 must meet a subgraph after its input.
        path[f"layer{number:02}_affine"] = _affine(weight, bias)
        path[f"layer{number:02}_neurons"] = node
        if feedback is not None:
            cycles[f"layer{number:02}_neurons"] = _affine(feedback, None)
    path["decoder"] = _affine(*_decoder_in_units(model))
    for name, following in list(itertools.pairwise(path)):
        if name in cycles:
            inside = {"neurons": path[name]}
            if form == "folded":  # Norse 1.1 takes the node that runs last for a graph's output.
                inside[following] = path.pop(following)
            path[name] = _with_feedback(inside, cycles[name])
    if network.readout_filter is not None:
        path["integrator"] = _integrator(network.readout_filter, model.classes, dt)
    path["output"] = nir.Output(np.array([model.classes]))
    metadata = {"dt": dt, "readout": "each" if network.task.per_step else network.readout}
    if network.readout_skip:
        metadata["readout_skip"] = network.readout_skip
    return nir.NIRGraph(path, list(itertools.pairwise(path)), metadata)


def _integrator(found: Filter, classes: int, dt: float) -> Any:
    import nir

    if not isinstance(found, FixedFilter | LearnedTauFilter):
        raise UserError(f"readout_filter={found.name} has no NIR form. Use fixed or learned-tau.")
    ones = np.ones(classes, np.float32)
    tau = ones * dt / (1 - np.asarray(found.kept_share()))
    return nir.LI(tau=tau.astype(np.float32), r=ones, v_leak=0 * ones)


def _decoder_in_units(model: TrainedModel) -> tuple[Tensor, Tensor | None]:
    """The decoder's weight and bias, with the scaling of real-valued targets undone."""
    network, decoder = model.network, model.network.decoder
    if not model.output_units.scaling:
        return decoder.weight, decoder.bias
    if network.readout_filter is not None or network.readout == "sum":
        raise UserError(
            "The targets' mean is added once, after the readout. "
            "Train with readout=mean or last, and no readout_decay or readout_filter."
        )
    offset, divisor = model.output_units.terms()
    bias = offset if decoder.bias is None else decoder.bias * divisor + offset
    return decoder.weight * divisor[:, None], bias


def _with_feedback(inside: dict[str, Any], feedback: Any) -> Any:
    """Wrap recurrent neurons in a subgraph: snnTorch 1.0 misreads a cycle in the main graph."""
    import nir

    first, last = inside["neurons"].input_type, [*inside.values()][-1].output_type
    path = {"input": nir.Input(first["input"]), **inside, "output": nir.Output(last["output"])}
    return nir.NIRGraph(
        path | {"recurrent": feedback},
        [("neurons", "recurrent"), ("recurrent", "neurons"), *itertools.pairwise(path)],
    )


def _affine(weight: Tensor, bias: Tensor | None) -> Any:
    import nir

    matrix = weight.float().contiguous().numpy()
    return nir.Linear(matrix) if bias is None else nir.Affine(matrix, bias.float().numpy())


def _current(layer: SpikingLayer, x: Tensor) -> Tensor:
    return layer.feed(x, layer.initial_state(x.shape[1], x))[0]


def _folded_input(layer: SpikingLayer, probe: Tensor) -> tuple[Tensor, Tensor]:
    """Return the one weight and bias that equal a layer's input synapses and normalization."""
    units = torch.eye(probe.shape[2], dtype=probe.dtype)[None]
    bias = _current(layer, 0 * units[:, :1])[0, 0]
    weight = (_current(layer, units)[0] - bias).T
    if not torch.allclose(_current(layer, probe), functional.linear(probe, weight, bias)):
        method = layer.neuron if layer.norm is None else layer.norm
        raise UserError(f"{method.name} is not one affine map that holds for all steps and inputs.")
    return weight, bias


def _check_spikes(layer: SpikingLayer, node: Any, probe: Tensor, dt: float) -> None:
    """Raise unless the layer spikes like its NIR node. A subclass or a rule may change that."""
    from .nir_euler import simulate

    with plain_loop(layer):
        spikes, _ = layer(probe)
    current = _current(layer, probe)
    if layer.recurrent is not None:
        weight = layer.neuron.recurrent_weight(layer.recurrent.weight)
        earlier = torch.cat([layer.initial_state(_PROBE_SAMPLES, probe).s[None], spikes[:-1]])
        current = current + functional.linear(earlier, weight, layer.recurrent.bias)
    differing = (simulate(node, current.numpy(), dt) != spikes.numpy()).any(0).mean()
    if differing > _FLIPPED_BY_ROUNDING:
        raise UserError(
            f"With the rule {layer.rule.name} and the surrogate {layer.surrogate.name}, "
            f"{layer.neuron.name} does not spike as its NIR form does: on random inputs, "
            f"{differing:.0%} of the spike trains differ."
        )
