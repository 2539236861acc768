"""The task behind `--task PATH`."""

from collections.abc import Iterable
from pathlib import Path
from typing import Literal

import neurobench_temporal as ntb

from ..recordings import files_below
from .corpus import read_parts
from .layout import (
    SOUND_SUFFIX,
    SPIKE_SUFFIXES,
    SUFFIXES,
    TRAIN,
    find_parts,
    holds_data,
    split_name,
)
from .npz_files import read_npz
from .sounds import read_sounds
from .spikes import STEPS, read_spikes
from .ts_files import read_ts

_OPTION_IS_FOR = {
    "axes": (".npz",),
    "label_per": (".npz",),
    "time_step": (".ts",),
    "name_pattern": (SOUND_SUFFIX,),
    "steps": SPIKE_SUFFIXES,
    "duration": SPIKE_SUFFIXES,
    "time_origin": SPIKE_SUFFIXES,
}


class OwnData(ntb.ReaderTask):
    """Learn the classes, values or future of the sequences in your own files: `--task PATH`."""

    name = "own-data"
    reads = f"{', '.join(SUFFIXES)} files and folders of them; unpack an archive first"

    axes: Literal["auto", "steps-first", "channels-first", "samples-first"] = ntb.option(
        "auto", "Which of the last two axes of a .npz file's inputs comes first"
    )
    channel_order: Literal["file", "name"] = ntb.option(
        "file", "The order in which the network gets a table's channels", legacy="name"
    )
    label_per: Literal["auto", "sample", "step"] = ntb.option(
        "auto", "What each label of a .npz file belongs to"
    )
    time_step: float | None = ntb.option(
        None, "The time between the steps to which a .ts file's time stamps are resampled", gt=0
    )
    name_pattern: str = ntb.option("", "What WAV files' names say, as in {label}_{group}_{}")
    steps: int | None = ntb.option(None, f"Bins of a spike file; by default {STEPS}", gt=0)
    duration: float | None = ntb.option(
        None, "The time that those bins cover; by default up to the last spike", gt=0
    )
    time_origin: Literal["auto", "shared", "first-spike"] = ntb.option(
        "auto", "Where the bins of a spike file's samples start"
    )

    @classmethod
    def claims(cls, path: Path) -> bool:
        return holds_data(path) if path.is_dir() else path.suffix.lower() in SUFFIXES

    @classmethod
    def name_of(cls, path: Path) -> str:
        """Name the data `folder/file.suffix`, since many files are called data.csv."""
        file = find_parts(path)[TRAIN]
        base, part = split_name(file.stem)
        folder = file.parent.name
        stem = base if part and len(find_parts(path)) > 1 else file.stem
        return "/".join(dict.fromkeys(filter(None, (folder, stem)))) + file.suffix

    def sources(self, path: Path) -> Iterable[Path]:
        files = find_parts(path)
        return files_below(path) if files[TRAIN].is_dir() else files.values()

    def recordings(self, path: Path, reading: ntb.Reading) -> ntb.Recordings:
        is_one_file = reading.schema is not None and not path.is_dir()
        files = {TRAIN: path} if is_one_file else find_parts(path)
        if reading.schema and len(files) > 1:
            raise ntb.UserError(f"{path} holds several parts. Name the file of one.")
        suffix = _suffix(files[TRAIN])
        if suffix not in SUFFIXES:
            raise ntb.UserError(f"Cannot read {path}. {self.name} reads {self.reads}.")
        for key, suffixes in _OPTION_IS_FOR.items():
            is_set = getattr(self, key) != self.options.model_fields[key].default
            if is_set and suffix not in suffixes and not reading.schema:
                raise ntb.UserError(
                    f"{key} applies to {', '.join(suffixes)} files, not to {files[TRAIN]}."
                )
        try:
            if suffix in SPIKE_SUFFIXES:
                return read_spikes(files, reading, self.steps, self.duration, self.time_origin)
            return read_parts(files, reading, self._read_file)
        except OSError as error:
            raise ntb.UserError(
                f"Cannot read {error.filename or path}: {error.strerror}."
            ) from None

    def _read_file(self, path: Path, reading: ntb.Reading) -> ntb.Recordings:
        suffix = _suffix(path)
        if suffix == SOUND_SUFFIX:
            return read_sounds(path, reading, self.name_pattern)
        if suffix == ".npz":
            return read_npz(path, reading, self.axes, self.label_per)
        if suffix == ".ts":
            return read_ts(path, reading, self.time_step)
        from .tables import read_table  # Imports pandas, which most runs do not need.

        return read_table(path, reading, sorts_channels=self.channel_order == "name")


def _suffix(path: Path) -> str:
    return SOUND_SUFFIX if path.is_dir() else path.suffix.lower()


@ntb.hookimpl
def register_tasks(register: ntb.Register) -> None:
    register(OwnData)
