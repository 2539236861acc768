import itertools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from torch.nn import functional

import neurobench_temporal as ntb

from .audio import RATE, read_speech
from .recordings import Recording, Recordings, files_in, reading, size_caveat

UNKNOWN, SILENCE = 0, 1
COMMANDS = ("yes", "no", "up", "down", "left", "right", "on", "off", "stop", "go")
CLIPS, BANDS = 105_829, 40
_CLASS_OF = {word: number for number, word in enumerate(COMMANDS, start=2)}
_NOISE = "_background_noise_"
_RANGE_DB = 80


class SpeechCommands(ntb.DatasetTask):
    """Tell ten spoken commands, other words and silence apart, from mel spectra."""

    name = "gsc"
    citation = "Warden, Speech Commands, arXiv 1804.03209"
    fixed_splits = True
    files = (
        ntb.DataFile(
            "gsc/speech_commands_v0.02.tar.gz",
            "http://download.tensorflow.org/data/speech_commands_v0.02.tar.gz",
            "af14739ee7dc311471de98f5f9d2c9191b18aedfe957f4a6ff791c709868ff58",
            unpacks_to="gsc/SpeechCommands/speech_commands_v0.02",
        ),
    )
    fetched_by_name = True
    classes = len(COMMANDS) + 2
    methods: ClassVar[Mapping[str, str]] = {"architecture": "bn-mlp"}
    training: ClassVar[Mapping[str, Any]] = {
        "epochs": 200,
        "batch_size": 128,
        "lr": 1e-2,
        "schedule": "cosine",
        "hidden": (512,) * 6,
    }

    steps: int = ntb.option(101, "Spectra in a second", gt=1, le=101)

    def datasets(self, data_dir: Path) -> ntb.Datasets:
        soundfile = ntb.import_extra("soundfile", "audio")
        hop = RATE // (self.steps - 1)
        spectra = ntb.import_extra("torchaudio.transforms", "audio").MelSpectrogram(
            RATE,
            n_fft=3 * hop,
            hop_length=hop,
            f_min=40,
            f_max=4_000,
            n_mels=BANDS,
            power=1,
            pad_mode="constant",
            norm="slaney",
            mel_scale="slaney",
        )

        def read(clip: Recording) -> tuple[Any, int]:
            levels = 10 * spectra(read_speech(clip.path, clip.span)[:RATE]).clamp(1e-10).log10()
            levels = (levels - levels.max()).clamp(-_RANGE_DB)
            levels = functional.pad(levels, (0, self.steps - levels.shape[1])).T
            return (levels - levels.mean()) / levels.std().clamp(1e-6), clip.label

        folder = self.files[0].fetch(data_dir)
        paths = files_in(folder, "*/*.wav")
        lists = [folder / "validation_list.txt", folder / "testing_list.txt"]
        train: list[Recording] = []
        valid: list[Recording] = []
        test: list[Recording] = []
        part_of: dict[str, list[Recording]] = {}
        for listing, part in zip(lists, (valid, test), strict=True):
            with reading(listing):
                part_of |= dict.fromkeys(listing.read_text("utf-8-sig").split(), part)
        noise = []
        for path in paths:
            if (word := path.parent.name) == _NOISE:
                with reading(path):
                    ends = range(RATE, soundfile.info(path).frames + 1, RATE)
                noise.append([Recording(path, SILENCE, (end - RATE, end)) for end in ends])
            else:
                clip = Recording(path, _CLASS_OF.get(word, UNKNOWN))
                part_of.get(f"{word}/{path.name}", train).append(clip)
        # Take silence from each noise file in turn, and no more than one class's average share.
        seconds = filter(None, itertools.chain(*itertools.zip_longest(*noise)))
        train += itertools.islice(seconds, max(1, len(train) // self.classes))
        return ntb.Datasets(
            Recordings(train, read),
            Recordings(test, read),
            valid=Recordings(valid, read),
            sources=paths + lists,
            caveat=size_caveat(len(paths) - len(noise), CLIPS),
        )


@ntb.hookimpl
def register_tasks(register: ntb.Register) -> None:
    register(SpeechCommands)
