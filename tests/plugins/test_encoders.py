"""What each built-in encoder computes."""

import math

import pytest
import torch

import neurobench_temporal as ntb
from ntb_plugins.encoders.delta import DeltaEncoder
from ntb_plugins.encoders.latency import LatencyEncoder
from ntb_plugins.encoders.log_mel import LogMelEncoder
from ntb_plugins.encoders.rate import RateEncoder

MONO, SOUND = ntb.InputSpec(1), ntb.InputSpec(1, sample_rate=8000)


def encoded(encoder, training, values):
    """The output [T, features] for one channel of values."""
    encoder.fit([torch.tensor(training)[:, None]])
    return encoder(torch.tensor(values)[:, None, None], None)[0][:, 0]


def test_delta_follows_the_signal_one_stride_at_a_time():
    # The training signal has the mean 10 and changes by 2, so the stride is 1.
    spikes = encoded(DeltaEncoder(MONO), [8.0, 10, 12], [10.5, 11.2, 13.5, 13.5, 12.5, 11.9])
    assert spikes.T.tolist() == [[0, 1, 1, 1, 0, 0], [0, 0, 0, 0, 0, 1]]


def test_rate_is_proportional_to_the_place_in_the_training_range():
    spikes = encoded(RateEncoder(MONO, ticks=8), [2.0, 6], [1.0, 2, 3, 4, 6, 9])
    assert spikes.view(6, 8).sum(1).tolist() == [0, 0, 2, 4, 8, 8]


def test_latency_is_shorter_for_larger_values():
    spikes = encoded(LatencyEncoder(MONO, ticks=4), [2.0, 6], [9.0, 5, 3, 2])
    assert spikes.view(4, 4).tolist() == [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 1], [0, 0, 0, 0]]


def test_one_outlier_does_not_flatten_the_range():
    spikes = encoded(RateEncoder(MONO, ticks=100), [0.0, 1.0] * 5000 + [50.0], [1.0])
    assert spikes.sum() > 30


@pytest.mark.parametrize("kind", [DeltaEncoder, RateEncoder, LatencyEncoder])
def test_a_constant_channel_stays_silent(kind):
    assert not encoded(kind(MONO), [0.1] * 7, [0.1] * 3).any()


def test_log_mel_puts_a_tone_in_its_band():
    encoder = LogMelEncoder(SOUND)
    tone = torch.sin(2 * math.pi * 1000 * torch.arange(801) / 8000)
    bands = encoder(tone[:, None, None], None)[0][:, 0]
    assert bands.shape == (11, 40)
    # 1,000 Hz is 1,000 mel and 4,000 Hz is 2,146, so the tone is at the 19th of 41 corners.
    assert bands[-1].argmax() == 18
    # The triangles add up to 1, so the bands hold half the spectrum: 256 / 2 × the power 1/2.
    assert bands[-1].exp().sum().item() == pytest.approx(64, rel=1e-3)


@pytest.mark.parametrize(
    ("spec", "options", "message"),
    [
        (MONO, {}, "needs a sample rate"),
        (SOUND, {"sample_rate": 16000}, "The data have 8000 Hz"),
        (SOUND, {"bands": 200}, "too short to fill 200 mel bands"),
        (SOUND, {"hop_ms": 30}, "hop ≤ frame"),
    ],
)
def test_log_mel_refuses_settings_that_do_not_fit_the_sound(spec, options, message):
    with pytest.raises(ntb.UserError, match=message):
        LogMelEncoder(spec, **options)


def test_a_picture_stays_one_where_the_encoder_keeps_its_pixels():
    spec = ntb.InputSpec(12, (3, 2, 2), 8000)
    frames = [kind(spec).out_frame for kind in (DeltaEncoder, RateEncoder, LogMelEncoder)]
    assert frames == [(6, 2, 2), (3, 2, 2), None]
