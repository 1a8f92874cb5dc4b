from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from speakerver.adaptation.conditions import NOISY
from speakerver.backends.gallery import MAX_EXHAUSTIVE_COUNT
from speakerver.calibration.fitting import fit_calibration
from speakerver.calibration.trials import AS_RECORDED, Trials
from speakerver.models.calibration import Calibration
from speakerver.models.model import BUILT_IN, Model

SHIPPED = {name: Model.load(name).calibration for name in BUILT_IN}
FIXED = Calibration({"score": 1.0}, thresholds=[-2.0, -1.0, 2.0, 4.0])


def make_trials(seed, shift=0.0, noise=0.0, condition=AS_RECORDED, target_mean=3):
    """Return unit-variance Gaussian scores. By default, their true log-likelihood ratio is 3 x - 4.5."""
    indices = np.arange(40_000)
    is_target = indices < 8000
    scores = np.random.default_rng(seed).normal(np.where(is_target, target_mean, 0) + shift)
    features = {"score": scores, "noise": np.full(len(scores), noise)}
    return Trials(f"group {seed}", (condition, condition), features, indices, indices + ~is_target, indices)


def compute_far(calibration, trials):
    return np.mean(calibration.compute_llr(trials.features)[~trials.is_target] >= calibration.compute_threshold(0.01))


def test_fit_recovers_a_known_likelihood_ratio():
    calibration = fit_calibration([make_trials(0)], ["score"])
    np.testing.assert_allclose(calibration.compute_llr({"score": np.array([0.5, 1.5, 2.5])}), [-3, 0, 3], atol=0.15)


def test_worst_real_condition_sets_the_threshold():
    calibration = fit_calibration([make_trials(0), make_trials(1, 0.5)], ["score"])
    assert 0.007 < compute_far(calibration, make_trials(2, 0.5)) < 0.013
    assert compute_far(calibration, make_trials(3)) < 0.005


def test_simulated_condition_has_a_higher_limit():
    calibration = fit_calibration([make_trials(0), make_trials(1, 0.5, condition=NOISY)], ["score"])
    assert 0.015 < compute_far(calibration, make_trials(2, 0.5)) < 0.021


def test_feature_that_explains_a_shift_equalizes_false_accepts():
    calibration = fit_calibration([make_trials(0), make_trials(1, 1, noise=1)])
    for level in (0, 0.5, 1):
        assert 0.007 < compute_far(calibration, make_trials(2, level, noise=level)) < 0.013


def test_reweighting_equalizes_false_accepts_when_only_target_scores_differ():
    # One regression would give the condition with low target scores a bonus, and so more false accepts.
    calibration = fit_calibration([make_trials(0, target_mean=4), make_trials(1, noise=1, target_mean=2)])
    assert 0.007 < compute_far(calibration, make_trials(2)) < 0.013
    assert 0.007 < compute_far(calibration, make_trials(2, noise=1)) < 0.013


@pytest.mark.parametrize("name", SHIPPED)
def test_every_mlp_score_has_a_positive_weight(name):
    weights = [weight for feature, weight in SHIPPED[name].weights.items() if feature.startswith("mlp_")]
    assert min(weights) > 0


@pytest.mark.parametrize(("far", "expected"), [(0.1, -1.0), (0.01, 2.0), (0.001, 4.0), (0.0001, 5.646), (0.05, 0.043)])
def test_threshold_is_interpolated_on_the_normal_deviate_axis(far, expected):
    assert FIXED.compute_threshold(far) == pytest.approx(expected, abs=1e-3)


def test_negative_llr_never_passes_at_a_strict_rate():
    calibration = replace(FIXED, thresholds=[-4.0, -3.0, -2.0, -1.0])
    assert (calibration.compute_threshold(0.01), calibration.compute_threshold(0.1)) == (0, -3)


@given(st.floats(1e-4, 0.2), st.integers(2, 10_000))
def test_identification_threshold_applies_bonferroni_correction(far, speaker_count):
    actual = FIXED.compute_identification_threshold(far, speaker_count)
    assert actual == pytest.approx(FIXED.compute_threshold(far / speaker_count))
    assert actual > FIXED.compute_threshold(far)


def test_identify_divides_the_rate_by_the_speaker_count(verifier, demo_directory):
    recording = demo_directory / "test/synthetic-bass/00.flac"
    expected = verifier.verify("synthetic-bass", recording, far=0.001).threshold
    assert verifier.identify(recording, far=0.001 * len(verifier.speakers())).threshold == expected


def test_identify_with_shortlist_matches_verify_score(verifier, demo_directory):
    filler = verifier.store.read_profile("synthetic-alto")
    copies = [
        (replace(filler, info=replace(filler.info, name=str(index))), None)
        for index in range(MAX_EXHAUSTIVE_COUNT + 10)
    ]
    verifier.store.save_profiles(verifier.model, copies)
    verifier.delete("synthetic-bass")
    verifier.enroll("last", demo_directory / "enroll/synthetic-bass")
    recording = demo_directory / "test/synthetic-bass/00.flac"
    best = verifier.identify(recording).ranking[0]
    assert (best.speaker, best.score) == ("last", pytest.approx(verifier.verify("last", recording).score, abs=1e-3))
