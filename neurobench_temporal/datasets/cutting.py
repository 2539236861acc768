"""Turns recordings into samples: whole recordings or windows, each with its target."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from ..base.errors import UserError
from ..base.memory import require_memory
from ..data.recordings import Joined, Recordings
from ..data.schema import UNLABELLED, Target
from .classes import is_missing, number_classes
from .fingerprints import span_hashes
from .pool import Indices, fingerprint, label_rows, numbered
from .windows import Spans

WindowLabel = Literal["auto", "constant", "last", "each"]
_IN_LONG_RUNS = 0.75
"""Labels are blocks if this share of the labelled steps lies in runs that hold a window."""
_BYTES_PER_VALUE = 28
"""The joined steps, their training part with its deviations, and the scaled steps."""


@dataclass(frozen=True)
class Windowing:
    """How recordings are cut. Without a `window`, each is one sample."""

    window: int | None = None
    stride: int | None = None
    horizon: int | None = None
    label: WindowLabel = "auto"


@dataclass(frozen=True)
class Cut:
    """The samples of some recordings, in the file's units."""

    steps: NDArray[Any] | None
    """All recordings one after another, or None for spikes, which are read when they are used."""
    recordings: Spans
    samples: Spans
    originals: Indices
    target: Target
    targets: NDArray[Any]
    """A row for each sample, or for each step if the target is per step or a forecast."""
    windowing: Windowing
    """With its defaults settled."""
    dropped: dict[str, int] = field(default_factory=dict)
    hashes: Indices | None = None
    """With `steps`: the hash of each sample and its horizon."""

    @property
    def claims(self) -> Spans:
        """The steps of each sample that no sample of another part may have."""
        stops, horizon = self.samples.stops, self.target.horizon
        return Spans(stops, stops + horizon) if horizon else self.samples

    def labels(self) -> Indices:
        """Return `Pool.labels`."""
        if self.target.objective not in ("classify", "multi-label"):
            return np.empty((0, 3), np.int64)
        if self.target.objective == "classify" and not self.target.per_step:
            return label_rows(np.arange(len(self.targets)), self.targets)
        rows = []
        for n in range(len(self.target.names)):
            has = self.targets == n if self.targets.ndim == 1 else self.targets[:, n] == 1
            counts = self.samples.marked_in(has) if self.target.per_step else has.astype(np.int64)
            holders = np.flatnonzero(counts)
            rows.append(np.stack([holders, np.full_like(holders, n), counts[holders]], 1))
        return np.concatenate(rows)


def cut(found: Recordings, windowing: Windowing) -> Cut:
    """Return the samples of recordings that have targets."""
    _check(found, windowing)
    target, targets = _numbers(found)
    target = replace(target, horizon=windowing.horizon or 0)
    if found.is_spikes and not (windowing.window or found.per_step):
        lengths, prints = zip(*((len(one), fingerprint(one)) for one in found.inputs), strict=True)
        whole = Spans.in_a_row(np.array(lengths))
        return Cut(None, whole, whole, numbered(prints), target, targets, windowing)
    steps, whole = _joined(found)
    samples, dropped = whole, {}
    if window := windowing.window:
        stride = windowing.stride or (1 if target.horizon else window)
        label = _window_label(windowing, whole, target, targets) if target.per_step else "auto"
        windowing = replace(windowing, stride=stride, label=label)
        spans = whole.runs(_states(targets)) if label == "constant" else whole
        reach = spans.windows(window + target.horizon, stride)
        if not len(reach.starts):
            raise UserError(
                f"A sample needs {window + target.horizon:,} steps, and the longest "
                f"{'run of one label' if label == 'constant' else 'recording'} has "
                f"{spans.lengths.max():,}. Lower window{' or horizon' * bool(target.horizon)}."
            )
        samples = Spans(reach.starts, reach.starts + window)
        dropped["steps that are in no window"] = int((~reach.covered(len(steps))).sum())
        if not found.per_step:
            targets = targets[whole.containing(samples.starts)]
        elif label in ("constant", "last"):
            target, targets = replace(target, per_step=False), targets[samples.stops - 1]
    has_label = _states(targets) >= 0
    if target.per_step or target.horizon:
        ahead = Spans(samples.stops, samples.stops + target.horizon)
        has_label = (ahead if target.horizon else samples).marked_in(has_label) > 0
    else:
        targets = targets[has_label]
    dropped["samples without a label"] = int((~has_label).sum())
    samples = samples.at(has_label)
    hashes = span_hashes(steps, found.schema.channels, samples)
    originals = _originals(steps, samples, hashes)
    if target.horizon:
        reach = Spans(samples.starts, samples.stops + target.horizon)
        hashes = span_hashes(steps, found.schema.channels, reach)
    dropped = {reason: count for reason, count in dropped.items() if count}
    return Cut(steps, whole, samples, originals, target, targets, windowing, dropped, hashes)


