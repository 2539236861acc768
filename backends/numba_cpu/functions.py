"""The backend's entry points, and the autograd Functions behind them.

No activations are saved. The backward pass runs each tile forward again, which costs less than
writing them to memory and reading them back.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import neurobench_temporal as ntb
from neurobench_temporal.compiler import compile_layer, first_order_only, output_names, with_history

from . import commands
from .frames import BoundLayer, pad_rows, panels, transfer
from .plan import Command, Offset
from .products import add_outer, multiply, outer_floats, outer_total
from .sweep import Counter, Sweep, bind_stack, differentiable

_EXACT_SUMS = 1 << 22


def _bind(call: ntb.LayerCall, x: Tensor) -> BoundLayer:
    return BoundLayer(compile_layer(call.layer, x.device), call, len(x))


def run_layer(call: ntb.LayerCall, x: Tensor) -> tuple[Tensor, ntb.State]:
    """Run one layer over x [T, B, features]. Return its output and its final state."""
    layer = _bind(call, x)
    spikes, *final = _Layer.apply(layer, *differentiable(x, [layer]))
    state = ntb.State(zip(output_names(layer.call), final, strict=True))
    return spikes, with_history(call, spikes, state)


class _Layer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: BoundLayer, x: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        ctx.layer = layer
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, *(tensor for tensor in others if tensor.requires_grad))
        sweep = Sweep([layer], x, trains=False)
        (frame,) = sweep.frames
        spikes = x.new_empty(*x.shape[:2], frame.size)
        final = {name: value.new_empty(value.shape) for name, value in layer.call.state.items()}
        write = (commands.write_sequence, transfer(frame.output, frame.size, spikes, ahead=1))
        recorded = {n: x.new_empty(len(x), *final[n].shape) for n in layer.call.layer.recorded}
        records = frame.transfers(
            commands.write_sequence, frame.program.recorded, recorded, ahead=1
        )
        sweep.run(sweep.over_time([*sweep.forward(), write, *records, *frame.write_state(final)]))
        return spikes, *final.values(), *recorded.values()

    @staticmethod
    @first_order_only
    def backward(
        ctx: Any, saved: Sequence[Tensor], gradient: Tensor | None, *final: Tensor | None
    ) -> Any:
        x = saved[0]
        sweep = Sweep([ctx.layer], x, trains=True)
        (frame,) = sweep.frames
        if gradient is None:
            gradient = x.new_zeros(frame.size).expand(*x.shape[:2], -1)
        read = (commands.read_sequence, transfer(frame.output_gradient, frame.size, gradient))
        state, names = ctx.layer.call.state, ctx.layer.call.layer.recorded
        recorded = {
            name: x.new_zeros(state[name].shape).expand(len(x), *state[name].shape)
            if given is None
            else given
            for name, given in zip(names, final[len(state) :], strict=True)
        }
        reads = frame.transfers(commands.read_sequence, frame.program.recorded_gradients, recorded)
        backward = sweep.backward({0: [read, *reads]}, dict(zip(state, final, strict=False)))
        return None, *sweep.run(*sweep.both_ways(sweep.forward(), backward))


def pool_stack(stack: ntb.Stack) -> Sequence[Tensor]:
    """Run all layers of a stack. Return each pool [B, N], and then any decoder's [T, B, C]."""
    layers = bind_stack(stack)
    return _Pools.apply(stack, layers, *differentiable(stack.x, layers, stack.decoder))


