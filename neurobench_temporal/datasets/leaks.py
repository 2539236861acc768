"""Looks over a finished split for what would flatter a score, and describes the split."""

from typing import Any

import numpy as np

from ..base.errors import UserError
from .drawing import Fold
from .pool import PARTS, TEST, TRAIN, VALID, Members, Pool, listed

FOLDS_CAVEAT = "The folds are drawn from the training part, and the given test part is not used."


def drawn_parts(pool: Pool, fold: Fold | None) -> list[str]:
    """Return the parts that we hold out of the training part."""
    return [p for p in (VALID, TEST) if not len(pool.given(p)) or (fold and p == TEST)]


def validates_on_training(members: Members) -> bool:
    return np.array_equal(members[VALID], members[TRAIN])


def without_copies(pool: Pool, members: Members, drawn: list[str]) -> Members:
    """Drop the samples of drawn parts that repeat an earlier part's, as two groups' may."""
    kept = dict(members)
    earlier = np.concatenate([members[p] for p in (TRAIN, VALID) if p not in drawn])
    for part in drawn:
        if part == TEST or not validates_on_training(members):
            kept[part] = members[part][~pool.are_copies(members[part], earlier)]
            earlier = np.concatenate([earlier, kept[part]])
        if not len(kept[part]):
            raise UserError(
                f"Every sample that could be held out for the {part} part is a copy of another "
                "part's, so its score would mean nothing. Add samples that differ."
            )
    return kept


def unlearnable(pool: Pool, members: Members) -> tuple[int, str] | None:
    """Return a held-out sample with a class that training lacks, and the message for it."""
    known = pool.class_counts(members[TRAIN]) > 0
    held_out = np.isin(pool.labels[:, 0], np.concatenate([members[VALID], members[TEST]]))
    for sample, number, _ in pool.labels[held_out & ~known[pool.labels[:, 1]]][:1]:
        theirs = listed([pool.class_names[n] for n in np.flatnonzero(known)])
        name = pool.class_names[number]
        return sample, f"no training sample has the label {name!r}. Theirs are {theirs}."
    return None


def describe_parts(pool: Pool, members: Members, drawn: list[str]) -> dict[str, dict[str, Any]]:
    """Return each part's entry in `Data.summary`. `copies` counts those of training samples."""
    trained = np.concatenate([members[p] for p in (TRAIN, VALID) if p == TRAIN or p in drawn])
    return {
        part: {
            "drawn": part in drawn,
            "classes": pool.class_counts(members[part]).tolist(),
            "groups": pool.groups_of(members[part]),
            "copies": 0
            if part in (TRAIN, *drawn)
            else int(pool.are_copies(members[part], trained).sum()),
        }
        for part in PARTS
    }


def refuse_copied_test(members: Members, parts: dict[str, dict[str, Any]]) -> None:
    copies, count = parts[TEST]["copies"], len(members[TEST])
    if 2 * copies > count:
        raise UserError(
            f"{copies:,} of the {count:,} test samples are copies of training samples, so the "
            "score would measure memory. Remove them, or give no test part and let one be drawn."
        )


def warnings_about(pool: Pool, members: Members, parts: dict[str, dict[str, Any]]) -> list[str]:
    """Return a sentence for each way in which a given split flatters its scores."""
    found = []
    for part in (VALID, TEST):
        if copies := parts[part]["copies"]:
            found.append(
                f"{copies:,} of the {len(members[part]):,} {part} samples are copies of training "
                "samples."
            )
        own = set(parts[part]["groups"])
        if shared := [group for group in parts[TRAIN]["groups"] if group in own]:
            found.append(
                f"The train and {part} parts share the groups {listed(shared)}, so the {part} "
                "score does not tell how the network does on new ones."
            )
    if validates_on_training(members):
        found.append(
            "Each class has one training sample, so none is held out for validation: the epoch "
            "is chosen on the training samples."
        )
    elif not parts[VALID]["drawn"] and (
        copies := pool.are_copies(members[TEST], members[VALID]).sum()
    ):
        found.append(f"{copies:,} test samples are also valid samples, which choose the epoch.")
    return found