def _originals(steps: NDArray[Any], samples: Spans, hashes: Indices) -> Indices:
    """Return `Pool.originals`. Regular signals can share a hash, which only rules copies out."""
    _, inverse, counts = np.unique(hashes, return_inverse=True, return_counts=True)
    suspects, first = np.flatnonzero(counts[inverse] > 1), np.arange(len(hashes))
    seen: dict[int, int] = {}
    for n, start, stop in np.stack([suspects, *samples.at(suspects)], 1).tolist():
        first[n] = seen.setdefault(fingerprint(steps[start:stop]), n)
    return (np.cumsum(first == np.arange(len(first))) - 1)[first]


def _check(found: Recordings, windowing: Windowing) -> None:
    is_forecast = found.objective == "forecast"
    if is_forecast and not (windowing.window and windowing.horizon):
        raise UserError(
            "A forecast needs the steps that it sees and those that it predicts, "
            "as in --set window=96 --set horizon=24."
        )
    if windowing.horizon and not is_forecast:
        raise UserError(f"horizon is for objective=forecast, not {found.objective}. Leave it out.")
    if not windowing.window and (windowing.stride or windowing.label != "auto"):
        raise UserError("stride and window_label apply to windows. Add --set window=STEPS.")
    if windowing.label != "auto" and (is_forecast or not found.per_step):
        raise UserError("window_label applies to labels that vary in a recording. Leave it out.")


def _lengths(arrays: Sequence[NDArray[Any]]) -> Indices:
    return arrays.lengths if isinstance(arrays, Joined) else np.array([len(one) for one in arrays])


def _in_one(arrays: Sequence[NDArray[Any]]) -> NDArray[Any]:
    return arrays.values if isinstance(arrays, Joined) else np.concatenate(list(arrays))


def _misfit(arrays: Sequence[NDArray[Any]], lengths: Indices, rest: tuple[int, ...]) -> int | None:
    """Return the first array whose shape is not its entry of `lengths` and then `rest`, if any."""
    if isinstance(arrays, Joined):
        wrong = (arrays.lengths != lengths) | (arrays.values.shape[1:] != rest)
        return int(wrong.argmax()) if wrong.any() else None
    pairs = enumerate(zip(arrays, lengths.tolist(), strict=False))
    return next((n for n, (one, length) in pairs if one.shape != (length, *rest)), None)


def _joined(found: Recordings) -> tuple[NDArray[Any], Spans]:
    lengths = _lengths(found.inputs)
    total, channels = int(lengths.sum()), len(found.schema.channels)
    require_memory(
        _BYTES_PER_VALUE * total * channels,
        f"Scaling {total:,} steps of {channels:,} channels",
        "Use fewer recordings or channels.",
    )
    if (n := _misfit(found.inputs, lengths.clip(1), (channels,))) is not None:
        shape = list(found.inputs[n].shape)
        raise UserError(f"{found.places[n]} has the shape {shape}. Expected [steps, {channels}].")
    steps, whole = _in_one(found.inputs), Spans.in_a_row(lengths)
    if not (is_finite := np.isfinite(steps)).all():
        step = is_finite.all(1).argmin()
        place = found.places[int(whole.containing(step))]
        raise UserError(f"{place} has a missing or infinite value. Fill it in.")
    return steps, whole


