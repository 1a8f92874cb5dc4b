"""Quality measures: the properties of a recording that make its score less reliable."""

from typing import NamedTuple

import numpy as np

from speakerver.features.vad import Speech, compute_quantile

_LOW_BAND = slice(3, 8)  # 90 to 250 Hz: the range of the fundamental frequency, which a landline removes
_MID_BAND = slice(10, 110)  # above hum and rumble
_HIGH_BAND = slice(140, 220)  # 4,400 to 6,900 Hz, which a telephone does not carry


class QualityMeasures(NamedTuple):
    """Each measure ranges from 0 (best) to about 1 (worst)."""

    inverse_duration: float
    noise_level: float
    high_band_loss: float  # attenuation of `_HIGH_BAND`
    low_band_loss: float = 0.0  # attenuation of `_LOW_BAND`; store format 1 did not measure it


def measure_quality(speech: Speech) -> QualityMeasures:
    power = np.concatenate([segment.power for segment in speech.segments[:3]])
    levels = power[:, _MID_BAND].sum(1) + 1e-30
    range_db = 10 * np.log10(compute_quantile(levels, 0.95) / compute_quantile(levels, 0.05))
    power_ratios = np.array([power[:, _HIGH_BAND].sum(), power[:, _LOW_BAND].sum()]) / levels.sum()
    high_band_db, low_band_db = 10 * np.log10(power_ratios + 1e-12)
    degradations = np.clip([(35 - range_db) / 20, (-40 - high_band_db) / 10, (-12 - low_band_db) / 15], 0, 1)
    return QualityMeasures(compute_inverse_duration(speech.seconds), *degradations.tolist())


def compute_inverse_duration(seconds: float) -> float:
    return 1 / (seconds + 0.7)
