"""Chooses how the samples of a user's files are split: by group, recording, sample or time."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ..base.errors import UserError
from .classes import class_key
from .cutting import Cut
from .drawing import Share, TooFewUnits, Wanted, draw_units
from .overlaps import reassemble
from .pool import PARTS, TEST, TRAIN, VALID, Indices, Members, Pool, distinct, listed
from .windows import Spans, ranks_within, split_by_time

SplitBy = Literal["auto", "group", "recording", "time"]
_HELD_OUT = Share(0.2, 5_000)


@dataclass(frozen=True)
class Splitting:
    """The options that decide a split, beside those of `Wanted`."""

    by: SplitBy = "auto"
    amounts: tuple[float, ...] = ()
    """The three parts' shares, or their steps."""
    test_groups: tuple[str, ...] = ()
    names_groups: bool = False
    """Whether the user named the column of groups."""

    @property
    def is_in_steps(self) -> bool:
        return any(amount >= 1 for amount in self.amounts)

    def shares(self) -> dict[str, Share]:
        """Return the share of the samples left that the test part takes, and then validation."""
        if not self.amounts:
            return {TEST: _HELD_OUT, VALID: _HELD_OUT}
        is_whole = all(amount % 1 == 0 for amount in self.amounts)
        if len(self.amounts) != len(PARTS) or not (is_whole or np.isclose(sum(self.amounts), 1)):
            raise UserError(
                f"split is {','.join(f'{a:g}' for a in self.amounts)}. Expected three shares that "
                "add up to 1, as in 0.6,0.2,0.2, or three numbers of steps."
            )
        train, valid, test = self.amounts
        return {TEST: Share(test / sum(self.amounts)), VALID: Share(valid / (train + valid))}


@dataclass(frozen=True)
class Drawn:
    members: Members
    by: str
    notes: list[str]


def with_test_groups(pool: Pool, names: tuple[str, ...]) -> Pool:
    """Return the pool with the named groups as its test part."""
    if not names:
        return pool
    if pool.groups is None:
        raise UserError("test_groups needs groups, and these data name none. Set group_column.")
    if len(pool.given(TEST)):
        raise UserError("These data have a test part of their own. Leave out test_groups.")
    number_of = {class_key(name): n for n, name in enumerate(pool.group_names)}
    for name in names:
        if class_key(name) not in number_of:
            raise UserError(f"test_groups: {name!r} is none of {listed(pool.group_names)}.")
    is_test = np.isin(pool.groups, [number_of[class_key(name)] for name in names])
    return replace(pool, parts=np.where(is_test, TEST, pool.parts))


def draw(pool: Pool, cut: Cut, splitting: Splitting, wanted: Wanted) -> Drawn:
    """Hold out the parts that are not given."""
    if all(len(pool.given(part)) for part in PARTS) and not wanted.fold:
        return Drawn({part: pool.given(part) for part in PARTS}, "", [])
    notes, groups = [], pool.groups_of(pool.given(TRAIN))
    recordings, claims = cut.recordings.containing(cut.samples.starts), cut.claims
    by = _way_that_is_settled(pool, cut, splitting, wanted)
    is_whole = not cut.windowing.window and cut.steps is not None and by != "group"
    if is_whole and (found := reassemble(cut.steps, cut.samples)):  # type: ignore[arg-type]
        recordings, claims = found
        notes.append(
            f"The samples overlap, as windows of {recordings.max() + 1:,} longer recordings do. "
            "Those that share steps stay in one part."
        )
    is_cut = len(distinct(recordings)) < len(pool)
    if by == "time" and not is_cut and splitting.by == "auto" and not splitting.is_in_steps:
        by = "recording"  # Each is just long enough for one forecast.
    by = by or ("time" if is_cut and _has_few(pool, recordings, wanted) else "recording")
    if by == "time":
        if not is_cut:
            raise UserError("A split by time needs windows. Add --set window=STEPS.")
        return Drawn(_by_time(pool, cut, recordings, claims, splitting, wanted), by, notes)
    if splitting.is_in_steps:
        raise UserError(
            f"split counts steps, and these data are split by {by}. Give shares, as in "
            "split=0.6,0.2,0.2, or add --set split_by=time."
        )
    if by == "recording":
        try:
            members = draw_units(replace(pool, groups=None), recordings, wanted)
        except TooFewUnits as error:
            advice = "--set split_by=time" if is_cut else "--set window=STEPS"
            raise UserError(f"{error} Long recordings can be divided with {advice}.") from None
        return Drawn(members, by if is_cut else "sample", notes)
    assert pool.groups is not None
    try:
        return Drawn(draw_units(pool, pool.groups, wanted), by, notes)
    except TooFewUnits as error:
        raise UserError(
            f"There are too few groups ({listed(groups)}) to hold one out for the {error.part} "
            "part: each part needs groups of its own, and training one with each class. Add "
            "groups, or let the parts share them with --set split_by=recording or split_by=time."
        ) from None


