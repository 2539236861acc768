"""Bins the events of a sensor into frames."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..base.errors import UserError


def bin_events(
    events: NDArray[Any],
    sensor_size: Sequence[int],
    steps: int,
    *,
    duration: float | None = None,
    by_count: bool = False,
) -> NDArray[np.float32]:
    """Count events in `steps` frames, and return float32 [steps, polarities, height, width].

    `events` (fields t, x, and maybe y and p) and `sensor_size` (width, height, polarities) are as
    in tonic. Frames divide the time from the first event to the last equally, or that from 0 up to
    `duration`. With `by_count` they hold equally many events, and the last also holds the rest.
    Unlike tonic's `ToFrame`, this drops no event inside the window. Raises `UserError` for an
    event outside the sensor.
    """
    width, height, polarities = sensor_size
    fields = events.dtype.names or ()
    if not {"t", "x"} <= set(fields):
        raise UserError(f"Expected events with the fields t and x, found {', '.join(fields)}.")
    frames = np.zeros((steps, polarities, height, width), np.float32)
    if duration is not None:
        events = events[(events["t"] >= 0) & (events["t"] < duration)]
    if not len(events):
        return frames
    x = events["x"].astype(np.int64)
    y = events["y"].astype(np.int64) if "y" in fields else np.zeros_like(x)
    p = events["p"].astype(np.int64).clip(0) if polarities > 1 else np.zeros_like(x)
    outside = (x < 0) | (x >= width) | (y < 0) | (y >= height) | (p >= polarities)
    if outside.any():
        n = outside.argmax()
        raise UserError(
            f"The event at x = {x[n]}, y = {y[n]}, p = {p[n]} lies outside the sensor of "
            f"{width} × {height} × {polarities}."
        )
    if by_count:
        step = np.arange(len(events)) // max(1, len(events) // steps)
    else:
        t = events["t"].astype(np.float64)
        t = t if duration else t - t.min()
        step = (t * steps / (duration or t.max() or 1)).astype(np.int64)
    cells = np.ravel_multi_index((step.clip(max=steps - 1), p, y, x), frames.shape)
    np.add.at(frames.reshape(-1), cells, np.float32(1))
    return frames
