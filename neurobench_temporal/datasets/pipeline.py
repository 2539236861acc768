"""From a reader's recordings to the data of a run: cut, split, check and scale."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import torch

from ..base.errors import UserError
from ..data.batches import Data, Split
from ..data.recordings import Recordings
from . import leaks
from .classes import number_classes
from .cutting import Cut, Windowing, cut
from .drawing import Wanted, cut_to_size
from .pool import PARTS, TEST, TRAIN, VALID, Indices, Members, Pool, distinct
from .prior import Prior, scaling_after, without_seen
from .scaling import fit_scaling, scaled
from .sequences import LazySplit, SpanSplit
from .splitting import Splitting, draw, with_test_groups
from .windows import Spans

WINDOWS = "windows"
"""The entry of a schema's layout that holds the `Windowing` of its run."""
_ALL_ALIKE = "All samples have the same inputs, so a network cannot tell them apart."


def build_data(
    found: Recordings, windowing: Windowing, splitting: Splitting, wanted: Wanted, prior: Prior
) -> Data:
    """Return the three splits of recordings that have targets."""
    samples = cut(found, windowing)
    if not samples.originals.any():  # One answer serves them all, so no split can flatter it.
        samples = replace(samples, originals=np.arange(len(samples.originals)))
        found = replace(found, warnings=(*found.warnings, _ALL_ALIKE))
    owners = samples.recordings.containing(samples.samples.starts)
    pool = with_test_groups(_pool(found, samples, owners), splitting.test_groups)
    if not len(pool.given(TRAIN)):
        raise UserError(f"{found.places[0]}: neither this nor any other sample is for training.")
    drawn_parts = leaks.drawn_parts(pool, wanted.fold)
    _check_classes(pool, {part: pool.given(part) for part in PARTS}, found, samples, owners)
    drawn = draw(pool, samples, splitting, wanted)
    ours = sorted({*drawn_parts, *[TEST] * bool(splitting.test_groups)}, key=PARTS.index)
    original = leaks.without_copies(pool, drawn.members, ours)
    _check_classes(pool, original, found, samples, owners)
    sized = cut_to_size(pool, original, wanted)
    members, seen, reused = without_seen(prior, samples, found.schema.channels, sized)
    parts = leaks.describe_parts(pool, members, drawn_parts)
    leaks.refuse_copied_test(members, parts)
    counts = [len(pool), *(_count(stage) for stage in (drawn.members, original, sized, members))]
    reasons = (
        "samples of the given test part" if wanted.fold else "windows between or after the parts",
        "held-out copies of another part's samples",
        "samples beyond the sizes asked for",
        "held-out samples that the network of init_from has seen",
    )
    dropped = {r: int(n) for r, n in zip(reasons, -np.diff(counts), strict=True) if n}
    summary = {
        "recordings": len(found.places),
        "lengths": [int(samples.recordings.lengths.min()), int(samples.recordings.lengths.max())],
        "split_by": drawn.by,
        "fold": wanted.fold and list(wanted.fold),
        "parts": parts,
        "repeats": len(pool) - len(distinct(pool.originals)),
        "dropped": samples.dropped | dropped,
        "notes": drawn.notes,
    }
    schema = found.schema
    if windowing.window:
        schema = replace(schema, layout={**schema.layout, WINDOWS: asdict(samples.windowing)})
    data = _scaled_data(found, samples, members)
    if prior.scaling and data.scaling:
        summary["fitted_scaling"] = data.scaling
        data = _in_units_of(prior, data, samples, schema.channels)
    return replace(
        data,
        seen=seen.stored() if seen else None,
        schema=schema,
        summary=summary,
        lends_valid=VALID in drawn_parts
        and drawn.by != "time"
        and not (splitting.amounts or wanted.sizes[TRAIN] or wanted.sizes[VALID])
        and not leaks.validates_on_training(members),
        caveat=leaks.FOLDS_CAVEAT if wanted.fold and len(pool.given(TEST)) else "",
        warnings=(
            *found.warnings,
            *leaks.warnings_about(pool, members, parts),
            *reused,
            *data.warnings,
        ),
    )