def _way_that_is_settled(pool: Pool, cut: Cut, splitting: Splitting, wanted: Wanted) -> str:
    """Return what to split by, or "" if that depends on the number of recordings."""
    if splitting.by == "group" and pool.groups is None:
        raise UserError("split_by=group needs groups, and these data name none. Set group_column.")
    if splitting.by != "auto":
        return splitting.by
    asks_for_groups = pool.groups is not None and (splitting.names_groups or splitting.test_groups)
    if asks_for_groups and not splitting.is_in_steps:
        return "group"
    if splitting.is_in_steps or (cut.target.horizon and not wanted.fold):
        return "time"
    return "group" if len(pool.group_names) > 1 else ""


def _has_few(pool: Pool, recordings: Indices, wanted: Wanted) -> bool:
    """Whether a typical class is in too few recordings to give each part one."""
    own = pool.given(TRAIN)
    needed = 1 + sum(not len(pool.given(part)) for part in (VALID, TEST))
    rows = pool.labels[np.isin(pool.labels[:, 0], own)]
    if wanted.fold or not len(rows):
        return len(distinct(recordings[own])) < needed
    width = len(pool.class_names)
    classes = distinct(recordings[rows[:, 0]] * width + rows[:, 1]) % width
    return bool(np.median(np.unique(classes, return_counts=True)[1]) < needed)


def _by_time(
    pool: Pool, cut: Cut, recordings: Indices, claims: Spans, splitting: Splitting, wanted: Wanted
) -> Members:
    """Give training the beginning of each recording, or of each class in it, and test the end."""
    if wanted.fold:
        raise UserError(
            "folds needs groups or several recordings, and these data are split by time. "
            "Set group_column, or leave out folds."
        )
    members = {part: pool.given(part) for part in PARTS}
    missing = [part for part in (VALID, TEST) if not len(members[part])]
    places: np.typing.NDArray[np.number]
    if splitting.is_in_steps:
        amounts = dict(zip(PARTS, splitting.amounts, strict=True))
        totals = np.cumsum([amounts[part] for part in (TRAIN, *missing)])
        ends = dict(zip((TRAIN, *missing), totals, strict=True))
        if not cut.windowing.window or totals[-1] > cut.recordings.lengths.max():
            raise UserError(
                f"split asks for {totals[-1]:,.0f} steps, and the longest recording has "
                f"{cut.recordings.lengths.max():,}."
            )
        places = claims.stops - cut.recordings.starts[recordings]
    else:
        left, ends = 1.0, {}
        for part in reversed(missing):
            ends, left = {part: left, **ends}, left * (1 - wanted.shares[part].share)
        ends = {TRAIN: left, **ends}
        is_class = cut.target.objective == "classify" and not cut.target.per_step
        series = recordings * len(pool.class_names) + cut.targets if is_class else recordings
        places, own = np.zeros(len(pool)), members[TRAIN]
        places[own] = ranks_within(series[own], claims.starts[own])
    members = split_by_time(members, places, ends, claims)
    for part in PARTS:
        if not len(members[part]):
            raise UserError(
                f"The {part} part is too short for a window that shares no step with another "
                "part. Lower window or horizon, or give it more, as in --set split=0.4,0.3,0.3. "
                "Many short recordings can be held out whole with --set split_by=recording."
            )
    return members
