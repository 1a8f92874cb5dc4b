import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from llreval.cllr import cllr as llreval_cllr
from llreval.quick_eval import tarnon_2_eer_cllr_mincllr
from scipy.stats import beta, rankdata
from sklearn.metrics import roc_curve

from speakerver.errors import InputError
from speakerver.evaluation.metrics.rates import (
    Costs,
    DetCurve,
    compute_actual_dcf,
    compute_cllr,
    compute_error_rates,
    compute_min_dcf,
    compute_upper_bound,
    eer,
)

INF = math.inf
score_strategy = st.one_of(st.integers(-3, 3).map(float), st.floats(-20, 20), st.sampled_from([-INF, INF]))
score_arrays = st.lists(score_strategy, min_size=1, max_size=40).map(np.array)


def rank_scores(targets, nontargets):
    """Replace the scores by their ranks, for reference implementations that reject infinities."""
    return np.split(rankdata(np.concatenate([targets, nontargets])), [len(targets)])


@given(score_arrays, score_arrays)
def test_rates_agree_with_scikit_learn(targets, nontargets):
    labels = np.repeat([1, 0], [len(targets), len(nontargets)])
    false_accepts, true_accepts, _ = roc_curve(
        labels, np.concatenate(rank_scores(targets, nontargets)), drop_intermediate=False
    )
    false_rejects, curve = 1 - true_accepts, DetCurve(targets, nontargets)
    assert curve.compute_eer() == pytest.approx(np.interp(0, false_accepts - false_rejects, false_accepts))
    assert curve.compute_min_dcf() == pytest.approx((false_rejects + 99 * false_accepts).min())
    assert curve.compute_min_dcf(Costs(0.5, 10, 1)) == pytest.approx((10 * false_rejects + false_accepts).min())
    assert curve.compute_frr_at_far(0.25) == pytest.approx(false_rejects[false_accepts <= 0.25].min())


@given(score_arrays, score_arrays)
def test_hull_and_min_cllr_agree_with_llreval(targets, nontargets):
    hull_eer, _, min_cllr = tarnon_2_eer_cllr_mincllr(*rank_scores(targets, nontargets))
    curve = DetCurve(targets, nontargets)
    assert curve.compute_hull_eer() == pytest.approx(hull_eer, abs=1e-4)  # llreval finds it by numerical search
    assert curve.compute_min_cllr() == pytest.approx(min_cllr, abs=1e-9)
    assert curve.compute_hull_eer() <= curve.compute_eer() + 1e-12
    assert curve.compute_min_cllr() <= compute_cllr(targets, nontargets) + 1e-12
    assert curve.compute_min_dcf() <= compute_actual_dcf(targets, nontargets) + 1e-12


@given(score_arrays, score_arrays)
def test_eer_threshold_is_lowest_score_with_frr_at_least_far(targets, nontargets):
    candidates = np.unique(np.concatenate([targets, nontargets]))
    crossing_thresholds = [
        threshold
        for threshold in candidates
        if np.subtract(*compute_error_rates(targets, nontargets, threshold)) >= -1e-12
    ]
    assert DetCurve(targets, nontargets).compute_eer_threshold() == min(crossing_thresholds, default=INF)


@given(st.lists(st.integers(-3, 3), min_size=1), st.lists(st.integers(-3, 3), min_size=1))
def test_corner_thresholds_reproduce_corner_rates(targets, nontargets):
    curve = DetCurve(targets, nontargets)
    rates = [compute_error_rates(targets, nontargets, threshold) for threshold in curve.compute_thresholds()]
    np.testing.assert_allclose(rates, np.column_stack([curve.false_rejects, curve.false_accepts]))


@pytest.mark.parametrize(("errors", "trials"), [(0, 1), (0, 720), (11, 240), (239, 240), (200_000, 10_000_000)])
def test_upper_bound_agrees_with_scipy(errors, trials):
    assert compute_upper_bound(errors, trials) == pytest.approx(beta.ppf(0.95, errors + 1, trials - errors), rel=1e-6)


def test_cllr_agrees_with_llreval():
    targets, nontargets = np.random.default_rng(0).normal([[2], [-2]], 2, (2, 500))
    assert compute_cllr(targets, nontargets) == pytest.approx(llreval_cllr(targets, nontargets))


@pytest.mark.parametrize(
    ("targets", "nontargets", "expected"),
    [
        ([2, 3], [0, 1], 0),
        ([0, 1], [2, 3], 1),
        ([1, 1], [1, 1, 1], 0.5),
        ([1, 2], [0, 1], 0.25),
        ([-INF, 5, 6, INF], [-INF, 0, 1, 2], 0.25),
    ],
)
def test_eer_matches_hand_computed_values(targets, nontargets, expected):
    assert eer(targets, nontargets) == pytest.approx(expected)


def test_cllr_and_dcf_match_hand_computed_values():
    assert compute_cllr([0], [0]) == pytest.approx(1)
    assert compute_cllr([INF], [-INF]) == 0
    assert compute_cllr([-1e4], [-1e4]) == pytest.approx(1e4 / math.log(4))
    assert compute_cllr([-INF], [0]) == INF
    assert compute_actual_dcf([4, 5], [0, 0, 0, 4.6]) == pytest.approx(0.5 + 99 / 4)  # the threshold is ln 99, or 4.595
    assert compute_min_dcf([4, 5], [0, 0, 0, 4.6]) == pytest.approx(0.5)


@pytest.mark.parametrize("call", [lambda: eer([], [1]), lambda: eer([1], [math.nan]), lambda: Costs(p_target=1)])
def test_invalid_scores_or_costs_raise_error(call):
    with pytest.raises(InputError):
        call()
