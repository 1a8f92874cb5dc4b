"""`find_speech_segments` and `compute_frame_features`."""

import numpy as np
import pytest
import soundfile

import speakerver
from speakerver import pipeline
from speakerver.audio import excerpts
from speakerver.audio.clip import Clip
from speakerver.audio.waveform import DecodeOptions
from speakerver.models.model import Model

RATE = 16_000


@pytest.fixture(scope="module")
def speech(demo_directory):
    return np.pad(DecodeOptions().load(demo_directory / "test/synthetic-bass/00.flac"), RATE // 2)


def test_segment_times_refer_to_the_original_recording(speech, tmp_path):
    expected = np.array(speakerver.find_speech_segments(speech, sample_rate=RATE))
    assert 0.4 < expected[0, 0] < 0.9 and 0.4 < len(speech) / RATE - expected[-1, 1] < 0.9
    beep = 0.5 * np.sin(2 * np.pi * 1000 * np.arange(RATE) / RATE)
    soundfile.write(file := tmp_path / "call.wav", np.concatenate([np.zeros(2 * RATE), beep, speech]), RATE)
    for audio in (file, Clip(file, 1.0)):
        np.testing.assert_allclose(speakerver.find_speech_segments(audio), expected + 3, atol=0.03)
        times = speakerver.compute_frame_features(audio).times[:, None] - 3
        assert ((times > expected[:, 0] - 0.03) & (times < expected[:, 1] + 0.03)).any(1).all()


def test_long_recording_keeps_all_segments(speech, monkeypatch):
    monkeypatch.setattr(excerpts, "MAX_BUFFERED_SAMPLES", 10 * RATE)
    turn = np.pad(speech, (0, 5 * RATE - len(speech)))
    expected = np.array(speakerver.find_speech_segments(turn, sample_rate=RATE))
    segments = speakerver.find_speech_segments(np.tile(turn, 40), sample_rate=RATE)
    np.testing.assert_allclose(segments, np.concatenate([expected + 5 * index for index in range(40)]), atol=0.03)


def test_frame_features_are_those_of_the_pipeline(speech):
    features, model = speakerver.compute_frame_features(speech, sample_rate=RATE), Model.load("small")
    (segment,) = pipeline.analyze_waveform(model, DecodeOptions(RATE).load(speech)).speech.segments
    np.testing.assert_array_equal(features.embedding, model.front_end.extract(segment)[:, :128])
    assert features.sound.shape == (len(features.times), 256)
    assert features.log_mel.shape == (len(features.log_mel_times), 64)
    assert np.median(np.diff(features.times)) == pytest.approx(0.04)


def test_recording_without_speech_gives_empty_results():
    noise = np.random.default_rng(0).normal(size=2 * RATE)
    assert speakerver.find_speech_segments(noise, sample_rate=RATE) == []
    assert speakerver.compute_frame_features(noise, sample_rate=RATE).embedding.shape == (0, 128)
