import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

import neurobench_temporal as ntb

from .audio import RATE, read_speech
from .recordings import Recording, Recordings, files_below, reading, size_caveat

_PHONE_NAMES = (
    "aa ae ah ao aw ax ax-h axr ay b bcl ch d dcl dh dx eh el em en eng er ey f g gcl hh hv ih ix "
    "iy jh k kcl l m n ng nx ow oy p pcl q r s sh t tcl th uh uw ux v w y z zh h# pau epi"
)
PHONES = _PHONE_NAMES.split()
UTTERANCES = 5_040
WINDOW, HOP, FFT, FILTERS, COEFFICIENTS = 400, 160, 512, 26, 12
_CLASS_OF = {phone: min(n, PHONES.index("h#")) for n, phone in enumerate(PHONES)}
_FIRST_LABEL_SAMPLE = 256
_TRANSCRIPTS = "[Dd][Rr][1-8]/*/[Ss][IiXx]*.[Pp][Hh][Nn]"
_TINY = 1e-16


def cepstral_features(signal: Tensor) -> Tensor:
    """Return [frames, 39]: 12 cepstral coefficients, the log energy, and their two derivatives."""
    functional = ntb.import_extra("torchaudio.functional", "audio")
    if len(signal) < WINDOW + HOP:
        raise ValueError(f"it has only {len(signal)} samples")
    power = torch.fft.rfft(signal.unfold(0, WINDOW, HOP), FFT).abs().square() / FFT
    filters = functional.melscale_fbanks(FFT // 2 + 1, 0, RATE / 2, FILTERS, RATE)
    cosines = functional.create_dct(COEFFICIENTS, FILTERS, "ortho")
    cepstra = (power @ filters).clamp(_TINY).log() @ cosines
    # No lifter is applied: it would only scale each coefficient, and standardising undoes that.
    cepstra = (cepstra - cepstra.mean(0)) / (0.5 * cepstra.std(0, correction=0).clamp(1e-6))
    static = torch.cat([cepstra, power.sum(1, keepdim=True).clamp(_TINY).log()], 1)
    (first,) = torch.gradient(static, dim=0)
    (second,) = torch.gradient(first, dim=0)
    return torch.cat([static, first, second], 1)


def frame_labels(transcript: str, frames: int) -> NDArray[np.int64]:
    """Return the phone class of each frame i, at 16 + 10 i ms. Short phones still get a frame."""
    ends, classes = [], []
    for number, line in enumerate(transcript.lower().splitlines(), start=1):
        match line.split():
            case [_, end, phone] if end.isdigit() and phone in _CLASS_OF:
                ends.append(int(end))
                classes.append(_CLASS_OF[phone])
            case [_, *_]:
                raise ValueError(f"line {number} is {line!r}; expected a start, an end and a phone")
    if not ends:
        raise ValueError("it names no phone")
    count = np.arange(frames)
    heard = np.searchsorted(ends[:-1], _FIRST_LABEL_SAMPLE + HOP * count, side="right")
    return np.array(classes)[np.minimum.accumulate(heard - count) + count]


class Timit(ntb.DatasetTask):
    """Name the phone in each 10 ms of read speech. The corpus is licensed, so you supply it.

    Sizes count utterances.
    """

    name = "timit"
    citation = "Garofolo et al., TIMIT, Linguistic Data Consortium 1993"
    fixed_splits = True
    files = (ntb.DataFile("timit", "https://catalog.ldc.upenn.edu/LDC93S1", manual=True),)
    fetched_by_name = True
    per_step = True
    classes = len(PHONES)
    methods: ClassVar[Mapping[str, str]] = {"architecture": "bn-mlp"}
    training: ClassVar[Mapping[str, Any]] = {
        "epochs": 200,
        "batch_size": 256,
        "lr": 5e-4,
        "hidden": (1024,) * 5,
    }

    steps: int = ntb.option(100, "Frames in a piece of an utterance", gt=0, le=10_000)

    def datasets(self, data_dir: Path) -> ntb.Datasets:
        for module in ("soundfile", "torchaudio"):
            ntb.import_extra(module, "audio")
        folder = self.files[0].fetch(data_dir)
        # Copies differ in letter case. All speakers read the SA sentences, which are left out.
        paths = [path for path in files_below(folder) if path.match(_TRANSCRIPTS)]
        train, test = (
            [path for path in paths if path.parts[-4].upper() == part] for part in ("TRAIN", "TEST")
        )
        if not train:
            raise ntb.UserError(f"{folder} holds no files like TRAIN/DR1/FCJF0/SI648.PHN.")
        speakers = sorted({path.parent for path in train})
        shuffled = np.random.default_rng(self.data_seed).permutation(len(speakers))
        by_region = sorted((speakers[n] for n in shuffled), key=lambda speaker: speaker.parent)
        valid = [path for path in train if path.parent in by_region[::10]]
        test = test or [path for path in train if path.parent in by_region[1::10]]
        train = sorted(set(train) - {*valid, *test})

        def read(utterance: Recording) -> tuple[Tensor, Any]:
            features = cepstral_features(read_speech(utterance.path))
            with reading(utterance.label):
                return features, frame_labels(utterance.label.read_text("utf-8-sig"), len(features))

        def utterances(part: list[Path]) -> Recordings:
            return Recordings([Recording(_audio_file(path), path) for path in part], read)

        return ntb.Datasets(
            utterances(train),
            utterances(test),
            valid=utterances(valid),
            sources=[*paths, *map(_audio_file, paths)],
            caveat=size_caveat(len(paths), UTTERANCES),
        )

    def load(self, data_dir: Path) -> ntb.Data:
        whole = super().load(data_dir)
        train = self._pieces(whole.train, overlap=True)
        valid, test = (self._pieces(split, overlap=False) for split in (whole.valid, whole.test))
        low, high = torch.cat([features for features, _ in train]).aminmax(dim=0)

        def split(pieces: list[tuple[Tensor, Tensor]]) -> ntb.TensorSplit:
            inputs = [(features - low) / (high - low).clamp(1e-6) for features, _ in pieces]
            lengths = torch.tensor([len(features) for features in inputs])
            return ntb.TensorSplit(
                pad_sequence(inputs, batch_first=True),
                pad_sequence([labels for _, labels in pieces], batch_first=True),
                None if (lengths == lengths[0]).all() else lengths,
            )

        return dataclasses.replace(
            whole,
            train=split(train),
            valid=split(valid),
            test=split(test),
            steps=min(self.steps, whole.steps),
        )

    def _pieces(self, utterances: ntb.Split, overlap: bool) -> list[tuple[Tensor, Tensor]]:
        """Cut utterances into pieces. With `overlap`, the last starts early to have full length."""
        pieces = []
        for features, labels, _ in utterances.batches(1):
            for start in range(0, len(features), self.steps):
                first = max(0, min(start, len(features) - self.steps)) if overlap else start
                steps = slice(first, first + self.steps)
                pieces.append((features[steps, 0], labels[steps, 0]))
        return pieces


def _audio_file(transcript: Path) -> Path:
    return transcript.with_suffix(".WAV" if transcript.suffix.isupper() else ".wav")


@ntb.hookimpl
def register_tasks(register: ntb.Register) -> None:
    register(Timit)
