"""A call of a layer in a user's own model: from the user's layout to the layer's, and back."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from ..base.errors import UserError
from ..base.precision import autocast_dtype
from ..base.torch_private import outside_dynamo
from ..contracts.handles import SpikingLayer
from ..contracts.state import RECORDED, State
from .compiled import run_in_graph
from .weights import HALVES, run_on_present_weights


class _OrderedState(State, OrderedDict[str, Tensor]):
    """The only kind of custom dictionary that PyTorch 2.6 can make in a compiled graph."""


_CompiledState = _OrderedState if torch.__version__ < "2.7" else State


def call_alone(layer: SpikingLayer, x: Any, state: Any, lengths: Any, record: Any) -> Any:
    """`SpikingLayer.forward` for a layer with a form. `torch.compile` follows this code."""
    form, given = layer.form, x
    if isinstance(given, PackedSequence):
        if lengths is not None:
            raise UserError("A PackedSequence has its own lengths: leave out `lengths`.")
        x, lengths = pad_packed_sequence(given, batch_first=form.batch_first)
    x, is_step = _time_first(layer, x)
    dtype, batch = x.dtype, x.shape[1]
    if layer.spec.in_features is None:
        x = (form.flat(x, 1) if len(form.shape) > 1 else x).flatten(2)
    ends = None if lengths is None else _flat_lengths(lengths, x, batch, form.positions)
    if not isinstance(record, bool):
        record = (record,) if isinstance(record, str) else tuple(record or ())
    compiles = torch.compiler.is_dynamo_compiling()
    run, as_state = (run_in_graph, _CompiledState) if compiles else (_run_eagerly, State)
    flat = _flat_state(layer, state)
    spikes, found = run(layer, x.float() if dtype in HALVES else x, flat, ends, record)
    if dtype in HALVES and dtype != autocast_dtype(x.device):
        spikes = spikes.to(dtype)

    def like_input(values: Tensor) -> Any:
        values = form.shaped(values, 1)
        if isinstance(given, PackedSequence):
            return _packed_as(given, values, lengths)
        return values[0] if is_step else values.transpose(0, 1) if form.batch_first else values

    final, recorded = {}, {}
    for name, value in found.items():
        if name.startswith(RECORDED):
            recorded[name[len(RECORDED) :]] = like_input(value)
        else:
            final[name] = form.shaped(value, 0) if _is_per_neuron(layer, name) else value
    results = [like_input(spikes)]
    if form.return_state:
        results.append(as_state(final))
    if record:
        results.append(as_state(recorded))
    return tuple(results) if len(results) > 1 else results[0]


def _run_eagerly(*arguments: Any) -> Any:
    return outside_dynamo(run_on_present_weights, *arguments)


def _time_first(layer: SpikingLayer, x: Any) -> tuple[Tensor, bool]:
    """The input as [T, B, ...], and whether it is a single step."""
    form, features = layer.form, [layer.spec.in_features or layer.width]
    if layer.spec.in_features is None and len(form.shape) > 1:
        features = [*form.shape, *layer.current_shape[1:]]
    axes = x.dim() - len(features) if isinstance(x, Tensor) else 0
    if (
        axes in (1, 2)
        and list(x.shape[axes:]) == features
        and x.is_floating_point()
        and x.numel() > 0
    ):
        return x[None] if axes == 1 else x.transpose(0, 1) if form.batch_first else x, axes == 1
    order, rest = "batch, steps" if form.batch_first else "steps, batch", str(features)[1:]
    found = f"{x.dtype} of shape {list(x.shape)}" if isinstance(x, Tensor) else type(x).__name__
    hint = " In nn.Sequential, make the layer before with return_state=False."
    raise UserError(
        f"Expected floats of shape [{order}, {rest}, or [batch, {rest} for one step; "
        f"found {found}.{hint if isinstance(x, tuple) else ''}"
    )


def _flat_lengths(lengths: Any, x: Tensor, batch: int, positions: int) -> Tensor:
    ends = lengths if isinstance(lengths, Tensor) else torch.tensor(lengths)
    if ends.shape != (batch,) or ends.is_floating_point() or ends.dtype == torch.bool:
        raise UserError(
            f"Expected {batch} whole numbers as lengths, one for each sample; "
            f"found {ends.dtype} of shape {list(ends.shape)}."
        )
    return ends.long()[:, None].expand(-1, positions).flatten()


def _flat_state(layer: SpikingLayer, state: Any) -> dict[str, Tensor]:
    if state is None:
        return {}
    if not isinstance(state, Mapping):
        raise UserError(
            f"Expected the state that the layer returned, or None; found {type(state).__name__}. "
            "Pass lengths by name."
        )
    neuron, shape = layer.neuron, layer.form.shape
    if not (neuron.stepwise and neuron.carries_state) and state:
        raise UserError(
            f"{neuron.name} starts each call afresh, so it cannot carry on from a state. "
            "Pass the whole sequence in one call."
        )
    flat = {}
    for name, value in state.items():
        if len(shape) > 1 and _is_per_neuron(layer, name):
            if value.shape[1 : 1 + len(shape)] != shape:
                raise UserError(
                    f"State {name!r} has shape {list(value.shape)}; "
                    f"this layer needs [batch, {str(list(shape))[1:]}."
                )
            value = layer.form.flat(value, 0)
        flat[name] = value
    return flat


def _is_per_neuron(layer: SpikingLayer, name: str) -> bool:
    return name != "t" and name not in layer.beside_the_neuron


def _packed_as(given: PackedSequence, values: Tensor, lengths: Tensor) -> PackedSequence:
    if (order := given.sorted_indices) is not None:
        values, lengths = values[:, order], lengths[order.cpu()]
    return PackedSequence(pack_padded_sequence(values, lengths).data, *given[1:])
