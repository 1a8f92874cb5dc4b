"""Tests of the `paper` model's front end."""

import numpy as np

from speakerver.audio.augment import draw_microphone_response
from speakerver.audio.waveform import DecodeOptions
from speakerver.encoders.continuants import Continuants
from speakerver.features import vad
from speakerver.models.model import Model


def test_channel_compensation_removes_most_of_microphone_response(demo_directory):
    front_end = Model.load("paper").front_end
    uncompensated = Continuants({name: array for name, array in front_end.arrays.items() if name != "anchors"})
    plain = vad.detect_speech(DecodeOptions().load(min(demo_directory.glob("test/*/00.flac")))).segments[0]
    size = len(plain.samples)
    for seed in range(5):
        gains = draw_microphone_response(size, 4, np.random.default_rng(seed))
        filtered = vad.Segment(np.fft.irfft(np.fft.rfft(plain.samples) * gains, size).astype(np.float32))
        compensated_shift, uncompensated_shift = (
            np.linalg.norm(extractor.extract(filtered).mean(0) - extractor.extract(plain).mean(0))
            for extractor in (front_end, uncompensated)
        )
        assert compensated_shift < 0.45 * uncompensated_shift
