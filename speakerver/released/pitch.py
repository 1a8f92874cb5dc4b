"""Pitch estimation, for the pitch penalty of model format 2."""

import functools

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.features.spectrum import BIN_FREQUENCIES
from speakerver.features.vad import Speech

_PITCHES = np.geomspace(70, 420, 120)
_HARMONIC_BAND = slice(2, 52)  # up to 1,600 Hz


@functools.cache
def _create_pitch_filters() -> tuple[FloatArray, FloatArray]:
    """Return a smoothing matrix that estimates the spectral envelope, and a comb filter for each of `_PITCHES`."""
    frequencies = BIN_FREQUENCIES[_HARMONIC_BAND, None]
    smoothing = np.exp(-(((frequencies - frequencies.T) / 120) ** 2) / 2)
    combs = np.cos(2 * np.pi * frequencies / _PITCHES) * (frequencies > _PITCHES / 2)
    return (smoothing / smoothing.sum(0)).astype(np.float32), combs.astype(np.float32)


def estimate_median_pitch(speech: Speech) -> float:
    """Return the median pitch in Hz of the high-energy voiced frames of `speech`.

    The spectral envelope is removed first, which makes the estimate robust to a telephone channel.
    """
    smoothing, combs = _create_pitch_filters()
    power = np.concatenate([segment.power[:, _HARMONIC_BAND] for segment in speech.segments[:3]])
    roots = np.sqrt(np.sqrt(power[np.argsort(-power.sum(1))[: len(power) // 2 + 1 : 2]]))
    envelope = roots @ smoothing
    comb_scores = (roots - envelope) / (envelope + 0.15 * envelope.max(1, keepdims=True) + np.float32(1e-30)) @ combs
    voiced_indices = np.argsort(-comb_scores.max(1))[: 1 + 2 * len(comb_scores) // 3]
    return float(_PITCHES[np.sort(comb_scores[voiced_indices].argmax(1))[len(voiced_indices) // 2]])
