"""Building a spiking layer from the names of its methods."""

from collections.abc import Sequence
from typing import Any

from ..base.errors import UserError
from ..contracts.combinations import check_synapses
from ..contracts.neuron import LayerSpec
from ..plugin.component import Choice, option
from ..plugin.options import Options
from ..plugin.ownership import DEFAULT_METHODS, qualify
from ..plugin.registry import PluginRef, installed
from .backend_choice import AUTO, candidates
from .forms import Form
from .layer import Methods, SpikingLayer


class _Shape(Options):
    size: int = option(1, "Neurons", gt=0)
    in_features: int | None = option(None, "Inputs", gt=0)
    max_steps: int | None = option(None, "Longest sequence", gt=0)
    recurrent: bool = False


class _Switches(Options):
    batch_first: bool = False
    per_channel: bool = False
    return_state: bool = True


def spiking_layer(
    neuron: PluginRef,
    size: int | Sequence[int],
    *,
    in_features: int | None = None,
    recurrent: bool = False,
    synapses: PluginRef | None = None,
    surrogate: PluginRef | None = None,
    rule: PluginRef = DEFAULT_METHODS["rule"],
    normalization: PluginRef | None = None,
    max_steps: int | None = None,
    batch_first: bool = False,
    per_channel: bool = False,
    return_state: bool = True,
    backend: str = AUTO,
    **options: Any,
) -> SpikingLayer:
    """Make a layer of `size` neurons for any PyTorch model.

    With `in_features` the layer owns its input synapses; without, its input is the current.
    The default surrogate is the neuron's own, or else `rectangle`. `options` go to the methods that
    declare them. No recipe applies. A wrong name or value raises a `UserError`.
    `synapses` names a method that adds delays, such as "delrec".

    A tuple as `size`, such as (C, H, W), takes and gives feature maps. With `per_channel`, all
    positions of a channel share their parameters. `batch_first` swaps the first two axes, and
    `return_state=False` gives the spikes alone, as `nn.Sequential` needs.

        layer = ntb.spiking_layer("lif", 128, in_features=2, threshold=0.3)
        spikes, state = layer(torch.rand(100, 32, 2))  # [steps, batch, features]
    """
    sides = size if isinstance(size, tuple | list) and size else [size]
    switches = _Switches.parse(
        {"batch_first": batch_first, "per_channel": per_channel, "return_state": return_state}
    )
    form = Form(tuple(_Shape.parse({"size": side}).size for side in sides), **dict(switches))
    given = {"in_features": in_features, "max_steps": max_steps, "recurrent": recurrent}
    shape = _Shape.parse({"size": form.neurons, **given})
    if form.positions > 1 and (shape.in_features or shape.recurrent):
        raise UserError(
            "With per_channel, a layer has no synapses of its own. Leave out in_features and "
            "recurrent, and put a convolution before it."
        )
    candidates(backend)
    chosen = {"neuron": _only(neuron, "neuron")}
    if surrogate is None:
        surrogate = {**DEFAULT_METHODS, **chosen["neuron"].default_methods}["surrogate"]
    named = {"surrogate": surrogate, "rule": rule, "normalization": normalization}
    named["synapses"] = synapses
    chosen |= {kind: _only(ref, kind) for kind, ref in named.items() if ref is not None}
    values: dict[str, dict[str, Any]] = {component.name: {} for component in chosen.values()}
    values[chosen["surrogate"].name] |= chosen["neuron"].surrogate_defaults
    for key, value in options.items():
        owner, _, name = qualify(key, list(chosen.values())).rpartition(".")
        values[owner][name] = value
    if values[chosen["rule"].name].get("update_every_step"):
        raise UserError("A layer does not update weights: call it step by step in your own loop.")
    if synapses is not None:
        has_input = shape.in_features is not None
        check_synapses(
            chosen["synapses"], chosen["rule"], recurrent=shape.recurrent, has_input=has_input
        )
    choices: dict[str, Any] = {kind: Choice(c, values[c.name]) for kind, c in chosen.items()}
    spec = LayerSpec(**dict(shape), widest=shape.size)
    return SpikingLayer(spec, Methods(**choices, backend=backend), form)


def _only(reference: PluginRef, kind: str) -> Any:
    found = installed().resolve(reference, kind)
    if len(found) > 1:
        names = ", ".join(component.name for component in found)
        raise UserError(f"{reference} defines several of kind {kind} ({names}); pass one class.")
    return found[0]
