"""Duplicate detection for whole recordings, by a fixed-size fingerprint.

Enrollment and evaluation use it to find a file that is given twice. It does not detect an excerpt or a copy played
through a loudspeaker, so the replay check uses landmarks, except for recordings enrolled in store format 1.
"""

from collections.abc import Sequence

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.features.vad import Speech

_SLICE_COUNT = 24
_FREQUENCY_BINS = slice(4, 100)  # 125 to 3,100 Hz, which survives every codec
_MAX_MEAN_DIFFERENCE_DB = 1.0
_MAX_LOG_DURATION_DIFFERENCE = 0.15
FINGERPRINT_SIZE = 4 * _SLICE_COUNT + 1


def compute_fingerprint(speech: Speech) -> FloatArray:
    """Return a 4 × 24 spectrogram of `speech` in dB, flattened, and its log duration.

    It is nearly invariant to gain and re-encoding, and too coarse to reconstruct words from.
    """
    power = np.concatenate([segment.power[:, _FREQUENCY_BINS] for segment in speech.segments[:3]])
    band_power = power.reshape(len(power), 4, -1).sum(2, dtype=np.float64)
    # Slices hold equal cumulative amplitude, so that added or removed silence does not move their boundaries.
    cumulative_amplitude = np.cumsum(np.sqrt(band_power.sum(1)))
    edges = np.linspace(0, cumulative_amplitude[-1], _SLICE_COUNT + 1)
    slice_power = np.array([np.diff(np.interp(edges, cumulative_amplitude, np.cumsum(band))) for band in band_power.T])
    return np.append(10 * np.log10(slice_power / slice_power.mean() + 3e-3), np.log(speech.seconds)).astype(np.float32)


def is_duplicate(candidate: FloatArray, references: Sequence[FloatArray]) -> bool:
    """Return whether the fingerprint `candidate` matches any of `references` in spectrogram and duration."""
    differences = np.abs(np.reshape(references, (-1, FINGERPRINT_SIZE)) - candidate)
    return bool(
        np.any(
            (differences[:, :-1].mean(1) < _MAX_MEAN_DIFFERENCE_DB)
            & (differences[:, -1] < _MAX_LOG_DURATION_DIFFERENCE)
        )
    )
