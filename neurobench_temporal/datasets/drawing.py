"""Assigns samples to the training, validation and test parts.

A unit is a set of samples that stay together: a group, a recording's windows, or a sample's copies.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..base.errors import UserError
from .pool import TEST, TRAIN, VALID, Indices, Members, Pool, distinct, listed


class Fold(NamedTuple):
    """One run of a cross-validation."""

    number: int
    """From 1."""
    of: int


class Share(NamedTuple):
    """The size of a part that is held out: a share of the samples that are left, up to `most`."""

    share: float
    most: float = np.inf


@dataclass(frozen=True)
class Wanted:
    """The split that a task's options ask for."""

    sizes: Mapping[str, int | None]
    shares: Mapping[str, Share]
    seed: int
    fold: Fold | None = None


class TooFewUnits(UserError):
    """No unit can be spared for a part, because training needs one of each class."""

    def __init__(self, part: str) -> None:
        super().__init__(
            f"No sample is left for the {part} part, since training keeps one of each class, "
            "and a sample's copies stay with it. Add samples."
        )
        self.part = part


def draw_unread(counts: Mapping[str, int], wanted: Wanted) -> Members:
    """Draw from given parts of these sizes at random, without knowing anything of the samples.

    The parts' samples are numbered one after another, in the order of `counts`.
    """
    starts = dict(zip(counts, np.cumsum([0, *counts.values()]), strict=False))
    left = {
        p: starts[p] + np.random.default_rng(wanted.seed).permutation(counts[p]) for p in counts
    }
    members = {}
    for part in (TEST, VALID, TRAIN):
        source = part if part in counts else TRAIN
        available, asked = len(left[source]), wanted.sizes[part]
        share, most = Share(1) if part in counts else wanted.shares[part]
        count = asked or max(1, int(min(most, share * available)))
        if count > available:
            raise UserError(
                f"There are {available:,} samples left for the {part} split"
                + (f", and {part}_size is {asked:,}." if asked else ".")
            )
        taken, left[source] = np.split(left[source], [count])
        members[part] = np.sort(taken)
    return members


def draw_units(pool: Pool, units: Indices, wanted: Wanted) -> Members:
    """Hold whole units out of training for each part that is not given, keeping classes' shares.

    If each class has one training sample and no more, those are the validation part too.
    """
    members = {part: pool.given(part) for part in (TEST, VALID, TRAIN)}
    stays_whole = len(distinct(units[members[TRAIN]])) < len(members[TRAIN])
    units = pool.joined_by_copies(units)
    for part, random in _generators(wanted).items():
        rest, size = members[TRAIN], wanted.sizes[part]
        if part == TEST and wanted.fold:
            taken = _Units(pool, units, rest, random).fold(wanted.fold)
        elif len(members[part]):
            continue
        else:
            share, most = wanted.shares[part]
            most = np.inf if stays_whole else most  # A limit could leave a single subject.
            count = size or int(min(most, max(1, round(share * len(rest)))))
            found = _Units(pool, units, rest, random)
            taken = found.take(count, at_least=bool(size), each_class=stays_whole and not size)
        if len(taken):
            members[part], members[TRAIN] = taken, rest[~np.isin(rest, taken)]
        elif part == VALID and pool.groups is None and pool.class_counts(rest).max(initial=0) == 1:
            members[part] = rest
        else:
            raise TooFewUnits(part)
    return members


def cut_to_size(pool: Pool, members: Members, wanted: Wanted) -> Members:
    """Keep as many samples of each part as its size asks for, with the classes' shares."""
    kept = dict(members)
    for part, random in _generators(wanted).items():
        size, own = wanted.sizes[part], members[part]
        if size and size > len(own):
            raise UserError(
                f"{part}_size = {size}, but {len(own)} of the {len(pool)} samples are left for it. "
                "Training keeps one of each class."
            )
        if size and size < len(own):
            singly = _Units(pool, np.arange(len(pool)), own, random)
            kept[part] = singly.samples_of(singly.in_turn()[:size])
    return kept


def _generators(wanted: Wanted) -> dict[str, np.random.Generator]:
    return dict(zip((TEST, VALID, TRAIN), np.random.default_rng(wanted.seed).spawn(3), strict=True))