def _numbers(found: Recordings) -> tuple[Target, NDArray[Any]]:
    """Return what is predicted, and the targets of all recordings or steps as numbers."""
    assert found.targets is not None
    width = len(found.target_names)
    lengths = _lengths(found.inputs) if found.per_step else np.full(len(found.targets), width)
    rest = (width,) if found.per_step else ()
    if (n := _misfit(found.targets, lengths, rest)) is not None:
        raise UserError(
            f"{found.places[n]} has targets of shape {list(found.targets[n].shape)}, "
            f"not {[int(lengths[n]), *rest]}."
        )
    per_step = found.per_step and found.objective != "forecast"
    values = _in_one(found.targets).reshape(-1, width)
    if found.objective != "classify":
        if np.isnan(values.astype(np.float64, copy=False)).all():
            raise UserError(f"{found.places[0]}: every target is missing, here and further on.")
        return Target(found.objective, found.target_names, per_step), values.astype(np.float64)
    if width > 1:
        raise UserError(f"A class comes from one column, not from {', '.join(found.target_names)}.")
    firsts = np.flatnonzero(np.append(True, values[1:, 0] != values[:-1, 0]))
    written = [str(label) for label in values[firsts, 0].tolist()]
    class_of, names = number_classes(w for w in dict.fromkeys(written) if not is_missing(w))
    runs = np.array([class_of.get(label, UNLABELLED) for label in written])
    classes = np.repeat(runs, np.diff(firsts, append=len(values)))
    if not per_step and classes.min() < 0:
        place = found.places[int(classes.argmin())]
        raise UserError(f"{place}: the label is missing. Add it, or remove the sample.")
    if len(names) < 2:
        raise UserError(
            f"{found.places[0]}: this and all later samples have the label {written[0]!r}. "
            "A single class leaves nothing to learn: at least two are needed."
        )
    return Target("classify", tuple(found.class_names.get(n, n) for n in names), per_step), classes


def _states(targets: NDArray[Any]) -> Indices:
    """Return numbers that change where the target does, and are negative where there is none."""
    if targets.ndim == 1:
        return targets
    changes = np.append(True, (targets[1:] != targets[:-1]).any(1))
    return np.where(np.isnan(targets).all(1), UNLABELLED, np.cumsum(changes))


def _window_label(
    windowing: Windowing, whole: Spans, target: Target, targets: NDArray[Any]
) -> WindowLabel:
    """Settle `auto`: one class for a window if classes come in long blocks, else one a step."""
    if windowing.label != "auto":
        return windowing.label
    if target.objective != "classify":
        return "each"
    runs = whole.runs(targets)
    long = runs.at(runs.lengths >= (windowing.window or 0))
    has_every_class = len(np.unique(targets[long.starts])) == len(target.names)
    are_blocks = has_every_class and long.lengths.sum() >= _IN_LONG_RUNS * runs.lengths.sum()
    return "constant" if are_blocks else "each"


def cut_to_predict(found: Recordings, windowing: Windowing) -> Recordings:
    """Return the windows that a trained model predicts, without targets.

    A forecast gets each recording's last window, and a label at each step gets every step once.
    """
    if not (window := windowing.window):
        return found
    ids = found.ids or [str(n) for n in range(len(found.places))]
    inputs, owners, starts = [], [], list[int]()
    for n, one in enumerate(found.inputs):
        if windowing.label == "each":
            own = range(0, len(one), window)
        elif len(one) < window:
            raise UserError(
                f"{found.places[n]} has {len(one):,} steps, and the model was trained on windows "
                f"of {window:,}. Lengthen or remove that recording."
            )
        else:
            last = len(one) - window
            own = range(last if windowing.horizon else 0, last + 1, windowing.stride or window)
        inputs += [one[start : start + window] for start in own]
        owners += [n] * len(own)
        starts += own
    places, ids = ([values[n] for n in owners] for values in (found.places, ids))
    rows = found.rows and [
        found.rows[n][start : start + window] if len(found.rows[n]) > 1 else found.rows[n]
        for n, start in zip(owners, starts, strict=True)
    ]
    cut = Recordings(inputs, None, found.schema, places, ids=ids, starts=starts, rows=rows)
    return replace(cut, row_names=found.row_names, warnings=found.warnings)