def _in_units_of(prior: Prior, data: Data, samples: Cut, channels: tuple[str, ...]) -> Data:
    """Scale the inputs as the prior network's were. The hash stays, so that scores compare."""
    assert data.scaling
    assert samples.steps is not None
    scaling, warnings = scaling_after(prior, channels, data.scaling)
    steps = torch.from_numpy(scaled(samples.steps, scaling))
    splits: Any = data.train, data.valid, data.test
    train, valid, test = (replace(s, steps=steps, known_digest=s.digest()) for s in splits)
    return replace(
        data, train=train, valid=valid, test=test, scaling=scaling, warnings=tuple(warnings)
    )


def _count(members: Members) -> int:
    return len(distinct(np.concatenate(list(members.values()))))


def _pool(found: Recordings, samples: Cut, owners: Indices) -> Pool:
    parts = np.array([TRAIN] * len(found.places) if found.parts is None else found.parts, "U16")
    for n in np.flatnonzero(~np.isin(parts, PARTS))[:1]:
        raise UserError(f"{found.places[n]}: expected train, valid or test, not {parts[n]}.")
    has_classes = samples.target.objective in ("classify", "multi-label")
    names = samples.target.names if has_classes else ()
    pool = Pool(parts[owners], samples.originals, samples.labels(), names)
    if found.groups is None:
        return pool
    number_of, group_names = number_classes(found.groups)
    groups = np.array([number_of[group] for group in found.groups])
    return replace(pool, groups=groups[owners], group_names=group_names)


def _check_classes(
    pool: Pool, members: Members, found: Recordings, samples: Cut, owners: Indices
) -> None:
    """Refuse a class that training lacks, and one that is more likely a slip of the pen."""
    if samples.target.objective != "classify":
        return
    if problem := leaks.unlearnable(pool, members):
        raise UserError(f"{found.places[owners[problem[0]]]}: {problem[1]}")
    if not (len(members[TEST]) or found.per_step or samples.windowing.window):
        is_alone = np.bincount(samples.targets)[samples.targets] == 1
        for n in np.flatnonzero(is_alone)[:1]:
            raise UserError(
                f"{found.places[owners[n]]}: no other sample has the label "
                f"{pool.class_names[samples.targets[n]][:40]!r}, so that class cannot be both "
                "learned and tested. Correct or remove it. If it is no class, name the right "
                "column with --set label_column=..., or add --set objective=regress."
            )


def _scaled_data(found: Recordings, samples: Cut, members: Members) -> Data:
    """Scale inputs and real-valued targets by the steps that training samples cover."""
    target, targets, steps, spans = samples.target, samples.targets, samples.steps, samples.samples
    at_steps = bool(target.per_step or target.horizon)
    reach = Spans(spans.starts, spans.stops + target.horizon).at(members[TRAIN])
    trained = reach.covered(int(samples.recordings.stops[-1]))
    if target.objective in ("regress", "forecast"):
        seen = targets[trained if at_steps else members[TRAIN]]
        for n in np.flatnonzero(np.isnan(seen).all(0))[:1]:
            raise UserError(f"{target.names[n]} has no value in the training part. Leave it out.")
        target = replace(target, scaling=fit_scaling(seen, keep_binary=False))
    values = torch.from_numpy(targets if targets.ndim == 1 else scaled(targets, target.scaling))
    scaling = None
    if steps is not None and not found.is_spikes:
        scaling = fit_scaling(steps.compress(trained, 0), keep_binary=True)
    inputs: Any = None if steps is None else torch.from_numpy(scaled(steps, scaling))

    def split(own: Indices) -> Split:
        if inputs is None:
            return LazySplit(
                found.inputs, samples.recordings.containing(spans.starts[own]), values[own]
            )
        starts, lengths = (torch.from_numpy(v[own]) for v in (spans.starts, spans.lengths))
        own_targets = values if at_steps else values[own]
        return SpanSplit(inputs, starts, lengths, own_targets, target.per_step, target.horizon)

    train, valid, test = (split(members[part]) for part in PARTS)
    return Data(
        train,
        valid,
        test,
        features=len(found.schema.channels),
        classes=target.outputs,
        steps=int(spans.lengths.max()),
        class_names=target.names if target.objective in ("classify", "multi-label") else (),
        scaling=scaling,
        target=target,
    )
