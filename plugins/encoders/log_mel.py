import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import neurobench_temporal as ntb

from .statistics import Statistics

_FLOOR = 1e-6
"""Added to a band's power before the logarithm: 60 dB under the variance of a scaled signal."""
_LONGEST_FRAME = 1 << 16


class LogMelEncoder(ntb.Encoder):
    """The logarithm of a sound's power in mel bands, with one step for each hop.

    A frame ends at the sample that starts its hop, so it holds no later sound, and silence stands
    before the first. Each band is scaled to mean 0 and deviation 1 over the training samples.
    """

    name = "log-mel"
    streams = True

    bands: int = ntb.option(40, "Mel bands, from 0 Hz to half the sample rate", gt=0, le=1024)
    frame_ms: float = ntb.option(25.0, "Length of a frame's Hann window", gt=0, le=1e9)
    hop_ms: float = ntb.option(10.0, "Time from one frame to the next", gt=0, le=1e9)
    sample_rate: float | None = ntb.option(None, "In Hz, for data that state none", gt=0, le=1e9)

    window: Tensor
    filters: Tensor
    mean: Tensor
    deviation: Tensor

    def build(self) -> None:
        rate = self._rate()
        self.hop, length = (round(rate * ms / 1000) for ms in (self.hop_ms, self.frame_ms))
        if not 1 <= self.hop <= length <= _LONGEST_FRAME:
            raise ntb.UserError(
                f"At {rate:g} Hz, log-mel's hop has {self.hop:,} samples and its frame {length:,}. "
                f"Set hop_ms and frame_ms so that 1 ≤ hop ≤ frame ≤ {_LONGEST_FRAME:,}."
            )
        self.points = 1 << (length - 1).bit_length()
        filters = mel_filters(self.bands, self.points, rate)
        if not filters.any(0).all():
            raise ntb.UserError(
                f"A frame of {length:,} samples is too short to fill {self.bands} mel bands. "
                "Lower bands or raise frame_ms."
            )
        window = torch.hann_window(length)
        self.out_features = self.spec.channels * self.bands
        self.out_frame, self.state_size = None, self.spec.channels * length
        self.register_buffer("window", window / window.norm(), persistent=False)
        self.register_buffer("filters", filters, persistent=False)
        self.register_buffer("mean", torch.zeros(self.out_features))
        self.register_buffer("deviation", torch.ones(self.out_features))

    def _rate(self) -> float:
        stated = self.spec.sample_rate
        if stated and self.sample_rate not in (None, stated):
            raise ntb.UserError(
                f"The data have {stated:g} Hz, and log-mel.sample_rate is {self.sample_rate:g}. "
                "Leave that option out."
            )
        if not (rate := stated or self.sample_rate):
            raise ntb.Incompatible(
                "log-mel needs a sample rate, and these data state none. "
                "Give it in Hz, as in --set log-mel.sample_rate=16000."
            )
        return rate

    def fit(self, sequences: Sequence[Tensor]) -> None:
        bands = Statistics.of(self.log_power(x[:, None], None)[0][:, 0] for x in sequences)
        self.mean[:], self.deviation[:] = bands.mean, bands.deviation.where(bands.deviation > 0, 1)

    def out_steps(self, steps: Any) -> Any:
        return (steps + self.hop - 1) // self.hop

    def forward(self, x: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        bands, state = self.log_power(x, state)
        return (bands - self.mean) / self.deviation, state

    def log_power(self, x: Tensor, held: Tensor | None) -> tuple[Tensor, Tensor]:
        """The bands [T', B, out_features], and the samples [B, channels, n] of the next frame."""
        length, sound = len(self.window), x.permute(1, 2, 0)
        held = sound.new_zeros(*sound.shape[:2], length - 1) if held is None else held
        sound = torch.cat([held, sound], -1)
        if sound.shape[-1] < length:
            return x.new_zeros(0, x.shape[1], self.out_features), sound
        spectrum = torch.fft.rfft(sound.unfold(-1, length, self.hop) * self.window, self.points)
        power = (spectrum.real.square() + spectrum.imag.square()) @ self.filters
        bands = (power + _FLOOR).log().permute(2, 0, 1, 3).flatten(2)
        return bands, sound[..., len(bands) * self.hop :]

    def operations(self, rate: float) -> ntb.Operations:
        """The window, a real radix-2 FFT, the squares and the filters' non-zero weights."""
        # Half of a complex FFT's (n/2) log₂ n butterflies, each of 4 products and 2 more sums.
        butterflies = self.points * math.log2(self.points) / 4
        macs = len(self.window) + 4 * butterflies + 2 * len(self.filters)
        macs += int(self.filters.count_nonzero())
        return ntb.Operations(self.spec.channels * macs, self.spec.channels * 2 * butterflies)


def mel_filters(bands: int, points: int, rate: float) -> Tensor:
    """Triangles [points / 2 + 1, bands] of height 1, evenly spaced on the HTK mel scale."""
    top = math.log1p(rate / 2 / 700)
    corners = 700 * torch.linspace(0, top, bands + 2, dtype=torch.float64).expm1()
    hertz = torch.fft.rfftfreq(points, 1 / rate, dtype=torch.float64)[:, None]
    rising = (hertz - corners[:-2]) / (corners[1:-1] - corners[:-2])
    falling = (corners[2:] - hertz) / (corners[2:] - corners[1:-1])
    triangles = rising.minimum(falling)
    return triangles.where(triangles > 1e-9, 0).float()


@ntb.hookimpl
def register_encoders(register: ntb.Register) -> None:
    register(LogMelEncoder)
