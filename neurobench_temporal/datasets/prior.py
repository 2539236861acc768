"""Fits a user's data to a network that was trained before: in its units, and without a leak."""

from dataclasses import dataclass, field

import numpy as np

from ..base.errors import UserError
from ..data.schema import Scaling
from .cutting import Cut
from .fingerprints import Seen, SpanHashes
from .pool import TEST, TRAIN, VALID, Members, distinct, listed
from .windows import Spans

_OTHER_UNITS = 10
"""A channel whose deviation has changed by this factor, or whose mean has moved by this many
deviations, is no longer in the units that the network knows."""


@dataclass(frozen=True)
class Prior:
    """What is known of the data that a run's first weights were trained on."""

    digest: str = ""
    """Stands for the rest, in the key of a cache."""
    scaling: dict[str, tuple[float, float]] = field(default_factory=dict, repr=False)
    """Each channel's offset and divisor."""
    seen: Seen = field(default_factory=Seen, repr=False)


def scaling_after(
    prior: Prior, channels: tuple[str, ...], fitted: Scaling
) -> tuple[Scaling, list[str]]:
    """Return the scaling under which known channels reach the network as before, and warnings."""
    chosen, changed = [], []
    for name, offset, divisor in zip(channels, *fitted, strict=True):
        old_offset, old_divisor = terms = prior.scaling.get(name, (offset, divisor))
        # The divisor 1 is that of a constant or binary column, and tells nothing.
        ratio = 1 if divisor == 1 else divisor / old_divisor
        if max(ratio, 1 / ratio, abs(offset - old_offset) / old_divisor) > _OTHER_UNITS:
            terms = offset, divisor
            changed.append(name)
        chosen.append(terms)
    offsets, divisors = zip(*chosen, strict=True)
    warning = (
        f"The values of {listed(changed)} lie far from those that init_from was trained on, as in "
        "other units. They are standardised anew."
    )
    return (offsets, divisors), [warning] * bool(changed)


def without_seen(
    prior: Prior, samples: Cut, channels: tuple[str, ...], members: Members
) -> tuple[Members, Seen | None, list[str]]:
    """Drop the held-out samples that share a step with one that the prior network has seen.

    Also returns what the network will have seen after this run, and warnings.
    """
    if samples.steps is None or samples.hashes is None:
        return members, None, []
    horizon, window = samples.target.horizon, samples.windowing.window
    train, valid = (distinct(samples.hashes[members[part]]) for part in (TRAIN, VALID))
    own = Seen(train, valid, np.array([window + horizon] if window else [], np.int64))
    old = prior.seen
    is_same_split = np.array_equal(train, old.train) and np.array_equal(valid, old.valid)
    if is_same_split or not len(old.train):
        return members, own | old, []
    hashes, whole = SpanHashes(samples.steps, channels), samples.recordings
    reach = Spans(samples.samples.starts, samples.samples.stops + horizon)
    candidates = [whole, reach, *(whole.windows(length, 1) for length in old.windows.tolist())]
    kept, warnings = dict(members), []
    for part, known in ((TEST, np.union1d(old.train, old.valid)), (VALID, old.train)):
        marked, count = hashes.steps_in(known, candidates), len(members[part])
        unseen = members[part][samples.claims.at(members[part]).marked_in(marked) == 0]
        if not len(unseen) and part == TEST:
            raise UserError(
                f"The network of init_from has seen all {count:,} test samples, so the score would "
                "measure memory. Test on samples that are new to it, or that it was tested on."
            )
        if len(unseen) < count:
            kept[part] = unseen if len(unseen) else members[part]
            fate = "They are left out" if len(unseen) else "They still choose the epoch"
            warnings.append(
                f"The network of init_from has seen {count - len(unseen):,} of the {count:,} "
                f"{part} samples. {fate}."
            )
    return kept, own | old, warnings
