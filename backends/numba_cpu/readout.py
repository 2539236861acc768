"""The commands that follow a layer's output: dropout, a decoder at every step, and the loss."""

import math
from typing import Any, NamedTuple

from numba import types

from .commands import STEPS_PREFETCHED
from .compilation import Tile, command, helper
from .products import padded
from .simd import (
    LANES,
    at,
    call,
    flags,
    floats,
    integers,
    lane_numbers,
    largest,
    load,
    load_first,
    load_flags,
    local,
    multiply_add,
    prefetch,
    splat,
    store,
    total,
    where,
)
from .vector_math import exp

_ROWS_AT_ONCE = 32  # The product of as many sums over classes fits in a float64.
_padded = helper(padded)


class Dropping(NamedTuple):
    out: int
    source: int
    ahead: int  # The row, in both buffers, of the tile's first step.
    width: int
    keep: int  # Booleans [T, B, width].
    flag_count: int
    step_stride: int
    scale: int  # One float.


@command
def drop(args: Dropping, tile: Tile) -> None:
    """Scale the values that are kept, and zero the others. It is its own backward pass."""
    samples, width, scale = tile.samples, args.width, floats(args.scale)[0]
    # The last vector of flags may reach into the next row, but not past the end of all.
    factor, last = splat(scale, LANES), local(types.uint8, LANES)
    ahead = STEPS_PREFETCHED * args.step_stride
    for t in range(tile.steps):
        for b in range(samples):
            row = ((t + args.ahead) * samples + b) * _padded(width)
            out, source = at(floats(args.out), row), at(floats(args.source), row)
            start = (tile.first_step + t) * args.step_stride + (tile.first_sample + b) * width
            prefetch(floats(args.keep + start + ahead), 0, 1 + width // 4)
            for n in range(0, width, LANES):
                keep = flags(args.keep + start + n)
                if start + n + LANES > args.flag_count:
                    for lane in range(LANES):
                        last[lane] = keep[lane] if start + n + lane < args.flag_count else 0
                    keep = last
                store(out, n, load(source, n, LANES) * (load_flags(keep, 0) * factor))


class Decoding(NamedTuple):
    """The arguments of `decode` and `decode_gradient`, for y[t] = κ y[t−1] + (1 − κ) z[t]."""

    features: int  # A layer's output.
    width: int
    classes: int
    window: int
    matrix: int  # The weights in panels: [width, classes] forward, [classes, width] backward.
    bias: int
    decay: int
    product: int  # z without the bias.
    logits: int  # y, with one step before the first.
    multiply: int  # The address of that function.
    page: int = 0  # The floats back to the previous window's `logits`.
    carried: int = 0  # The gradient of y at the first step of the next window.
    crosses_time: int = 0  # Whether that can be other than 0.
    gradient: int = 0  # Of y on entry, and then of z.
    feature_gradient: int = 0
    weight_total: int = 0
    bias_total: int = 0
    decay_total: int = 0
    add_outer: int = 0  # The address of that function.


@command
def decode(args: Decoding, tile: Tile) -> None:
    samples, row = tile.samples, _padded(args.classes)
    product, logits, size = floats(args.product), floats(args.logits), samples * row
    features = at(floats(args.features), samples * _padded(args.width))
    rows, matrix = tile.steps * samples, floats(args.matrix)
    call(args.multiply, (product, features, matrix, rows, args.width, args.classes))
    before = at(logits, args.window * size - args.page)
    for n in range(0, size, LANES):
        store(logits, n, load(before, n, LANES) if tile.first_step else splat(0.0, LANES))
    for n in range(0, row, LANES):
        bias, decay = load(floats(args.bias), n, LANES), load(floats(args.decay), n, LANES)
        gain = splat(1.0, LANES) - decay
        for i in range(n, tile.steps * size, row):
            added = gain * (load(product, i, LANES) + bias)
            store(logits, i + size, multiply_add(decay, load(logits, i, LANES), added))


@command
def decode_gradient(args: Decoding, tile: Tile) -> None:
    """With a decay other than 0, the windows must come in reverse."""
    goes_on = args.crosses_time != 0 and tile.first_step + tile.steps < tile.stop
    samples, row = tile.samples, _padded(args.classes)
    gradient, size = floats(args.gradient), samples * row
    for n in range(0, row, LANES):
        bias, decay = load(floats(args.bias), n, LANES), load(floats(args.decay), n, LANES)
        gain = splat(1.0, LANES) - decay
        of_bias = of_decay = splat(0.0, LANES)
        for b in range(samples):
            own = at(floats(args.carried), b * row + n)
            carried = load(own, 0, LANES) if goes_on else splat(0.0, LANES)
            for i in range((tile.steps - 1) * size + b * row + n, -1, -size):
                carried = multiply_add(decay, carried, load(gradient, i, LANES))
                z = load(floats(args.product), i, LANES) + bias
                of_decay = multiply_add(carried, load(floats(args.logits), i, LANES) - z, of_decay)
                of_bias = of_bias + gain * carried
                store(gradient, i, gain * carried)
            store(own, 0, carried)
        store(floats(args.bias_total), n, load(floats(args.bias_total), n, LANES) + of_bias)
        store(floats(args.decay_total), n, load(floats(args.decay_total), n, LANES) + of_decay)
    features = at(floats(args.features), samples * _padded(args.width))
    rows, width, classes = tile.steps * samples, args.width, args.classes
    matrix, weight_total = floats(args.matrix), floats(args.weight_total)
    call(args.multiply, (floats(args.feature_gradient), gradient, matrix, rows, classes, width))
    call(args.add_outer, (weight_total, features, gradient, rows, width, classes))


@helper
def _wanted(first: int, classes: int, target: int, smoothing: float) -> Any:
    """Return the target's distribution, for a vector of classes from `first` on."""
    is_class = lane_numbers() < splat(classes - first, LANES)
    is_target = lane_numbers() == splat(target - first, LANES)
    return is_target * splat(1 - smoothing, LANES) + is_class * splat(smoothing / classes, LANES)


@helper
def _shift(logits: Any, shifted: Any, classes: int, target: int, smoothing: float) -> Any:
    """Write a row less its highest value, padded with -∞. Return its terms under `_wanted`."""
    lowest = highest = splat(-math.inf, LANES)
    for n in range(0, classes, LANES):
        values = where(lane_numbers() < splat(classes - n, LANES), load(logits, n, LANES), lowest)
        highest = where(highest < values, values, highest)
    shift, expected = splat(largest(highest), LANES), splat(0.0, LANES)
    for n in range(0, classes, LANES):
        values, wanted = load(logits, n, LANES) - shift, _wanted(n, classes, target, smoothing)
        store(shifted, n, where(lane_numbers() < splat(classes - n, LANES), values, lowest))
        expected = expected + where(wanted, wanted * values, splat(0.0, LANES))
    return expected


@helper
def _cross_entropy(
    logits: Any, gradient: Any, classes: int, targets: Any, rows: int, terms: Any
) -> float:
    """Return the loss of some rows, and write their gradient. A negative target is no label.

    `terms` holds the label smoothing, and the share of one row in the mean. The rows take each
    stage together, so that none waits for its own long chain of operations.
    """
    row, smoothing, expected = _padded(classes), terms[0], splat(0.0, LANES)
    for r in range(rows):
        found = _shift(at(logits, r * row), at(gradient, r * row), classes, targets[r], smoothing)
        expected = expected + found if targets[r] >= 0 else expected
    for n in range(0, rows * row, LANES):
        store(gradient, n, exp(load(gradient, n, LANES)))
    divisors = 1.0
    for r in range(rows):
        odds, partition = at(gradient, r * row), splat(0.0, LANES)
        for n in range(0, classes, LANES):
            partition = partition + load(odds, n, LANES)
        divisor, share = total(partition), splat(terms[1] if targets[r] >= 0 else 0, LANES)
        divisors *= divisor if targets[r] >= 0 else 1
        for n in range(0, classes, LANES):
            chances = load(odds, n, LANES) / splat(divisor, LANES)
            store(odds, n, (chances - _wanted(n, classes, targets[r], smoothing)) * share)
    return terms[1] * (math.log(divisors) - total(expected))


class StepLoss(NamedTuple):
    logits: int
    gradient: int
    classes: int
    targets: int  # [T, B]
    step_stride: int
    sample_stride: int
    terms: int
    loss: int


@command
def step_cross_entropy(args: StepLoss, tile: Tile) -> None:
    """Add each step's loss to the accumulator, and write the gradient of its logits."""
    samples, classes, row, loss = tile.samples, args.classes, _padded(args.classes), 0.0
    targets, logits = local(types.int64, _ROWS_AT_ONCE), at(floats(args.logits), samples * row)
    step, b = tile.first_step, 0
    for first in range(0, tile.steps * samples, _ROWS_AT_ONCE):
        rows = min(_ROWS_AT_ONCE, tile.steps * samples - first)
        for r in range(rows):
            place = step * args.step_stride + (tile.first_sample + b) * args.sample_stride
            targets[r] = integers(args.targets)[place]
            step, b = (step + 1, 0) if b + 1 == samples else (step, b + 1)
        own, gradient = at(logits, first * row), at(floats(args.gradient), first * row)
        loss += _cross_entropy(own, gradient, classes, targets, rows, floats(args.terms))
    floats(args.loss)[0] += loss


class PooledLoss(NamedTuple):
    pooled: int  # [B, padded width]
    gradient: int  # [B, padded width], holding 0 on entry.
    width: int
    weight: int  # [classes, padded width]
    bias: int  # [B, classes]
    logits: int  # Room for one row.
    errors: int  # [B, padded classes], for the gradient of the logits.
    classes: int
    targets: int  # [B]
    terms: int
    loss: int


@command
def pooled_cross_entropy(args: PooledLoss, tile: Tile) -> None:
    """Add each sample's loss to the accumulator, and write the gradient of its pooled spikes."""
    width, weight, classes = args.width, floats(args.weight), args.classes
    row, logits, terms = _padded(width), floats(args.logits), floats(args.terms)
    for b in range(tile.first_sample, tile.first_sample + tile.samples):
        pooled, gradient = at(floats(args.pooled), b * row), at(floats(args.gradient), b * row)
        errors, target = (
            at(floats(args.errors), b * _padded(classes)),
            at(integers(args.targets), b),
        )
        for c in range(classes):
            sums = splat(0.0, LANES)
            for n in range(0, width, LANES):
                values = load_first(pooled, n, width - n, LANES)
                sums = multiply_add(load(weight, c * row + n, LANES), values, sums)
            logits[c] = floats(args.bias)[b * classes + c] + total(sums)
        floats(args.loss)[0] += _cross_entropy(logits, errors, classes, target, 1, terms)
        for c in range(classes):
            error = splat(errors[c], LANES)
            for n in range(0, width, LANES):
                before = load(gradient, n, LANES)
                store(gradient, n, multiply_add(error, load(weight, c * row + n, LANES), before))
