"""Tables with a row for each sample, for each step, or for each sound file."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path, PureWindowsPath

import neurobench_temporal as ntb

from ..samples import to_forecast
from ..sounds import read_clips
from .column import Column
from .labels import Labels, read_labels
from .names import folded, natural
from .options import option_names
from .plan import Found, stored_plan
from .roles import Roles, part_of
from .sequences import (
    Rows,
    arrange,
    is_per_step,
    name_of,
    row_inputs,
    sequence_words,
    single_rows,
    step_inputs,
    targets,
)
from .table import Table, load_table
from .times import read_times


def read_table(path: Path, reading: ntb.Reading, sorts_channels: bool = False) -> ntb.Recordings:
    """Read a .csv, .tsv or .txt table. With `reading.schema`, no role is inferred."""
    if reading.schema:
        plan = stored_plan(reading.schema)
        table = load_table(path, set(map(folded, plan.columns)) if plan.has_header else ())
        found = Found(table, plan)
        rows, labels = _stored_rows(found), _stored_labels(found)
        if labels and plan.cut == "jumps" and not plan.per_step:
            plan.per_step = is_per_step(labels, rows, windowed=True)
        naming = [name for name in (plan.group, *plan.samples, plan.time) if found.one(name)]
        cells = [column.text.at(slice(None)) for column in found.present(naming)]
        return replace(
            _recordings(found, rows, labels, reading),
            schema=reading.schema,
            rows=rows.split(rows.indices),
            row_names=dict(zip(naming, cells, strict=True)),
        )
    table = load_table(path, option_names(reading))
    roles = Roles(table, reading)
    plan = roles.plan
    if sorts_channels:
        plan.inputs = {name: plan.inputs[name] for name in sorted(plan.inputs, key=natural)}
    recordings = _recordings(Found(table, plan), roles.rows, roles.labels, reading)
    plan.padded = plan.rows == "samples" and len(set(map(len, recordings.inputs))) > 1
    schema = replace(
        recordings.schema, roles=plan.roles(), reasons=roles.reasons, layout=plan.layout()
    )
    return replace(recordings, schema=schema)


def _stored_rows(found: Found) -> Rows:
    table, plan = found.table, found.plan
    found.inputs()  # A missing channel is the first thing to say.
    if plan.rows != "steps":
        return single_rows(table)
    time = found.one(plan.time)
    times = read_times(table, time, plan.day_first).values if time else None
    return arrange(table, found.present([plan.split, *plan.samples]), times, plan.cut)


def _stored_labels(found: Found) -> Labels | None:
    plan = found.plan
    columns = found.present(plan.labels)
    if plan.objective == "forecast" or not 0 < len(columns) == len(plan.labels):
        return None
    labels = read_labels(found.table, columns, plan)
    names = labels.names if len(labels.names) != len(columns) or plan.listed else plan.labels
    return labels._replace(names=tuple(names)) if labels.present.any() else None


def _recordings(
    found: Found, rows: Rows, labels: Labels | None, reading: ntb.Reading
) -> ntb.Recordings:
    table, plan = found.table, found.plan
    channels = found.inputs()
    places = table.places(rows.firsts)
    if plan.rows == "sounds":
        recordings = read_clips(_sound_paths(table, channels[0][0]), reading)
        recordings = replace(recordings, ids=sequence_words(table, channels[0][0], rows))
    else:
        inputs = (
            row_inputs(table, channels)
            if plan.rows == "samples"
            else step_inputs(table, [own[0] for own in channels], rows)
        )
        keys = found.present(plan.samples)
        ids = name_of(keys, rows.firsts) if keys else None
        recordings = ntb.Recordings(inputs, None, ntb.Schema(tuple(plan.inputs)), places, ids=ids)
    group, split = found.one(plan.group), found.one(plan.split)
    recordings = replace(
        recordings,
        objective=plan.objective or "classify",
        per_step=bool(plan.per_step),
        groups=sequence_words(table, group, rows) if group else None,
        parts=_parts(sequence_words(table, split, rows), places, split) if split else None,
        warnings=[*recordings.warnings, *_warnings(found, rows)],
    )
    if labels:
        own = targets(table, labels, rows, plan, is_new=reading.schema is not None)
        return replace(recordings, targets=own, target_names=labels.names)
    if plan.objective != "forecast":
        return recordings
    if plan.rows != "steps":
        return to_forecast(recordings, replace(reading, label_column=()))
    columns = found.present(plan.labels)
    ahead = step_inputs(table, columns, rows) if len(columns) == len(plan.labels) else None
    return replace(recordings, targets=ahead, target_names=tuple(plan.labels))


def _sound_paths(table: Table, column: Column) -> list[Path]:
    paths = []
    for row, cell in enumerate(column.text.at(slice(None))):
        paths.append(table.path.parent / PureWindowsPath(cell).as_posix())
        if not paths[-1].is_file():
            raise ntb.UserError(
                f"{table.place(row)}: there is no file {paths[-1]}. "
                "Give each sound's path from the table's folder."
            )
    return paths


def _parts(words: Sequence[str], places: Sequence[str], column: Column) -> list[str]:
    parts = {word: part_of(word) for word in dict.fromkeys(words)}
    for word, part in parts.items():
        if not part:
            raise ntb.UserError(
                f"{places[words.index(word)]}: expected train, valid or test, not {word[:40]!r}, "
                f"in {column}. Correct it, or rename the column if it is no split."
            )
    return [parts[word] for word in words]


def _warnings(found: Found, rows: Rows) -> Iterator[str]:
    name, plan = found.table.path.name, found.plan
    if rows.cuts and plan.cut == "jumps":
        yield (
            f"{name}: the time in {plan.time!r} jumps back or leaves a large gap {rows.cuts:,} "
            "times, and a new recording starts at each. time_column=none joins them."
        )
    absent = [column for column in plan.samples if not found.one(column)]
    if absent and plan.rows == "steps":
        yield (
            f"{name} lacks the column {absent[0]!r}, which tells the training samples apart. "
            f"Its rows are read as {len(rows.starts):,} sample{'s' * (len(rows.starts) > 1)}."
        )