class _Pools(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stack: ntb.Stack, layers: list[BoundLayer], *inputs: Tensor) -> Any:
        ctx.stack, ctx.layers = stack, layers
        ctx.save_for_backward(inputs[0], *(tensor for tensor in inputs if tensor.requires_grad))
        sweep = Sweep.of(stack, layers, trains=False)
        pooled, counter = [sweep.pooled(pool) for pool in stack.pools], Counter(stack, sweep)
        outputs, logits = [*map(sweep.pool, stack.pools, pooled), *counter.commands], []
        if sweep.decoder is not None:
            logits.append(sweep.new_sequence(sweep.decoder.classes))
            outputs.append(sweep.decoder.write(*logits))
        sweep.run(sweep.over_time([*sweep.forward(), *outputs]))
        counter.record()
        sizes = [sweep.frames[pool.layer].size for pool in stack.pools]
        return *(rows[:, :size].clone() for rows, size in zip(pooled, sizes, strict=True)), *logits

    @staticmethod
    @first_order_only
    def backward(ctx: Any, saved: Sequence[Tensor], *gradients: Tensor) -> Any:
        stack = replace(ctx.stack, x=saved[0])
        sweep = Sweep.of(stack, ctx.layers, trains=True)
        rows = [pad_rows(gradient) for gradient in gradients[: len(stack.pools)]]
        reads = [] if sweep.decoder is None else [sweep.decoder.read_gradient(gradients[-1])]
        sources: dict[int, list[Command]] = defaultdict(list)
        for pool, gradient in zip(stack.pools, rows, strict=True):
            adds = pool.layer < len(ctx.layers) - 1 or bool(sources[pool.layer] or reads)
            sources[pool.layer].append(sweep.pool_gradient(pool, gradient, adds=adds))
        backward = [*reads, *sweep.backward(sources, {})]
        return None, None, *sweep.run(*sweep.both_ways(sweep.forward(), backward))


def stack_covariance(calls: Sequence[ntb.LayerCall], x: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the mean and covariance of the last layer's output.

    Returns None unless the sums are exact, as those of spikes are, because E[s²] - E[s]² cancels.
    """
    layers = [_bind(call, x) for call in calls]
    sums, gram = _Gram.apply(layers, *differentiable(x, layers))
    if not (torch.equal(gram, gram.round()) and gram.max() < _EXACT_SUMS):
        return None
    rows = x.shape[:2].numel()
    mean = sums.double() / rows
    return mean.float(), (gram.double() / rows - mean.outer(mean)).float()


class _Gram(torch.autograd.Function):
    """Σ s and Σ sᵀ s of the last layer's output, over steps and samples."""

    @staticmethod
    def forward(ctx: Any, layers: list[BoundLayer], *inputs: Tensor) -> tuple[Tensor, Tensor]:
        x, size = inputs[0], layers[-1].call.layer.spec.size
        ctx.layers, ctx.pool = layers, ntb.Pool(len(layers) - 1, x.new_ones(1).expand(x.shape[:2]))
        ctx.save_for_backward(x, *(tensor for tensor in inputs if tensor.requires_grad))
        sweep = Sweep(layers, x, trains=False, own_totals=outer_floats(size, size))
        pooled = sweep.pooled(ctx.pool)
        arguments = commands.Gram(
            output=sweep.frames[-1].output, width=size, total=Offset(0), add_outer=add_outer.address
        )
        gram = (commands.add_gram, arguments)
        sweep.run(sweep.over_time([*sweep.forward(), sweep.pool(ctx.pool, pooled), gram]))
        return pooled[:, :size].sum(0), outer_total(sweep.totals, 0, size, size)

    @staticmethod
    @first_order_only
    def backward(ctx: Any, saved: Sequence[Tensor], of_sums: Tensor, of_gram: Tensor) -> Any:
        sweep = Sweep(ctx.layers, saved[0], trains=True)
        matrix, rows = panels(of_gram + of_gram.T), pad_rows(of_sums.expand(sweep.batch, -1))
        arguments = commands.GramGradient(
            output=sweep.frames[-1].output,
            width=len(of_sums),
            output_gradient=sweep.frames[-1].output_gradient,
            matrix=matrix.data_ptr(),
            multiply=multiply.address,
        )
        sources = [
            (commands.gram_gradient, arguments),
            sweep.pool_gradient(ctx.pool, rows, adds=True),
        ]
        backward = sweep.backward({ctx.pool.layer: sources}, {})
        return None, *sweep.run(*sweep.both_ways(sweep.forward(), backward))
