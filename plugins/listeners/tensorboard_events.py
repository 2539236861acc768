"""Writes each run's history into its folder, as an event file of TensorBoard."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import neurobench_temporal as ntb

EVENT_FILE = "events.out.tfevents.ntb"
_epochs_in: dict[Path, int] = {}
"""The epochs in each file that this process has written."""


def _library() -> tuple[Any, Any]:
    names = ("compat.proto.event_pb2", "summary.writer.record_writer")
    events, records = (ntb.import_extra(f"tensorboard.{name}", "tensorboard") for name in names)
    return events.Event, records.RecordWriter


@ntb.hookimpl
def before_training() -> None:
    _library()


@ntb.hookimpl
def after_epoch(folder: Path, history: Sequence[Mapping[str, float]]) -> None:
    """Append the newest epoch, or write all of them if the file's end is not known to be sound."""
    event, writer_of = _library()
    path, done = folder / EVENT_FILE, len(history) - 1
    appends = _epochs_in.pop(path, None) == done and path.exists()
    rows = history[-1:] if appends else history
    clock = time.time() - sum(row["seconds"] for row in rows)
    with path.open("ab" if appends else "wb") as file:
        writer = writer_of(file)
        if not appends:
            writer.write(event(wall_time=clock, file_version="brain.Event:2").SerializeToString())
        for row in rows:
            clock += row["seconds"]
            values = [{"tag": k, "simple_value": v} for k, v in row.items() if k != "epoch"]
            scalars = event(wall_time=clock, step=int(row["epoch"]), summary={"value": values})
            writer.write(scalars.SerializeToString())
    _epochs_in[path] = len(history)
