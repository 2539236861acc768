"""Any pointwise step as the core of a FlexSN.

A core takes only rows of neurons and may hold no tensor. The compiler's program has that form: it
splits branches into rows and leaves what depends on parameters alone to PyTorch.
"""

import inspect
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import neurobench_temporal as ntb
from neurobench_temporal import compiler

from .core import Core

_nodes: weakref.WeakKeyDictionary[compiler.Program, tuple[Core, Any]] = weakref.WeakKeyDictionary()


def refusal(layer: ntb.SpikingLayer, device: torch.device) -> str | None:
    """Why FlexSN cannot run this layer, or None."""
    if layer.spec.recurrent:
        return "FlexSN has no recurrent synapses"
    try:
        program = _program(layer, device)
    except compiler.Unsupported as error:
        return f"FlexSN needs a step that compiles: {error}"
    if program.draws:
        return "FlexSN draws no random numbers"
    passes = [*program.forward.passes, *program.backward.passes]
    pointwise = all(isinstance(step, compiler.Pointwise) for step in passes)
    return None if pointwise else "FlexSN has no matrix product, and no sum over neurons"


def run(
    flexsn: Callable[..., Any], call: ntb.LayerCall, current: Tensor, state: ntb.State, size: int
) -> tuple[Tensor, ntb.State]:
    """Run the currents through FlexSN in chunks of `size` steps."""
    layer, program = call.layer, _program(call.layer, current.device)
    if program not in _nodes:
        core = Core(program, layer.beside_the_neuron)
        statics = tuple(torch.zeros(()) for _ in core.statics)
        _nodes[program] = core, flexsn(_with_fixed_arity(core), len(core.states), statics)
    core, node = _nodes[program]

    shape = current.shape[:3]
    t = torch.arange(call.start, call.start + len(current), device=current.device).to(current)
    sequences = {"input": {"x": current}, "signal": call.signals}
    inputs = [
        (t[:, None, None] if role == "time" else field.of(sequences[role][field.name])).expand(
            shape
        )
        for role, field in core.inputs
    ]
    binding, parameters = (
        program.bind(compiler.layer_tensors(layer)),
        dict(layer.named_parameters()),
    )
    tables = {"vector": binding.vectors}
    if program.sum_count:
        tables["sum"] = _Sums.apply(binding, list(parameters), *parameters.values())
    statics = tuple(tables[role][number].expand(shape[1:]) for role, number in core.statics)
    rows = tuple(field.of(state[field.name]) for _, field in core.states)
    pieces = []
    for piece in zip(*(sequence.split(size) for sequence in inputs), strict=True):
        (spikes,), rows = node.functional_forward(piece, rows, static_inputs=statics)
        pieces.append(spikes)
    final = compiler.join_branches({f: row for (_, f), row in zip(core.states, rows, strict=True)})
    return torch.cat(pieces) if len(pieces) > 1 else spikes, ntb.State(state, **final)


def _program(layer: ntb.SpikingLayer, device: torch.device) -> compiler.Program:
    """The program of the layer without its input synapses, which PyTorch runs."""
    return compiler.compile_layer(compiler.placed(layer, "outside"), device)


def _with_fixed_arity(core: Core) -> Callable[..., Any]:
    """FlexSN counts its inputs from the signature."""

    def step(*operands: Tensor) -> Any:
        return core(*operands)

    kind = inspect.Parameter.POSITIONAL_ONLY
    arguments = [inspect.Parameter(f"x{n}", kind) for n in range(len(core.operands))]
    vars(step)["__signature__"] = inspect.Signature(arguments)
    return step


class _Sums(torch.autograd.Function):
    """Rows of zeros. Their gradients are the program's sums, which give the parameters' own."""

    @staticmethod
    def forward(ctx: Any, binding: compiler.Binding, names: list[str], *values: Tensor) -> Tensor:
        ctx.binding, ctx.names = binding, names
        ctx.save_for_backward(*values)
        return values[0].new_zeros(binding.program.sum_count, binding.program.widest)

    @staticmethod
    @compiler.first_order_only
    def backward(ctx: Any, _: Any, sums: Tensor) -> Any:
        return None, None, *map(ctx.binding.gradients(sums, []).get, ctx.names)
