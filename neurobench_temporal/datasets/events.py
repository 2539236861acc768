"""Bins the events of a sensor into frames."""

import math
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base.errors import UserError

_CLOCK_WINDOWS = 100
"""Times that begin this many windows after 0 are read off a clock."""
_STRAY_RATIO = 20
_LARGEST_NUDGE = 0.01
"""The share of a bin by which rounding may be undone."""
_tally: ContextVar[Counter[str] | None] = ContextVar("tally", default=None)


def bin_times(times: NDArray[Any], steps: int, start: float, duration: float) -> NDArray[np.int64]:
    """Return the bin of each time, where `steps` equal bins cover `duration` from `start`.

    A time on an edge, within the precision of its type, is in the bin that starts there. Earlier
    times give -1, and those from the end on give `steps`. Raises `UserError` for a time that is
    not finite, or too coarsely stored to tell the bins apart.
    """
    _check_times(times)
    rounding = 0.0
    if times.dtype.kind == "f":
        rounding = float(np.finfo(times.dtype).eps) * max(abs(start), abs(start + duration))
        if len(times) > 1 and rounding * steps > duration:
            raise UserError(
                f"The times are {times.dtype}, which near {start + duration:g} cannot tell "
                f"bins of {duration / steps:g} apart. Save them as int64 or float64, or count "
                "them from the start of each recording."
            )
    if times.dtype.kind != "f" and start % 1 == 0:  # Nanoseconds since 1970 overtax a float64.
        elapsed = (times.astype(np.int64) - int(start)).astype(np.float64)
    else:
        elapsed = times.astype(np.float64) - start
    nudge = min(2 * (rounding + math.ulp(duration)) * steps / duration, _LARGEST_NUDGE)
    return np.floor(elapsed * steps / duration + nudge).clip(-1, steps).astype(np.int64)


def bin_events(
    events: NDArray[Any],
    sensor_size: Sequence[int],
    steps: int,
    *,
    duration: float | None = None,
    start: float | None = None,
    by_count: bool = False,
) -> NDArray[np.float32]:
    """Count events in `steps` frames, and return float32 [steps, polarities, height, width].

    `events` (fields t, x, and maybe y and p) and `sensor_size` (width, height, polarities) are as
    in tonic, and events may be in any order. Frames divide the time from the first event to the
    last equally. With `by_count` they hold equally many events, and the last also holds the rest.

    `start` and `duration` set another window, and a warning counts the events outside it. With
    `duration` alone it starts at 0, or at the first event if the times are a clock's, which begin
    over 100 durations later.

    Raises `UserError` for an event outside the sensor, a time that is not finite, more polarities
    than the sensor has, or a window that misses every event.
    """
    width, height, polarities = sensor_size
    fields = events.dtype.names or ()
    if not {"t", "x", "p" if polarities > 1 else "x"} <= set(fields):
        raise UserError(
            "Expected events with the fields t and x, and p if there are polarities. "
            f"Found {', '.join(fields) or 'no fields'}."
        )
    if steps < 1 or not (duration is None or 0 < duration < math.inf):
        raise UserError(f"Expected steps and duration above 0, found {steps} and {duration}.")
    frames = np.zeros((steps, polarities, height, width), np.float32)
    if not len(events):
        return frames
    places = _places(events, sensor_size)
    step, counts = _steps(events["t"], steps, start, duration)
    inside = np.flatnonzero((step >= 0) & (step < steps))
    if not len(inside):
        raise UserError(
            f"The events' times run from {events['t'].min()} to {events['t'].max()}, and the "
            "window misses them all. Give start and duration in the unit of these times."
        )
    if by_count:
        inside = inside[np.argsort(events["t"][inside], kind="stable")]
        step[inside] = (np.arange(len(inside)) // max(1, len(inside) // steps)).clip(max=steps - 1)
        del counts["crowded"]
    counts.update(recordings=1, events=len(events), dropped=len(events) - len(inside))
    if (tally := _tally.get()) is not None:
        tally.update(counts)
    else:
        for remark in remarks(counts):
            warnings.warn(remark, stacklevel=2)
    cells = (step * frames[0].size + places)[inside]
    np.add.at(frames.reshape(-1), cells, np.float32(1))
    return frames


@contextmanager
def tallied() -> Iterator[Counter[str]]:
    """Add up what `bin_events` would warn of, for `remarks`. Nested uses share one tally."""
    outer = _tally.get()
    tally = Counter[str]() if outer is None else outer
    token = _tally.set(tally)
    try:
        yield tally
    finally:
        _tally.reset(token)


def remarks(tally: Counter[str]) -> Iterator[str]:
    """Describe the events that binning dropped, or crowded into few frames."""
    if tally["dropped"]:
        yield (
            f"{tally['dropped']:,} of {tally['events']:,} events lie outside the window that start "
            "and duration give, and are dropped."
        )
    if tally["crowded"]:
        yield (
            f"In {tally['crowded']:,} of {tally['recordings']:,} recordings, a few stray events "
            f"crowd the others into less than 1/{_STRAY_RATIO} of the frames. Remove them, or "
            "give ntb.bin_events a start and a duration."
        )


def _check_times(times: NDArray[Any]) -> None:
    if times.dtype.kind not in "iuf":
        raise UserError(f"Expected numbers as the events' times, found {times.dtype}.")
    if len(bad := times[~np.isfinite(times)]):
        raise UserError(f"An event has the time {bad[0]}. Expected finite times.")


def _places(events: NDArray[Any], sensor_size: Sequence[int]) -> NDArray[np.int64]:
    """Return each event's index in a flattened frame."""
    width, height, polarities = sensor_size
    fields, zeros = events.dtype.names or (), np.zeros(len(events), np.int64)
    x, y, p = (events[name] if name in fields else zeros for name in "xyp")
    if polarities == 1 or p.min() < 0:
        kinds = np.unique(p).tolist()
        if len(kinds) > 1 and (polarities == 1 or kinds != [-1, 1]):
            raise UserError(
                f"The events have the polarities {kinds[:5]}, and the sensor has {polarities}. "
                "Give sensor_size a polarity for each, counted from 0, or set p to 0 to merge them."
            )
        p = p > 0 if polarities > 1 else zeros
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height) & (p < polarities)
    if not inside.all():
        n = inside.argmin()
        raise UserError(
            f"The event at x = {x[n]}, y = {y[n]}, p = {p[n]:g} lies outside the sensor of "
            f"{width} × {height} × {polarities}."
        )
    return (p.astype(np.int64) * height + y.astype(np.int64)) * width + x.astype(np.int64)


def _steps(
    times: NDArray[Any], steps: int, start: float | None, duration: float | None
) -> tuple[NDArray[np.int64], Counter[str]]:
    """Return each event's frame, and a tally that says whether strays set the window."""
    _check_times(times)
    first, last = times.min().item(), times.max().item()
    if start is None:
        start = 0 if duration and first <= _CLOCK_WINDOWS * duration else first
    if duration:
        return bin_times(times, steps, start, duration), Counter()
    step = bin_times(times, steps, start, last - start if last > start else 1).clip(max=steps - 1)
    strays = max(1, len(times) // _STRAY_RATIO)
    if steps == 1 or len(times) < 5:
        return step, Counter()
    low, high = np.partition(times, (strays, -1 - strays))[[strays, -1 - strays]].tolist()
    return step, Counter(crowded=int(0 < _STRAY_RATIO * (high - low) < last - start))
