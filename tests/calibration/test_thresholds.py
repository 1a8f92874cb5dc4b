"""Thresholds for files and for the stages of a stream, with worked values."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from speakerver.calibration import fitting
from speakerver.calibration.sequential import StreamTrials, fit_sequential_rule
from speakerver.calibration.trials import AS_RECORDED
from speakerver.models.calibration import STAGE_SECONDS, Calibration, SequentialRule
from speakerver.models.site_calibration import SiteCalibration

# The thresholds are those at false-accept rates of 0.3, 0.1, 0.01 and 0.001.
CALIBRATION = Calibration({"llr": 1.0}, thresholds=[1.0, 2.0, 4.0, 6.0])
# At a rate of 0.01, the stages' thresholds are 7, 6 and 5, and their closing thresholds 5, 4.5 and 4.
STREAM_CALIBRATION = replace(
    CALIBRATION,
    sequential=SequentialRule(
        Calibration({"llr": 2.0}, thresholds=[2.0, 3.0, 5.0, 7.0]),
        stage_seconds=(2.5, 5.0, 7.5),
        margins=(2.0, 1.0, 0.0),
        closing_margins=(0.0, -0.5, -1.0),
        gaps=(None, 10.0, None),
    ),
)


def test_union_bound_divides_the_rate_among_stages():
    *early_stages, last_stage = CALIBRATION.compute_stages(0.014)
    assert [stage.threshold for stage in early_stages] == pytest.approx([6.0] * 7)  # 0.007 / 7 each
    assert last_stage.threshold == pytest.approx(CALIBRATION.compute_threshold(0.007))
    assert {stage.closing_threshold for stage in early_stages} == {last_stage.threshold}


def test_sequential_rule_adds_each_stages_margins():
    expected_stages = [(2.5, 7, 5, -np.inf), (5, 6, 4.5, -4), (7.5, 5, 4, -np.inf)]
    np.testing.assert_allclose(STREAM_CALIBRATION.compute_stages(0.01), expected_stages)


def test_quantile_beyond_the_sample_is_extrapolated():
    # The 75th and 95th percentiles are 75 and 95: 95 + 20 * (3.090 - 1.645) / (1.645 - 0.674) = 124.8.
    assert fitting.estimate_quantiles(np.arange(101.0), np.array([0.1, 0.001])) == pytest.approx([90, 124.8], abs=0.05)


def test_fitted_thresholds_are_monotonic_in_far(monkeypatch):
    monkeypatch.setattr(fitting, "fit_weights", lambda conditions, names: {"llr": 1.0})
    monkeypatch.setattr(fitting, "estimate_quantiles", lambda scores, rates: np.array([1.0, 2.0, 5.0, 4.0]))
    trials = SimpleNamespace(features={"llr": np.zeros(2)}, is_target=np.array([True, False]), is_real=True)
    assert fitting.fit_calibration([trials]).thresholds == [1, 2, 5, 5]


def fit_stages(scores, far=0.01):
    """Return the stages at `far` for `scores`, of which only the first row is a target trial."""
    end_stages, is_target = np.full(len(scores), len(STAGE_SECONDS)), np.arange(len(scores)) == 0
    trials = StreamTrials("test", (AS_RECORDED,) * 2, {"llr": scores}, scores, is_target, end_stages)
    return fit_sequential_rule([trials], CALIBRATION, far_ratio=1).compute_stages(far)


def test_stream_threshold_covers_the_maximum_over_stages():
    scores = np.zeros((1001, len(STAGE_SECONDS)))
    scores[:, 2] = np.linspace(0, 100, 1001)
    assert [stage.threshold for stage in fit_stages(scores)] == pytest.approx([99] * len(STAGE_SECONDS), abs=0.01)


def test_closing_threshold_covers_the_score_at_the_closing_stage():
    scores = np.zeros((1001, len(STAGE_SECONDS)))
    scores[:, 2:] = np.linspace(0, 100, 1001)[:, None]
    assert fit_stages(scores)[2].closing_threshold == pytest.approx(99, abs=0.01)


def test_closing_threshold_counts_acceptances_at_earlier_stages():
    scores = np.zeros((1001, len(STAGE_SECONDS)))
    scores[:, 0] = np.linspace(0, 100, 1001)  # stage 0 uses up the whole rate
    scores[:, 1:] = np.linspace(50, 0, 1001)[:, None]
    stages = fit_stages(scores, far=0.3)
    accepted = (scores[1:, 0] >= stages[0].threshold) | (scores[1:, 3] >= stages[3].closing_threshold)
    assert accepted.mean() == pytest.approx(0.3)


def test_site_threshold_for_streams_is_never_below_that_for_files():
    calibration = replace(STREAM_CALIBRATION, thresholds=[5.0, 6.0, 8.0, 10.0])
    corrected = SiteCalibration(1.0, 0.0, calibration.rates, [3.0, 4.0, 5.0, 6.0]).apply(calibration)
    assert corrected.stream_calibration.thresholds == pytest.approx([3, 4, 5, 6])
