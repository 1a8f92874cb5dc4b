import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from speakerver.audio import SAMPLE_RATE
from speakerver.features.vad import Segment, Speech
from speakerver.released.pitch import estimate_median_pitch


def synthesize_vowel(pitch, min_frequency=0):
    """Return the harmonics of `pitch` from `min_frequency` Hz up, shaped by one formant."""
    partials = pitch * np.arange(1, 3400 // pitch)[:, None]
    gains = (partials >= min_frequency) / (1 + ((partials - 700) / 400) ** 2)
    return (gains * np.sin(2 * np.pi * partials * np.arange(8000) / SAMPLE_RATE)).sum(0).astype(np.float32)


@given(st.floats(85, 380), st.sampled_from([0, 300]))
def test_pitch_estimate_is_accurate_with_and_without_fundamental(pitch, min_frequency):
    assert estimate_median_pitch(Speech((Segment(synthesize_vowel(pitch, min_frequency)),))) == pytest.approx(
        pitch, rel=0.03
    )
