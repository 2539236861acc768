"""The task behind `--task PATH`."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal

import neurobench_temporal as ntb

from .classes import Indices
from .corpus import Corpus, SeriesCorpus, SpikeCorpus
from .layout import (
    PARTS,
    SPIKE_SUFFIXES,
    SUFFIXES,
    TABLE_SUFFIXES,
    TRAIN,
    data_files,
    find_parts,
    split_name,
)
from .splits import SequenceSplit, assign

UPDATES = 600
FEWEST_EPOCHS, MOST_EPOCHS = 20, 500
BATCHES_PER_EPOCH = 32
SMALLEST_BATCH, LARGEST_BATCH = 16, 256
SPIKE_STEPS = 100
_OPTION_IS_FOR = {
    "label_column": TABLE_SUFFIXES,
    "axes": (".npz",),
    "steps": SPIKE_SUFFIXES,
    "duration": SPIKE_SUFFIXES,
}


class OwnData(ntb.PathTask):
    """Name the class of each sequence in your own files: `--task PATH`."""

    name = "own-data"
    reads = f"{', '.join(SUFFIXES)} files and folders of them; unpack an archive first"
    training: ClassVar[Mapping[str, Any]] = {
        "lr": 0.03,
        "schedule": "cosine",
        "grad_clip": 1.0,
        "hidden": (128, 128),
        "readout": "mean",
    }

    train_size: int | None = ntb.option(None, "Training samples; by default all", gt=0)
    valid_size: int | None = ntb.option(
        None, "Validation samples; by default their file's, or a fifth of the rest", gt=0
    )
    test_size: int | None = ntb.option(
        None, "Test samples; by default their file's, or a fifth of all", gt=0
    )
    data_seed: int = ntb.option(0, "Seed of the split, which the run's seed leaves alone", ge=0)
    label_column: str = ntb.option("", "Of a table: first, last, a name, or a number from 1")
    axes: Literal["auto", "steps-first", "channels-first"] = ntb.option(
        "auto", "The order of a sample's two axes in a .npz file"
    )
    steps: int | None = ntb.option(None, f"Bins of a spike file; by default {SPIKE_STEPS}", gt=0)
    duration: float | None = ntb.option(
        None, "The time that those bins cover; by default up to the last training spike", gt=0
    )

    @classmethod
    def claims(cls, path: Path) -> bool:
        return bool(data_files(path)) if path.is_dir() else path.suffix.lower() in SUFFIXES

    @classmethod
    def name_of(cls, path: Path) -> str:
        """Name the data `folder/file.suffix`, since many files are called data.csv."""
        file = find_parts(path)[TRAIN]
        base, part = split_name(file.stem)
        folder = file.parent.name
        stem = base if part and len(find_parts(path)) > 1 else file.stem
        return "/".join(dict.fromkeys(filter(None, (folder, stem)))) + file.suffix

    def training_for_data(self) -> Mapping[str, Any]:
        count = len(self._members(self._corpus())[TRAIN])
        wanted = min(max(count // BATCHES_PER_EPOCH, SMALLEST_BATCH), LARGEST_BATCH)
        batches = math.ceil(count / wanted)
        return {
            # Batches of equal size: a last batch of one or two samples would upset a batch norm.
            "batch_size": math.ceil(count / batches),
            "epochs": min(max(math.ceil(UPDATES / batches), FEWEST_EPOCHS), MOST_EPOCHS),
        }

    def load(self, data_dir: Path) -> ntb.Data:
        corpus = self._corpus()
        members = self._members(corpus)
        inputs = corpus.inputs(members[TRAIN])
        train, valid, test = (SequenceSplit(inputs.of, members[p], corpus.targets) for p in PARTS)
        names = corpus.class_names
        shape = inputs.features, len(names), inputs.steps
        return ntb.Data(train, valid, test, *shape, scaling=inputs.scaling, class_names=names)

    def _corpus(self) -> Corpus:
        if not self.path:
            raise ntb.UserError(f"{self.name} reads your own data: name them with --task PATH.")
        files = find_parts(Path(self.path))
        suffix = files[TRAIN].suffix.lower()
        if suffix not in SUFFIXES:
            raise ntb.UserError(f"Cannot read {self.path}. {self.name} reads {self.reads}.")
        for key, suffixes in _OPTION_IS_FOR.items():
            if (
                suffix not in suffixes
                and getattr(self, key) != self.options.model_fields[key].default
            ):
                raise ntb.UserError(
                    f"{key} applies to {', '.join(suffixes)} files, not to {files[TRAIN]}."
                )
        if suffix in SPIKE_SUFFIXES:
            return SpikeCorpus(files, self.steps or SPIKE_STEPS, self.duration)
        return SeriesCorpus(files, self.label_column, self.axes)

    def _members(self, corpus: Corpus) -> dict[str, Indices]:
        sizes = {part: getattr(self, f"{part}_size") for part in PARTS}
        try:
            return assign(corpus.parts, corpus.targets, sizes, self.data_seed)
        except ntb.UserError as error:
            raise ntb.UserError(f"{self.path}: {error}") from None


@ntb.hookimpl
def register_tasks(register: ntb.Register) -> None:
    register(OwnData)
