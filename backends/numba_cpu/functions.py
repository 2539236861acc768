"""The backend's entry points, and the autograd Functions behind them.

No activations are saved. The backward pass runs each tile forward again, which costs less than
writing them to memory and reading them back.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import neurobench_temporal as ntb
from neurobench_temporal.compiler import first_order_only, with_history

from . import commands
from .frames import BoundLayer, pad_rows, panels
from .plan import Command, Offset, Section
from .products import add_outer, multiply, padded
from .sweep import Sweep

_EXACT_SUMS = 1 << 22


def _inputs(x: Tensor, layers: Sequence[BoundLayer]) -> list[Tensor]:
    return [x, *(tensor for layer in layers for tensor in layer.inputs())]


def run_layer(call: ntb.LayerCall, x: Tensor) -> tuple[Tensor, ntb.State]:
    """Run one layer over x [T, B, features]. Return its output and its final state."""
    layer = BoundLayer(call, len(x))
    spikes, *final = _Layer.apply(layer, *_inputs(x, [layer]))
    return spikes, with_history(call, spikes, ntb.State(zip(layer.call.state, final, strict=True)))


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
        write = (
            commands.write_sequence,
            frame.transfer(frame.program.output.buffer, spikes, ahead=1),
        )
        sweep.run(sweep.over_time([*sweep.forward(), write, *frame.write_state(final)]))
        return spikes, *final.values()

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
        read = (commands.read_sequence, frame.transfer(frame.program.output_gradient, gradient))
        backward = sweep.backward({0: [read]}, dict(zip(ctx.layer.call.state, final, strict=True)))
        return None, *sweep.run(sweep.over_time([*sweep.forward(), *backward]))


def pool_stack(stack: ntb.Stack) -> Sequence[Tensor]:
    """Run all layers of a stack, and return each pool's weighted sum over time, [B, N]."""
    layers = [BoundLayer(call, len(stack.x)) for call in stack.calls]
    return _Pools.apply(stack, layers, *_inputs(stack.x, layers))


class _Pools(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stack: ntb.Stack, layers: list[BoundLayer], *inputs: Tensor) -> Any:
        ctx.stack, ctx.layers = stack, layers
        ctx.save_for_backward(inputs[0], *(tensor for tensor in inputs if tensor.requires_grad))
        sweep = Sweep(layers, stack.x, trains=False)
        pooled = [sweep.pooled(pool) for pool in stack.pools]
        counter = _Counter(stack, sweep)
        pools = map(sweep.pool, stack.pools, pooled)
        sweep.run(sweep.over_time([*sweep.forward(), *pools, *counter.commands]))
        counter.record()
        sizes = [sweep.frames[pool.layer].size for pool in stack.pools]
        return tuple(rows[:, :size].clone() for rows, size in zip(pooled, sizes, strict=True))

    @staticmethod
    @first_order_only
    def backward(ctx: Any, saved: Sequence[Tensor], *gradients: Tensor) -> Any:
        sweep = Sweep(ctx.layers, saved[0], trains=True)
        rows = [pad_rows(gradient) for gradient in gradients]
        sources: dict[int, list[Command]] = defaultdict(list)
        for pool, gradient in zip(ctx.stack.pools, rows, strict=True):
            adds = pool.layer < len(ctx.layers) - 1 or bool(sources[pool.layer])
            sources[pool.layer].append(sweep.pool_gradient(pool, gradient, adds=adds))
        both_ways = [*sweep.forward(), *sweep.backward(sources, {})]
        return None, None, *sweep.run(sweep.over_time(both_ways))


