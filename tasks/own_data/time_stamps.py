"""Turns the (time, value) pairs of a `.ts` file into series of even steps."""

import re
from collections.abc import Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

import neurobench_temporal as ntb

from .samples import Floats, numbers, without_padding

_PAIR = re.compile(r"\(([^(),]*),([^(),]*)\)")
_JITTER = 0.15
"""The share by which gaps may differ and still count as even, as months do."""
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


class Channel(NamedTuple):
    times: Floats
    """In rising order, counted from the sample's first."""
    values: Floats


def even_series(
    samples: Sequence[Sequence[str]],
    places: Sequence[str],
    time_step: float | None,
    stored: ntb.Schema | None,
) -> tuple[list[Floats], dict[str, Any], str]:
    """Return the series, what a schema must store about their times, and that in words."""
    layout = stored.layout if stored else {}
    parsed = list(map(_channels, samples, places))
    if time_step := layout.get("time_step", time_step):
        rows = sum(len(one) * max(c.times[-1] for c in one) / time_step for one in parsed)
        ntb.require_memory(int(32 * rows), f"Resampling {places[0]}", "Raise time_step.")
        series = [_held(one, time_step, place) for one, place in zip(parsed, places, strict=True)]
        return series, {"time_step": time_step}, f"the latest value is taken every {time_step:g}"
    gaps = np.concatenate([np.diff(channel.times) for one in parsed for channel in one])
    gap = layout.get("time_gap") or (float(np.median(gaps)) if len(gaps) else 1.0)
    remedy = (
        "Give it the training file's even steps, or train with --set time_step=..."
        if stored
        else f"To take the latest value at even steps, add --set time_step={gap:g} (for dates, "
        "in seconds)."
    )
    for one, place in zip(parsed, places, strict=True):
        times = one[0].times
        for n, channel in enumerate(one):
            if len(channel.times) != len(times) or abs(channel.times - times).max() > _JITTER * gap:
                raise ntb.UserError(
                    f"{place}: channels 1 and {n + 1} have different time stamps. {remedy}"
                )
        if len(odd := np.flatnonzero(abs(np.diff(times) - gap) > _JITTER * gap)):
            raise ntb.UserError(
                f"{place}: the time stamps are uneven, with a gap of {np.diff(times)[odd[0]]:g} "
                f"after value {odd[0] + 1} where {gap:g} is usual. {remedy}"
            )
    series = [
        without_padding(np.stack([channel.values for channel in one], 1), place)
        for one, place in zip(parsed, places, strict=True)
    ]
    return series, {"time_gap": gap}, f"they order the values, {gap:g} apart within {_JITTER:.0%}"


def _channels(fields: Sequence[str], place: str) -> list[Channel]:
    stamps, values = [], []
    for text in fields:
        pairs = _PAIR.findall(text)
        if not pairs or _PAIR.sub("", text).strip(", \t"):
            raise ntb.UserError(
                f"{place}: expected pairs such as (0,1.5),(1,2.5), since the header says "
                f"@timeStamps true. Found {text[-40:]!r}."
            )
        stamps.append([_time(stamp.strip(), place) for stamp, _ in pairs])
        values.append(numbers([value for _, value in pairs], place))
    first, channels = min(map(min, stamps)), []
    for own, value in zip(stamps, values, strict=True):
        times = np.array([float(stamp - first) for stamp in own])
        order = np.argsort(times)
        if not np.diff(times[order]).all():
            raise ntb.UserError(f"{place}: a channel has two values at one time. Remove one.")
        channels.append(Channel(times[order], value[order]))
    return channels


def _time(stamp: str, place: str) -> Decimal:
    """Parse a number or an ISO date, exactly: a float cannot hold nanoseconds since 1970."""
    try:
        if np.isfinite(float(stamp)):
            return Decimal(stamp)
    except ValueError:
        pass
    try:
        date = datetime.fromisoformat(stamp)
    except ValueError:
        raise ntb.UserError(
            f"{place}: found the time stamp {stamp[:40]!r}. Expected a number, or a date such as "
            "2024-01-31 12:00:00."
        ) from None
    return (
        Decimal((date.replace(tzinfo=date.tzinfo or UTC) - _EPOCH) // datetime.resolution) / 10**6
    )


def _held(channels: Sequence[Channel], time_step: float, place: str) -> Floats:
    """Take each channel's latest value at even steps. Before its first value, take that one."""
    present = [Channel(t[~np.isnan(values)], values[~np.isnan(values)]) for t, values in channels]
    if not all(len(times) for times, _ in present):
        raise ntb.UserError(f"{place}: a channel has no values. Fill it in, or remove the sample.")
    # A value appears at the first step that is not before it, allowing for rounding.
    arrivals = [np.ceil(times / time_step - 1e-6) for times, _ in present]
    steps = np.arange(max(own[-1] for own in arrivals) + 1)
    columns = [
        channel.values[(np.searchsorted(own, steps, "right") - 1).clip(0)]
        for own, channel in zip(arrivals, present, strict=True)
    ]
    return without_padding(np.stack(columns, 1), place)
