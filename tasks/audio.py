"""Reading speech."""

from pathlib import Path

import torch
from torch import Tensor

import neurobench_temporal as ntb

RATE = 16_000


def read_speech(path: Path, span: tuple[int, int] | None = None) -> Tensor:
    """Return the samples, from −1 to 1, of a WAV or NIST SPHERE file."""
    start, stop = span or (0, None)
    soundfile = ntb.import_extra("soundfile", "audio")
    samples, rate = soundfile.read(path, start=start, stop=stop, dtype="float32", always_2d=True)
    if (rate, samples.shape[1]) != (RATE, 1) or not len(samples):
        raise ValueError(
            f"expected one channel at {RATE:,} Hz, found {samples.shape[1]} at {rate:,} Hz "
            f"with {len(samples):,} samples"
        )
    return torch.from_numpy(samples[:, 0])
