import numpy as np
import pytest
from scipy.stats import norm

from speakerver.evaluation.lists.records import Column, Key
from speakerver.evaluation.metrics import resampling
from speakerver.evaluation.metrics.rates import eer
from speakerver.evaluation.metrics.resampling import compute_percentile_interval, resample_eers
from speakerver.evaluation.metrics.speaker_ids import TrialSpeakerIds, infer_speaker_ids


def simulate_trials(seed, speaker_count=30, take_count=10):
    """Return scores, labels and speaker IDs. Speakers explain half of the variance; the true EER is norm.cdf(-1.5)."""
    rng = np.random.default_rng(seed)
    claimed_ids, test_ids, _ = np.indices((speaker_count, speaker_count, take_count)).reshape(3, -1)
    is_target = claimed_ids == test_ids
    target_effects, claim_effects, impostor_effects = rng.normal(size=(3, speaker_count))
    speaker_effects = np.where(
        is_target, target_effects[claimed_ids], (claim_effects[claimed_ids] + impostor_effects[test_ids]) / 2**0.5
    )
    return (
        3 * is_target + (speaker_effects + rng.normal(size=len(claimed_ids))) / 2**0.5,
        is_target,
        TrialSpeakerIds(claimed_ids, test_ids, {}),
    )


def test_interval_coverage_is_near_nominal():
    covered_count = 0
    for seed in range(60):
        scores, is_target, speaker_ids = simulate_trials(seed)
        low, high = compute_percentile_interval(resample_eers([scores], is_target, speaker_ids, replicates=100))
        covered_count += low <= norm.cdf(-1.5) <= high
        assert high - low < 0.15
    assert covered_count >= 50


def test_false_positive_rate_is_within_nominal_for_six_speakers():
    significant_count = 0
    for seed in range(150):
        (first, is_target, speaker_ids), (second, _, _) = simulate_trials(2 * seed, 6), simulate_trials(2 * seed + 1, 6)
        eers = resample_eers([first, second], is_target, speaker_ids, replicates=100)
        low, high = compute_percentile_interval(eers[1] - eers[0])
        significant_count += low > 0 or high < 0
    assert significant_count <= 0.05 * 150


def test_duplicated_trials_do_not_narrow_interval():
    scores, is_target, speaker_ids = simulate_trials(0)
    repeated_ids = TrialSpeakerIds(np.tile(speaker_ids.claimed_ids, 4), np.tile(speaker_ids.test_ids, 4), {})
    expected_eers = resample_eers([scores], is_target, speaker_ids, replicates=50)
    assert resample_eers([np.tile(scores, 4)], np.tile(is_target, 4), repeated_ids, replicates=50) == pytest.approx(
        expected_eers
    )


def test_paired_interval_detects_difference_despite_overlapping_intervals():
    scores, is_target, speaker_ids = simulate_trials(1)
    baseline, improved = resample_eers([scores, scores + 0.25 * is_target], is_target, speaker_ids, replicates=200)
    assert compute_percentile_interval(improved)[1] > compute_percentile_interval(baseline)[0]
    assert compute_percentile_interval(improved - baseline)[1] < 0


def test_subsampling_preserves_interval(monkeypatch):
    scores, is_target, speaker_ids = simulate_trials(2, speaker_count=150)
    subsampled = compute_percentile_interval(resample_eers([scores], is_target, speaker_ids, replicates=300))
    assert np.count_nonzero(~is_target) > 4 * resampling.MAX_TRIALS_PER_KIND
    monkeypatch.setattr(resampling, "MAX_TRIALS_PER_KIND", len(scores))
    assert subsampled == pytest.approx(
        compute_percentile_interval(resample_eers([scores], is_target, speaker_ids, replicates=300)), abs=0.004
    )
    assert subsampled[0] < eer(scores[is_target], scores[~is_target]) < subsampled[1]


def test_resample_eers_returns_none_for_too_few_speakers():
    scores, is_target, speaker_ids = simulate_trials(0, speaker_count=4)
    assert resample_eers([scores], is_target, speaker_ids) is None


@pytest.mark.parametrize(
    ("trials", "expected_names"),
    [
        ("a/1 a/2 1, a/3 a/4 1, b/1 b/2 1, a/1 b/2 0, b/1 a/4 0", ["a", "a", "b", "a", "b"]),
        ("m1 x 1, m2 x 1, m3 y 1, m2 y 0, m3 x 0", ["m1 and 1 more"] * 2 + ["m3", "m1 and 1 more", "m3"]),
        ("AC/DC AC/DC/1 1, AC/DC AC/DC/2 1, b b/1 1, AC/DC b/1 0, b AC/DC/1 0", ["AC/DC"] * 2 + ["b", "AC/DC", "b"]),
    ],
)
def test_models_of_same_speaker_share_id(trials, expected_names):
    model_names, recordings, labels = zip(*map(str.split, trials.split(",")), strict=True)
    speaker_ids = infer_speaker_ids(
        Key(
            np.array([label != "1" for label in labels], int),
            Column.from_values(model_names),
            Column.from_values(recordings),
        )
    )
    assert [speaker_ids.names[speaker_id] for speaker_id in speaker_ids.claimed_ids] == expected_names
    assert list(speaker_ids.claimed_ids == speaker_ids.test_ids) == [True, True, True, False, False]
