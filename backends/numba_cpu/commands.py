"""The commands of a plan that are the same for every neuron, and their arguments.

A *buffer* lies in a thread's workspace and holds one tile as [step, sample, padded width]. A
*tensor* belongs to the caller and holds the whole batch. Both are passed by address.
"""

from typing import Any, NamedTuple

from .compilation import Tile, command, helper
from .masks import low_bits
from .products import DEPTH, padded
from .simd import (
    LANES,
    absolute,
    at,
    call,
    count_bits,
    floats,
    integers,
    load,
    load_first,
    multiply_add,
    nonzero_bits,
    prefetch,
    splat,
    store,
)

_FOLLOWED_STRIDE = 256
"""The most floats between rows that the processor fetches ahead by itself."""
STEPS_PREFETCHED = 6
_padded = helper(padded)


@helper
def copy(target: Any, target_stride: int, source: Any, source_stride: int, width: int) -> None:
    if target_stride == source_stride == 1 and width >= LANES:
        for n in range(0, width, LANES):
            start = min(n, width - LANES)  # The last vector overlaps the one before.
            store(target, start, load(source, start, LANES))
    else:
        for n in range(width):
            target[n * target_stride] = source[n * source_stride]


class Transfer(NamedTuple):
    """The arguments of the commands that copy between a buffer and a tensor."""

    buffer: int
    width: int
    kept: int  # Whether the buffer holds every step of the tile, and not only two.
    tensor: int
    step_stride: int
    sample_stride: int
    column_stride: int
    ahead: int  # For `write_sequence`: the buffer's row of the tile's first step.
    window: int  # For `read_state`: the steps of a whole window.
    page: int  # That of the section. For `read_state`, 0 unless the buffer is paged.


@helper
def _copy_step(args: Transfer, tile: Tile, buffer_step: int, tensor_step: int, reads: bool) -> None:
    width, stride, samples = args.width, args.column_stride, tile.samples
    rows = at(floats(args.buffer), buffer_step * samples * _padded(width))
    start = tensor_step * args.step_stride + tile.first_sample * args.sample_stride
    tensor, sample_stride = at(floats(args.tensor), start), args.sample_stride
    for b in range(samples):
        row, outside = at(rows, b * _padded(width)), at(tensor, b * sample_stride)
        if stride == 1 and args.step_stride > _FOLLOWED_STRIDE:
            prefetch(outside, STEPS_PREFETCHED * args.step_stride, width)
        if reads and stride == 1 and width < LANES:
            store(row, 0, load_first(outside, 0, width, LANES))
        elif reads:
            copy(row, 1, outside, stride, width)
        else:
            copy(outside, stride, row, 1, width)


@helper
def _row_of(args: Transfer, step: int) -> int:
    return step if args.kept else step & 1


@command
def read_sequence(args: Transfer, tile: Tile) -> None:
    for t in range(tile.steps):
        _copy_step(args, tile, t, tile.first_step + t, True)


@command
def write_sequence(args: Transfer, tile: Tile) -> None:
    for t in range(tile.steps):
        _copy_step(args, tile, t + args.ahead, tile.first_step + t, False)


@command
def read_state(args: Transfer, tile: Tile) -> None:
    """Take the initial state from the tensor, or from the end of the previous window."""
    if tile.first_step == 0:
        _copy_step(args, tile, 0, 0, True)
    else:
        buffer, size = floats(args.buffer), tile.samples * _padded(args.width)
        copy(buffer, 1, at(buffer, _row_of(args, args.window) * size - args.page), 1, size)


@command
def write_state(args: Transfer, tile: Tile) -> None:
    _copy_step(args, tile, _row_of(args, tile.steps), 0, False)


@command
def read_state_gradient(args: Transfer, tile: Tile) -> None:
    """Take the final state's gradient from the tensor, or from the start of the next window.

    It is zero without that tensor, and before the last window if no gradient crosses time.
    """
    row, is_last = _row_of(args, tile.steps), tile.first_step + tile.steps == tile.stop
    buffer, size = floats(args.buffer), tile.samples * _padded(args.width)
    if is_last and args.tensor:
        _copy_step(args, tile, row, 0, True)
    else:
        for n in range(0, size, LANES):
            later = load(buffer, n, LANES) if args.page and not is_last else splat(0.0, LANES)
            store(buffer, row * size + n, later)