class _Units:
    """The units of some samples, numbered in a random order. A stratum is a unit's rarest class."""

    def __init__(
        self, pool: Pool, units: Indices, samples: Indices, random: np.random.Generator
    ) -> None:
        self.samples, self.class_names = samples, pool.class_names
        _, inverse = np.unique(units[samples], return_inverse=True)
        self.unit = np.argsort(random.permutation(inverse.max() + 1))[inverse]
        self.sizes = np.bincount(self.unit)
        rows = pool.labels[np.isin(pool.labels[:, 0], samples)]
        width = max(1, len(pool.class_names))
        pairs = distinct(self.unit[np.searchsorted(samples, rows[:, 0])] * width + rows[:, 1])
        self.holders, self.classes = np.divmod(pairs, width)
        self.spread = np.bincount(self.classes, minlength=width)
        """The number of units that hold each class."""
        rarity = np.argsort(np.argsort(self.spread, kind="stable"))
        self.strata = np.full(len(self.sizes), width)
        np.minimum.at(self.strata, self.holders, rarity[self.classes])

    def samples_of(self, units: Indices | list[int]) -> Indices:
        return self.samples[np.isin(self.unit, units)]

    def in_turn(self) -> Indices:
        """Return the units in an order whose every beginning has the strata's shares."""
        counts, by_stratum = np.bincount(self.strata), np.argsort(self.strata, kind="stable")
        rank = np.argsort(by_stratum) - (np.cumsum(counts) - counts)[self.strata]
        return np.argsort((rank + 0.5) / counts[self.strata], kind="stable")

    def take(self, count: int, *, at_least: bool, each_class: bool) -> Indices:
        """Return whole units with about `count` samples. One unit of each class is never taken.

        With `each_class`, a stratum that can spare a unit gives one, even if that is too many.
        """
        order = self.in_turn()
        order = order[~self._kept_for_training()[order]]
        taken: list[int] = []
        if each_class:
            _, first, spare = np.unique(self.strata[order], return_index=True, return_counts=True)
            taken = order[first[spare >= min(2, spare.max(initial=0))]].tolist()
        total = int(self.sizes[taken].sum())
        for unit in order[~np.isin(order, taken)].tolist():
            if total >= count:
                break
            if at_least or self.sizes[unit] <= 2 * (count - total):
                taken.append(unit)
                total += self.sizes[unit]
        return self.samples_of(taken or order[np.argsort(self.sizes[order])[:1]])

    def fold(self, fold: Fold) -> Indices:
        """Deal the units to folds, each to the one that has least of its stratum. Return one."""
        if len(self.sizes) < fold.of:
            raise UserError(
                f"folds = {fold.of}, but there are only {len(self.sizes)} groups or distinct "
                "samples to deal out. Lower folds."
            )
        if lone := [self.class_names[n] for n in np.flatnonzero(self.spread == 1)]:
            raise UserError(
                f"Only one group or sample has the label {listed(lone)}, so the fold that tests "
                "it could not learn it. Add samples, remove that class, or leave out folds."
            )
        totals, own, stratum, taken = [0] * fold.of, [0] * fold.of, None, []
        for unit in np.lexsort((-self.sizes, self.strata)).tolist():
            if self.strata[unit] != stratum:
                own, stratum = [0] * fold.of, self.strata[unit]
            n = min(range(fold.of), key=list(zip(own, totals, strict=True)).__getitem__)
            own[n] += self.sizes[unit]
            totals[n] += self.sizes[unit]
            if n + 1 == fold.number:
                taken.append(unit)
        return self.samples_of(taken)

    def _kept_for_training(self) -> np.typing.NDArray[np.bool_]:
        """Mark the last unit of each class, unless a marked one holds that class already."""
        kept = np.zeros(len(self.sizes), bool)
        by_class = self.holders[np.argsort(self.classes, kind="stable")]
        holders = np.split(by_class, np.cumsum(self.spread)[:-1])
        for own in sorted(filter(len, holders), key=len):
            kept[own[-1]] |= not kept[own].any()
        kept[-1] |= not kept.any()
        return kept
