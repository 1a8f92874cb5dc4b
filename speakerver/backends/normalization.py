"""Score normalization: calibration features that make MLP scores comparable across speakers and conditions."""

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.backends.probe import Probe
from speakerver.backends.speakers import SpeakerBatch
from speakerver.features.quality import QualityMeasures, compute_inverse_duration
from speakerver.models.model import Model

# The calibration is fitted on enrollments of at least 2 s, and must not extrapolate to shorter ones.
_MAX_INVERSE_DURATION = compute_inverse_duration(2.0)


def compute_normalization_features(model: Model, speakers: SpeakerBatch, probe: Probe) -> dict[str, FloatArray | float]:
    """Return the cosine, AS-norm and pseudo-impostor scores that `model` supports, by feature name."""
    names = (f"pseudo_impostor_mlp_{name}" for name in model.config.score_names)
    features: dict[str, FloatArray | float] = dict(zip(names, speakers.pseudo_impostor_scores.T, strict=True))
    if any(group.class_count for group in model.config.groups):
        features["text_dependence"] = speakers.text_dependence
    if (table := speakers.front_end_table) and probe.front_end_embedding is not None:
        features["pseudo_impostor_cosine"] = table.pseudo_impostor @ probe.front_end_embedding
        if speakers.cohort_statistics and probe.cohort_statistics:
            cosines = table.augmented @ probe.front_end_embedding
            statistics = speakers.cohort_statistics, probe.cohort_statistics
            features["normalized_cosine"] = sum((cosines - mean) / deviation for mean, deviation in statistics) / 2
    if (table := speakers.pretrained_table) and probe.embedding is not None:
        features["pretrained_cosine"] = table.plain @ probe.embedding
        features["pretrained_pseudo_impostor_cosine"] = table.pseudo_impostor @ probe.embedding
    return features


def compute_quality_features(enrollment: QualityMeasures, test: QualityMeasures) -> dict[str, FloatArray | float]:
    """Return the quality measure functions of a trial."""
    return {
        "test_inverse_duration": test.inverse_duration,
        "enrollment_inverse_duration": np.minimum(enrollment.inverse_duration, _MAX_INVERSE_DURATION),
        "enrollment_low_band_loss": enrollment.low_band_loss,
        "noise_mismatch": np.abs(enrollment.noise_level - test.noise_level),
        "shared_low_band_loss": np.minimum(enrollment.low_band_loss, test.low_band_loss),
        "shared_high_band_loss": np.minimum(enrollment.high_band_loss, test.high_band_loss),
    }