def stack_covariance(calls: Sequence[ntb.LayerCall], x: Tensor) -> tuple[Tensor, Tensor] | None:
    """Return the mean and covariance of the last layer's output.

    Returns None unless the sums are exact, as those of spikes are, because E[s²] - E[s]² cancels.
    """
    layers = [BoundLayer(call, len(x)) for call in calls]
    sums, gram = _Gram.apply(layers, *_inputs(x, layers))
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
        sweep = Sweep(layers, x, trains=False, own_totals=size * padded(size))
        pooled = sweep.pooled(ctx.pool)
        arguments = commands.Gram(
            output=sweep.output(-1), width=size, total=Offset(0), add_outer=add_outer.address
        )
        gram = (commands.add_gram, arguments)
        sweep.run(sweep.over_time([*sweep.forward(), sweep.pool(ctx.pool, pooled), gram]))
        total = sweep.totals[: size * padded(size)].view(size, -1)
        return pooled[:, :size].sum(0), total[:, :size].clone()

    @staticmethod
    @first_order_only
    def backward(ctx: Any, saved: Sequence[Tensor], of_sums: Tensor, of_gram: Tensor) -> Any:
        sweep = Sweep(ctx.layers, saved[0], trains=True)
        matrix, rows = panels(of_gram + of_gram.T), pad_rows(of_sums.expand(sweep.batch, -1))
        arguments = commands.GramGradient(
            output=sweep.output(-1),
            width=len(of_sums),
            output_gradient=sweep.output_gradient(-1),
            matrix=matrix.data_ptr(),
            multiply=multiply.address,
        )
        sources = [
            (commands.gram_gradient, arguments),
            sweep.pool_gradient(ctx.pool, rows, adds=True),
        ]
        both_ways = [*sweep.forward(), *sweep.backward({ctx.pool.layer: sources}, {})]
        return None, *sweep.run(sweep.over_time(both_ways))


def train_stack(stack: ntb.Stack, head: ntb.CrossEntropyHead) -> Tensor:
    """Run the forward pass, the loss and the backward pass of a stack. Return the pooled spikes."""
    layers = [BoundLayer(call, len(stack.x)) for call in stack.calls]
    (pool,) = stack.pools
    with torch.no_grad():
        sweep = Sweep(layers, stack.x, trains=True)
        pooled, gradient = sweep.pooled(pool), sweep.pooled(pool)
        classes, size = head.weight.shape
        wanted = functional.one_hot(head.targets, classes).float()
        wanted = wanted * (1 - head.label_smoothing) + head.label_smoothing / classes
        weight = head.weight.contiguous()
        logits = head.bias.clone(memory_format=torch.contiguous_format)
        loss = commands.CrossEntropy(
            pooled=pooled.data_ptr(),
            gradient=gradient.data_ptr(),
            width=size,
            weight=weight.data_ptr(),
            logits=logits.data_ptr(),
            targets=wanted.data_ptr(),
            classes=classes,
            batch=sweep.batch,
        )

        counter = _Counter(stack, sweep)
        forward = sweep.forward()
        backward = sweep.backward(
            {pool.layer: [sweep.pool_gradient(pool, gradient, adds=False)]}, {}
        )
        last_window = (sweep.steps - 1) // sweep.window * sweep.window
        if last_window and (sweep.x_gradient is not None or pool.weights[:last_window].any()):
            returning = sweep.over_time([*forward, *backward])
        else:  # The workspace still holds every step that gets a gradient.
            returning = sweep.over_time(backward, last_window)
        gradients = sweep.run(
            sweep.over_time([*forward, sweep.pool(pool, pooled), *counter.commands]),
            Section(0, 1, 1, [(commands.cross_entropy, loss)]),
            returning,
        )
        counter.record()
    pairs = zip(_inputs(stack.x, layers), gradients, strict=True)
    learned = [
        (tensor, found) for tensor, found in pairs if tensor.requires_grad and found is not None
    ]
    if learned:
        torch.autograd.backward([t for t, _ in learned], [found for _, found in learned])
    return pooled[:, :size]


class _Counter:
    """Tallies spikes in the kernels, if any layer is recording."""

    def __init__(self, stack: ntb.Stack, sweep: Sweep) -> None:
        self.activities = [call.layer.activity for call in stack.calls]
        self.lengths = None if stack.lengths is None else stack.lengths.long().contiguous()
        self.commands: list[Command] = []
        if any(self.activities):
            self.commands, self.tallies = sweep.count(self.lengths)

    def record(self) -> None:
        for number, activity in enumerate(self.activities):
            if activity is not None:
                activity.input.add(*self.tallies[number].sum(0).tolist())
                activity.output.add(*self.tallies[number + 1].sum(0).tolist())
