"""The forward pass, the cross-entropy and the backward pass of a stack, in one plan."""

from collections.abc import Sequence

import torch
from torch import Tensor

import neurobench_temporal as ntb
from neurobench_temporal.compiler import in_each_replay, run_backward

from . import readout
from .frames import pad_rows
from .plan import Offset, Section
from .products import padded
from .sweep import Counter, Sweep, bind_stack

_LOSS = Offset(0)


def backward_pooled(stack: ntb.Stack, head: ntb.CrossEntropyHead) -> Tensor:
    """Back-propagate the loss of a stack's only pool, and return that loss."""
    (pool,), (classes, size) = stack.pools, head.weight.shape
    with torch.no_grad():
        sweep = Sweep.of(stack, bind_stack(stack), trains=True, own_totals=1 + padded(classes))
        pooled, gradient = sweep.pooled(pool), sweep.pooled(pool)
        weight, bias, targets = pad_rows(head.weight), head.bias.contiguous(), head.targets
        errors, targets = pooled.new_empty(sweep.batch, padded(classes)), targets.contiguous()
        terms = _loss_terms(targets, classes, head.label_smoothing)
        loss = readout.PooledLoss(
            pooled=pooled.data_ptr(),
            gradient=gradient.data_ptr(),
            width=size,
            weight=weight.data_ptr(),
            bias=bias.data_ptr(),
            logits=_LOSS.plus(1),
            errors=errors.data_ptr(),
            classes=classes,
            targets=targets.data_ptr(),
            terms=terms.data_ptr(),
            loss=_LOSS,
        )
        counter, forward = Counter(stack, sweep), sweep.forward()
        source = sweep.pool_gradient(pool, gradient, adds=False)
        backward = sweep.backward({pool.layer: [source]}, {})
        last_window = (sweep.steps - 1) // sweep.window * sweep.window
        if sweep.page:
            returning = sweep.over_time(backward)._replace(backwards=True)
        elif last_window and (sweep.x_gradient is not None or pool.weights[:last_window].any()):
            returning = sweep.over_time([*forward, *backward])
        else:  # The workspace still holds every step that gets a gradient.
            returning = sweep.over_time(backward, last_window)
        gradients = sweep.run(
            sweep.over_time([*forward, sweep.pool(pool, pooled), *counter.commands]),
            Section(0, 1, 1, [(readout.pooled_cross_entropy, loss)]),
            returning,
        )
        counter.record()
        errors = errors[:, :classes]
        gradients += [errors.T @ pooled[:, :size], errors]
    _back_propagate([*sweep.inputs(), head.weight, head.bias], gradients)
    return sweep.totals[_LOSS].clone()


def backward_steps(stack: ntb.Stack, targets: Tensor, label_smoothing: float) -> Tensor:
    """Back-propagate the loss of a stack's decoder at every step, and return that loss."""
    with torch.no_grad():
        sweep = Sweep.of(stack, bind_stack(stack), trains=True, own_totals=1)
        decoder = sweep.decoder
        assert decoder is not None
        terms = _loss_terms(targets, decoder.classes, label_smoothing)
        loss = readout.StepLoss(
            logits=decoder.logits,
            gradient=decoder.gradient,
            classes=decoder.classes,
            targets=targets.data_ptr(),
            step_stride=targets.stride(0),
            sample_stride=targets.stride(1),
            terms=terms.data_ptr(),
            loss=_LOSS,
        )
        counter = Counter(stack, sweep)
        backward = [(readout.step_cross_entropy, loss), *sweep.backward({}, {})]
        gradients = sweep.run(*sweep.both_ways([*sweep.forward(), *counter.commands], backward))
        counter.record()
    _back_propagate(sweep.inputs(), gradients)
    return sweep.totals[_LOSS].clone()


def _loss_terms(targets: Tensor, classes: int, label_smoothing: float) -> Tensor:
    """Return the label smoothing, and the share of one labelled target in the mean."""
    terms = torch.empty(2, dtype=torch.float32, device="cpu")

    def fill() -> None:
        labels = targets.numpy()
        labels = labels[labels != ntb.UNLABELLED] if labels.min() < 0 else labels
        for label in (labels.min(), labels.max()) if labels.size else ():
            if not 0 <= label < classes:
                raise IndexError(f"Target {label} is out of bounds.")
        terms.numpy()[:] = label_smoothing, 1 / max(1, labels.size)

    in_each_replay(fill)
    return terms


def _back_propagate(tensors: Sequence[Tensor], gradients: Sequence[Tensor | None]) -> None:
    pairs = zip(tensors, gradients, strict=True)
    learned = [(t, found) for t, found in pairs if t.requires_grad and found is not None]
    if learned:
        run_backward(*zip(*learned, strict=True))
