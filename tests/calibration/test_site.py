import pickle
from dataclasses import replace
from statistics import NormalDist

import numpy as np
import pytest

from speakerver.calibration import site as site_fitting
from speakerver.calibration.site import (
    ScoredTrials,
    check_trial_counts,
    cross_validate,
    decide_trials,
    fit_site_calibration,
)
from speakerver.errors import InputError
from speakerver.evaluation.metrics.resampling import compute_rate_interval
from speakerver.evaluation.site_rates import measure_site_rates
from speakerver.models.calibration import Calibration, SequentialRule
from speakerver.models.model import Model
from speakerver.models.site_calibration import SiteCalibration

CALIBRATION = Calibration({"score": 2.0, "offset": -1.0}, [-1.0, 1.0, 3.0, 5.0])


def simulate_trials(speaker_count=40, recording_count=10, scale=1.0, offset=0.0, seed=0):
    """Return trials for which `scale * scores + offset` are true log-likelihood ratios, distributed as N(±4.5, 3²)."""
    claimed, actual, _ = np.indices((speaker_count, speaker_count, recording_count)).reshape(3, -1)
    llrs = np.random.default_rng(seed).normal(np.where(claimed == actual, 4.5, -4.5), 3)
    return ScoredTrials((llrs - offset) / scale, claimed == actual, claimed, actual, True)


def test_fit_recovers_scale_offset_and_threshold():
    site = fit_site_calibration(simulate_trials(recording_count=60, scale=2, offset=3), CALIBRATION, 0.02)
    assert (site.scale, site.offset) == pytest.approx((2, 3), rel=0.08)
    assert site.apply(CALIBRATION).compute_threshold(0.02) == pytest.approx(NormalDist(-4.5, 3).inv_cdf(0.98), abs=0.2)


def test_separable_scores_give_a_moderate_scale():
    trials = simulate_trials(12)
    site = fit_site_calibration(replace(trials, scores=np.where(trials.is_target, 5.0, -5.0)), CALIBRATION, 0.01)
    assert 0.5 < site.scale < 1.5


def test_same_session_targets_do_not_affect_the_fit_and_give_no_frr_estimate():
    trials = replace(simulate_trials(offset=6), is_cross_session=False)
    inflated = replace(trials, scores=trials.scores + 20 * trials.is_target)
    site = fit_site_calibration(inflated, CALIBRATION, 0.01)
    assert (site, site.scale) == (fit_site_calibration(trials, CALIBRATION, 0.01), 1)
    rates = measure_site_rates(inflated, cross_validate(inflated, CALIBRATION, 0.01))
    assert (rates.false_rejects, rates.false_reject_interval) == (None, (0, 1))
    assert rates.false_accepts == pytest.approx(0.01, abs=0.002)


def test_thresholds_below_the_measurable_rate_keep_the_models_slope():
    trials, steep = simulate_trials(12), replace(CALIBRATION, thresholds=[-1.0, 1.0, 3.0, 13.0])
    site = fit_site_calibration(trials, steep, 0.01, min_far=0.01)
    calibration = site.apply(steep)
    increment = calibration.compute_identification_threshold(0.01, 10) - calibration.compute_threshold(0.01)
    assert increment == pytest.approx(10 * site.scale)


def test_undecided_trials_count_as_rejections_and_are_not_fitted():
    trials = simulate_trials()
    is_undecided = trials.test_speakers < 10
    partial = replace(trials, scores=np.where(is_undecided, -np.inf, trials.scores))
    site = fit_site_calibration(partial, CALIBRATION, 0.01)
    assert site == fit_site_calibration(trials.select(~is_undecided), CALIBRATION, 0.01)
    rates = measure_site_rates(partial, decide_trials(partial.scores, CALIBRATION, site, 0.01))
    assert rates.false_rejects == pytest.approx(0.25 + 0.75 * 0.25, abs=0.05)


def test_cross_validation_leaves_out_both_speakers_of_each_trial(monkeypatch):
    trials, training_speakers = simulate_trials(13, 1), []

    def record_fit(training, *arguments):
        training_speakers.append({*training.claimed_speakers, *training.test_speakers})
        return SiteCalibration(0.0, len(training_speakers) - 1, CALIBRATION.rates, CALIBRATION.thresholds)

    monkeypatch.setattr(site_fitting, "fit_site_calibration", record_fit)
    fit_indices = cross_validate(trials, CALIBRATION, 0.01).llrs.astype(int)
    for fit_index, claimed, actual in zip(fit_indices, trials.claimed_speakers, trials.test_speakers, strict=True):
        assert training_speakers[fit_index].isdisjoint({claimed, actual})
    assert min(map(len, training_speakers)) == 8


@pytest.mark.parametrize(
    ("speaker_count", "recording_count", "far", "expected_message"),
    [
        (4, 100, 0.1, "of 5 speakers; found 400 of 4"),
        (12, 2, 0.1, "30 target trials .* found 24"),
        (12, 7, 0.01, "1,000 non-target trials .* found 924"),
        (10, 100, 0.01, "from 100 .* found 9,000 from 90"),
        (12, 10, 0.001, "10,000 non-target trials"),
    ],
)
def test_insufficient_trials_are_refused(speaker_count, recording_count, far, expected_message):
    check_trial_counts(simulate_trials(12, 8), 0.01)
    with pytest.raises(InputError, match=expected_message):
        check_trial_counts(simulate_trials(speaker_count, recording_count), far)


def test_swapped_labels_are_refused():
    with pytest.raises(InputError, match="check the labels"):
        fit_site_calibration(simulate_trials(scale=-1), CALIBRATION, 0.01)


def test_sequential_rule_keeps_its_distance_from_the_file_thresholds():
    stream_calibration = replace(CALIBRATION, thresholds=[0.0, 2.0, 4.0, 6.0])
    rule = SequentialRule(stream_calibration, (1.0, 2.0), [0.5, 0.0], [0.0, -0.25], [3.0, None])
    site = SiteCalibration(2.0, 1.0, CALIBRATION.rates, [-2.0, 0.0, 1.0, 4.0])
    calibration = site.apply(replace(CALIBRATION, sequential=rule))
    assert calibration.compute_llr({"score": 3.0}) == calibration.stream_calibration.compute_llr({"score": 3.0}) == 11
    assert np.array(calibration.compute_stages(0.01)) == pytest.approx(np.array([[1, 4, 3, -2], [2, 3, 2.5, -np.inf]]))


def test_site_calibration_replaces_the_previous_one_and_survives_pickling():
    model = Model.load("paper")
    first, second = (SiteCalibration(scale, 1.0, (0.1, 0.01), (0.0, 1.5)) for scale in (2.0, 3.0))
    calibrated = pickle.loads(pickle.dumps(model.with_site_calibration(first).with_site_calibration(second)))
    assert (calibrated.hash, calibrated.calibration) == (model.hash, second.apply(model.calibration))
    assert calibrated.with_site_calibration(None).calibration == model.calibration


def test_rate_interval_accounts_for_speaker_clustering_and_zero_errors():
    speakers = np.repeat(np.arange(10), 100)
    assert compute_rate_interval(speakers < 0, speakers, speakers) == pytest.approx((0, 0.00368), abs=1e-5)
    independent = compute_rate_interval(np.arange(1000) % 10 == 0, speakers, speakers)
    assert independent == pytest.approx((0.082, 0.120), abs=0.001)
    assert compute_rate_interval(speakers == 0, speakers, speakers)[1] > 0.3
