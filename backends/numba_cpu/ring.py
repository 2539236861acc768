"""The ring buffer of a spike history, for both directions of time.

The ring is [column block, sample, lag, BLOCK] and the taps are [column block, lag, BLOCK], so that
a sum over lags reads consecutive memory, and all samples of a tile reuse a block's taps.
"""

from typing import Any

from numba import types

from .compilation import helper, native
from .products import padded
from .simd import FLOATS, LANES, at, load, multiply_add, nonzero_bits, splat, store

BLOCK = LANES
_padded = helper(padded)


@helper
def _add_term(total: Any, taps: Any, past: Any, offset: int) -> Any:
    return multiply_add(load(taps, offset, BLOCK), load(past, offset, BLOCK), total)


@helper
def _weighted(total: Any, taps: Any, past: Any, count: int) -> Any:
    """Four sums take turns, so that none waits for its last addition."""
    second = third = fourth = splat(0.0, BLOCK)
    whole = (count - count % 4) * BLOCK
    for k in range(0, whole, 4 * BLOCK):
        total = _add_term(total, taps, past, k)
        second = _add_term(second, taps, past, k + BLOCK)
        third = _add_term(third, taps, past, k + 2 * BLOCK)
        fourth = _add_term(fourth, taps, past, k + 3 * BLOCK)
    for k in range(whole, count * BLOCK, BLOCK):
        total = _add_term(total, taps, past, k)
    return (total + second) + (third + fourth)


@helper
def _add_scaled(totals: Any, factor: Any, past: Any, count: int) -> None:
    for k in range(0, count * BLOCK, BLOCK):
        store(totals, k, multiply_add(factor, load(past, k, BLOCK), load(totals, k, BLOCK)))


@native(*[FLOATS] * 6, *[types.int64] * 5)
def delay(
    out: Any,
    left: Any,
    ring: Any,
    taps: Any,
    sent: Any,
    totals: Any,
    learns: int,
    lags: int,
    done: int,
    samples: int,
    width: int,
) -> None:
    """Push `left` after `done` other rows, and set out = Σ_k taps[k] · the row of k steps ago.

    If it `learns`, also add `sent` · the row of k steps ago to totals[k].
    """
    row, newest, filled = _padded(width), lags - 1 - done % lags, min(lags, done + 1)
    straight = min(filled, lags - newest)  # The lags before the ring wraps around.
    for n in range(0, row, BLOCK):
        own, gradient = at(taps, n * lags), at(totals, n * lags)
        for b in range(samples):
            start = at(ring, (n * samples + b * BLOCK) * lags)
            head = at(start, newest * BLOCK)
            store(head, 0, load(left, b * row + n, BLOCK))
            total = _weighted(splat(0.0, BLOCK), own, head, straight)
            total = _weighted(total, at(own, straight * BLOCK), start, filled - straight)
            store(out, b * row + n, total)
            if learns:
                spikes = load(sent, b * row + n, BLOCK)
                if nonzero_bits(spikes):
                    _add_scaled(gradient, spikes, head, straight)
                    _add_scaled(at(gradient, straight * BLOCK), spikes, start, filled - straight)
