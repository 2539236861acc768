"""The steps of a plan that are the same for every neuron.

Each takes its arguments and a tile: first sample, samples, first step, steps. A *buffer* holds the
tile's rows [step, sample, padded width]; a *tensor* is the caller's, given with its strides.
"""

import math
from typing import Any

from .compilation import command, helper
from .products import DEPTH, low_bits, padded
from .simd import (
    LANES,
    absolute,
    at,
    call,
    count_bits,
    floats,
    integers,
    load,
    multiply_add,
    nonzero_bits,
    splat,
    store,
)

_padded = helper(padded)


@helper
def copy(target: Any, target_step: int, source: Any, source_step: int, width: int) -> None:
    if target_step == source_step == 1 and width >= LANES:
        for n in range(0, width, LANES):
            start = min(n, width - LANES)  # The last vector overlaps the one before.
            store(target, start, load(source, start, LANES))
    else:
        for n in range(width):
            target[n * target_step] = source[n * source_step]


@helper
def _exchange(args: Any, tile: Any, buffer_step: int, tensor_step: int, inward: bool) -> None:
    """Copy one step. Arguments: buffer, width, tensor and its three strides."""
    width, per_step, per_sample, per_column = args[1], args[3], args[4], args[5]
    for b in range(tile[1]):
        row = at(floats(args[0]), (buffer_step * tile[1] + b) * _padded(width))
        outside = at(floats(args[2]), tensor_step * per_step + (tile[0] + b) * per_sample)
        if inward:
            copy(row, 1, outside, per_column, width)
        else:
            copy(outside, per_column, row, 1, width)


@command
def read_sequence(args: Any, tile: Any) -> None:
    for t in range(tile[3]):
        _exchange(args, tile, t, tile[2] + t, True)


@command
def write_sequence(args: Any, tile: Any) -> None:
    """Further argument: how many steps the buffer is ahead."""
    for t in range(tile[3]):
        _exchange(args, tile, t + args[6], tile[2] + t, False)


@command
def read_state(args: Any, tile: Any) -> None:
    """Start from the tensor, or from where the last window ended. Further argument: that row."""
    if tile[2] == 0:
        _exchange(args, tile, 0, 0, True)
    else:
        size = tile[1] * _padded(args[1])
        copy(floats(args[0]), 1, at(floats(args[0]), args[6] * size), 1, size)


@command
def write_state(args: Any, tile: Any) -> None:
    """Further argument: whether the buffer keeps every step."""
    _exchange(args, tile, tile[3] if args[6] else tile[3] & 1, 0, False)


@command
def read_state_gradient(args: Any, tile: Any) -> None:
    """Further arguments: the sequence's length, and whether the buffer keeps every step."""
    step = tile[3] if args[7] else tile[3] & 1
    if args[2] and tile[2] + tile[3] == args[6]:
        _exchange(args, tile, step, 0, True)
    else:
        size = tile[1] * _padded(args[1])
        for n in range(0, size, LANES):
            store(floats(args[0]), step * size + n, splat(0.0, LANES))


@command
def write_state_gradient(args: Any, tile: Any) -> None:
    if tile[2] == 0:
        _exchange(args, tile, 0, 0, False)


@helper
def _weight(args: Any, tile: Any, t: int, b: int) -> Any:
    return floats(args[3])[(tile[2] + t) * args[4] + (tile[0] + b) * args[5]]


@command
def pool(args: Any, tile: Any) -> None:
    """Arguments: state buffer, padded width, sums [B, padded width], weights and their strides."""
    samples, width = tile[1], args[1]
    for t in range(tile[3]):
        for b in range(samples):
            weight = _weight(args, tile, t, b)
            if weight != 0:
                row = at(floats(args[0]), ((t + 1) * samples + b) * width)
                total, factor = at(floats(args[2]), (tile[0] + b) * width), splat(weight, LANES)
                for n in range(0, width, LANES):
                    store(
                        total, n, multiply_add(factor, load(row, n, LANES), load(total, n, LANES))
                    )


@command
def spread(args: Any, tile: Any) -> None:
    """The gradient of `pool`. Further argument: whether the buffer holds one to add to."""
    samples, width, adds = tile[1], args[1], args[6]
    for t in range(tile[3]):
        for b in range(samples):
            row = at(floats(args[0]), (t * samples + b) * width)
            gradient = at(floats(args[2]), (tile[0] + b) * width)
            factor = splat(_weight(args, tile, t, b), LANES)
            for n in range(0, width, LANES):
                before = load(row, n, LANES) if adds else splat(0.0, LANES)
                store(row, n, multiply_add(factor, load(gradient, n, LANES), before))


@command
def add_gram(args: Any, tile: Any) -> None:
    """Σ sᵀ s. Arguments: state buffer, width, the total, and the address of `add_outer`."""
    spikes = at(floats(args[0]), tile[1] * _padded(args[1]))
    call(args[3], (floats(args[2]), spikes, spikes, tile[3] * tile[1], args[1], args[1]))


@command
def gram_gradient(args: Any, tile: Any) -> None:
    """Arguments: state buffer, width, its gradient, a matrix, and the address of `multiply`."""
    spikes, rows = at(floats(args[0]), tile[1] * _padded(args[1])), tile[3] * tile[1]
    call(args[4], (floats(args[2]), spikes, floats(args[3]), rows, args[1], args[1]))


@command
def count(args: Any, tile: Any) -> None:
    """Arguments: buffer, width, steps ahead, lengths [B] or 0, and the tallies [B, 3]."""
    samples, width = tile[1], args[1]
    for b in range(samples):
        steps = min(tile[3], integers(args[3])[tile[0] + b] - tile[2]) if args[3] else tile[3]
        nonzero = analogue = 0
        for t in range(steps):
            row = at(floats(args[0]), ((t + args[2]) * samples + b) * _padded(width))
            for n in range(0, width, DEPTH):
                values = load(row, n, DEPTH)
                active = nonzero_bits(values) & low_bits(width - n)
                nonzero += count_bits(active)
                analogue += count_bits(active & nonzero_bits(absolute(values) - splat(1.0, DEPTH)))
        tally = at(integers(args[4]), 3 * (tile[0] + b))
        tally[0] += max(steps, 0) * width
        tally[1] += nonzero
        tally[2] += analogue


@command
def cross_entropy(args: Any, tile: Any) -> None:
    """The gradient of the batch's mean loss with respect to the pooled spikes.

    Arguments: pooled and its gradient [B, padded width], width, weight [classes, width], logits
    [B, classes] holding the bias, the target distribution [B, classes], classes, and B.
    """
    width, weight, classes = args[2], floats(args[3]), args[6]
    for b in range(tile[0], tile[0] + tile[1]):
        pooled = at(floats(args[0]), b * _padded(width))
        gradient = at(floats(args[1]), b * _padded(width))
        logits, wanted = at(floats(args[4]), b * classes), at(floats(args[5]), b * classes)
        highest = -math.inf
        for c in range(classes):
            logit = logits[c]
            for n in range(width):
                logit += weight[c * width + n] * pooled[n]
            logits[c] = logit
            highest = max(highest, logit)
        partition = 0.0
        for c in range(classes):
            partition += math.exp(logits[c] - highest)
        for c in range(classes):
            error = (math.exp(logits[c] - highest) / partition - wanted[c]) / args[7]
            for n in range(width):
                gradient[n] += error * weight[c * width + n]
