"""The quality features of the calibration, with worked values."""

import pytest

from speakerver.backends.normalization import compute_quality_features
from speakerver.features.quality import QualityMeasures, compute_inverse_duration


def test_quality_features_have_their_defined_values():
    enrollment = QualityMeasures(compute_inverse_duration(0.5), 0.1, 0.9, 0.3)
    features = compute_quality_features(enrollment, QualityMeasures(0.2, 0.5, 0.6, 0.8))
    expected_features = {
        "enrollment_inverse_duration": compute_inverse_duration(2.0),
        "noise_mismatch": 0.4,
        "shared_high_band_loss": 0.6,
        "shared_low_band_loss": 0.3,
    }
    assert {name: features[name].item() for name in expected_features} == pytest.approx(expected_features)
