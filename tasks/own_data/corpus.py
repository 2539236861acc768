"""Joins the files of a data set's parts."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

import neurobench_temporal as ntb

from .layout import TRAIN

Reader = Callable[[Path, ntb.Reading], ntb.Recordings]


def read_parts(files: Mapping[str, Path], reading: ntb.Reading, read: Reader) -> ntb.Recordings:
    """Read the training file, and the others by its schema, so that all agree on the columns."""
    first = read(files[TRAIN], reading)
    if len(files) == 1 or first.targets is None:
        return first
    alike = replace(reading, objective=first.objective, schema=first.schema)
    found = {part: first if part == TRAIN else read(path, alike) for part, path in files.items()}
    for part, own in found.items():
        if set(own.parts or ()) - {part}:
            raise ntb.UserError(f"{files[part]} is the {part} part, and has parts of its own.")
        for what in ("targets", "groups"):
            if getattr(own, what) is None and getattr(first, what) is not None:
                raise ntb.UserError(f"{files[part]} lacks the {what} that {files[TRAIN]} has.")
    every = found.values()
    per_step = any(own.per_step for own in every)
    has_ids = all(own.ids is not None for own in every)
    return replace(
        first,
        inputs=[one for own in every for one in own.inputs],
        targets=[
            np.tile(target, (len(one), 1)) if per_step and not own.per_step else target
            for own in every
            for one, target in zip(own.inputs, own.targets or (), strict=True)
        ],
        per_step=per_step,
        places=[place for own in every for place in own.places],
        ids=[name for own in every for name in own.ids or ()] if has_ids else None,
        groups=first.groups and [group for own in every for group in own.groups or ()],
        parts=[part for part, own in found.items() for _ in own.places],
        warnings=list(dict.fromkeys(warning for own in every for warning in own.warnings)),
        sources=[source for own in every for source in own.sources],
    )