@command
def write_state_gradient(args: Transfer, tile: Tile) -> None:
    if tile.first_step == 0:
        _copy_step(args, tile, 0, 0, False)


class Pooling(NamedTuple):
    """The arguments of `pool` and `pool_gradient`."""

    buffer: int  # A layer's output, or its gradient.
    padded_width: int
    pooled: int  # The sums [B, padded width], or their gradient.
    weights: int  # [T, B]
    step_stride: int
    sample_stride: int
    adds: int  # Whether `pool_gradient` adds to the buffer instead of overwriting it.


@helper
def _weight(args: Pooling, tile: Tile, t: int, b: int) -> Any:
    step, sample = tile.first_step + t, tile.first_sample + b
    return floats(args.weights)[step * args.step_stride + sample * args.sample_stride]


@command
def pool(args: Pooling, tile: Tile) -> None:
    """Add a layer's output, weighted by step and sample, to each sample's sum."""
    samples, width = tile.samples, args.padded_width
    for t in range(tile.steps):
        for b in range(samples):
            weight = _weight(args, tile, t, b)
            if weight != 0:
                row = at(floats(args.buffer), ((t + 1) * samples + b) * width)
                total = at(floats(args.pooled), (tile.first_sample + b) * width)
                factor = splat(weight, LANES)
                for n in range(0, width, LANES):
                    added = multiply_add(factor, load(row, n, LANES), load(total, n, LANES))
                    store(total, n, added)


@command
def pool_gradient(args: Pooling, tile: Tile) -> None:
    samples, width, adds = tile.samples, args.padded_width, args.adds
    for t in range(tile.steps):
        for b in range(samples):
            row = at(floats(args.buffer), (t * samples + b) * width)
            gradient = at(floats(args.pooled), (tile.first_sample + b) * width)
            factor = splat(_weight(args, tile, t, b), LANES)
            for n in range(0, width, LANES):
                before = load(row, n, LANES) if adds else splat(0.0, LANES)
                store(row, n, multiply_add(factor, load(gradient, n, LANES), before))


class Gram(NamedTuple):
    output: int
    width: int
    total: int
    add_outer: int  # The address of that function.


@command
def add_gram(args: Gram, tile: Tile) -> None:
    """Add sᵀ s of a layer's output s to the accumulator `total`."""
    spikes = at(floats(args.output), tile.samples * _padded(args.width))
    rows = tile.steps * tile.samples
    call(args.add_outer, (floats(args.total), spikes, spikes, rows, args.width, args.width))


class GramGradient(NamedTuple):
    output: int
    width: int
    output_gradient: int
    matrix: int  # The gradient of sᵀ s plus its transpose, in panels.
    multiply: int  # The address of that function.


@command
def gram_gradient(args: GramGradient, tile: Tile) -> None:
    spikes = at(floats(args.output), tile.samples * _padded(args.width))
    out, rows = floats(args.output_gradient), tile.steps * tile.samples
    call(args.multiply, (out, spikes, floats(args.matrix), rows, args.width, args.width))


class Counting(NamedTuple):
    buffer: int
    width: int
    ahead: int  # The buffer's row of the tile's first step.
    lengths: int  # [B], or 0 if no sample is padded.
    tallies: int  # [B, 3]


@command
def count_activity(args: Counting, tile: Tile) -> None:
    """Count each sample's values, those that are not 0, and those that are neither 0 nor ±1."""
    samples, width = tile.samples, args.width
    for b in range(samples):
        sample, steps = tile.first_sample + b, tile.steps
        if args.lengths:
            steps = min(steps, integers(args.lengths)[sample] - tile.first_step)
        nonzero = analogue = 0
        for t in range(steps):
            row = at(floats(args.buffer), ((t + args.ahead) * samples + b) * _padded(width))
            for n in range(0, width, DEPTH):
                values = load(row, n, DEPTH)
                active = nonzero_bits(values) & low_bits(width - n)
                nonzero += count_bits(active)
                analogue += count_bits(active & nonzero_bits(absolute(values) - splat(1.0, DEPTH)))
        tally = at(integers(args.tallies), 3 * sample)
        tally[0] += max(steps, 0) * width
        tally[1] += nonzero
        tally[2] += analogue
