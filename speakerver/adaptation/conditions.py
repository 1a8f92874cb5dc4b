"""Simulated recording conditions for calibration trials."""

from collections.abc import Sequence

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.audio import SAMPLE_RATE
from speakerver.audio.augment import simulate_channel
from speakerver.calibration.trials import AS_RECORDED
from speakerver.features import vad
from speakerver.features.vad import Speech

CROP_SECONDS = {"0.25 s": 0.25, "0.5 s": 0.5, "1 s": 1.0}
SHORT_ENROLLMENT, JOINED, NOISY, TELEPHONE = "3 s in all", "joined", "noisy room", "telephone"

_JOINED_SEGMENTS = 4


def simulate_condition(recordings: Sequence[Speech], condition: str) -> Sequence[Speech]:
    """Return the VAD output for one speaker's `recordings` after simulating `condition`."""
    if condition == AS_RECORDED:
        return recordings
    segments = [segment.samples for speech in recordings for segment in speech.segments]
    rng = np.random.default_rng(len(segments[0]))
    if condition in CROP_SECONDS:
        waveforms = [_crop_randomly(samples, CROP_SECONDS[condition], rng) for samples in segments]
    elif condition == SHORT_ENROLLMENT:
        waveforms = [np.concatenate(segments)[: 3 * SAMPLE_RATE]]
    elif condition == JOINED:
        starts = range(0, len(segments), _JOINED_SEGMENTS)
        waveforms = [np.concatenate(segments[start : start + _JOINED_SEGMENTS]) for start in starts]
    else:
        effects = {NOISY: "room noise", TELEPHONE: "telephone"}[condition]
        waveforms = [simulate_channel(samples, effects, rng) for samples in segments]
    return list(map(vad.detect_speech, waveforms))


def _crop_randomly(samples: FloatArray, seconds: float, rng: np.random.Generator) -> FloatArray:
    size = round(seconds * SAMPLE_RATE)
    return samples[rng.integers(max(len(samples) - size, 1)) :][:size]
