"""Fit a calibration's weights by prior-weighted logistic regression, and its thresholds on the worst condition."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from speakerver.arrays import BoolArray, FloatArray, IntArray
from speakerver.calibration.trials import Trials
from speakerver.models.calibration import OFFSET, Calibration

TARGET_PRIOR = 0.1
# The multiple of the requested false-accept rate that the worst condition of each kind may reach.
REAL_FAR_RATIO, SIMULATED_FAR_RATIO = 1.0, 1.6

# The real conditions' share of the weight of the target trials, and at first of the non-target trials.
_REAL_TARGET_SHARE, _REAL_NONTARGET_SHARE = 0.9, 0.3
_REWEIGHTING_ROUNDS, _REWEIGHTING_RATE, _REWEIGHTING_FAR = 6, 0.7, 0.01
_MAX_NONTARGETS = 3000  # of each condition, in the regression
_RIDGE = 1e-6


def fit_calibration(conditions: Sequence[Trials], feature_names: Sequence[str] | None = None) -> Calibration:
    """Return the calibration fitted on `feature_names`, by default on all features of the trials."""
    calibration = Calibration(fit_weights(conditions, feature_names or list(conditions[0].features)))
    thresholds = [_estimate_thresholds(calibration, trials, calibration.rates) for trials in conditions]
    return replace(calibration, thresholds=np.maximum.accumulate(np.max(thresholds, 0)).tolist())


def get_far_limits(rates: Sequence[float], is_real: bool) -> FloatArray:
    """Return the false-accept rate that a condition may reach at each of the requested `rates`."""
    return np.array(rates) * (REAL_FAR_RATIO if is_real else SIMULATED_FAR_RATIO)


def fit_weights(conditions: Sequence[Trials], feature_names: Sequence[str]) -> dict[str, float]:
    """Return each feature's weight, and the offset.

    One threshold serves all conditions, so the regression is repeated with more weight on the non-target trials of
    the conditions that need the highest threshold, as in group DRO (Sagawa et al., 2020).
    """
    from sklearn.linear_model import LogisticRegression

    rows, is_target, condition_indices = _stack_trials(conditions, feature_names)
    mean, deviation = rows.mean(0), rows.std(0) + 1e-3
    rows, groups = (rows - mean) / deviation, 2 * condition_indices + is_target
    target_shares, nontarget_shares = (
        _compute_condition_weights(conditions, share) for share in (_REAL_TARGET_SHARE, _REAL_NONTARGET_SHARE)
    )
    regression = LogisticRegression(alpha=_RIDGE, solver="newton-cholesky", tol=1e-6, warm_start=True)
    for _ in range(_REWEIGHTING_ROUNDS if len(conditions) > 1 else 1):
        group_weights = np.column_stack([(1 - TARGET_PRIOR) * nontarget_shares, TARGET_PRIOR * target_shares]).ravel()
        regression.fit(rows, is_target, group_weights[groups] / np.bincount(groups)[groups])
        slopes = regression.coef_[0] / deviation
        offset = regression.intercept_[0] - slopes @ mean - np.log(TARGET_PRIOR / (1 - TARGET_PRIOR))
        weights = dict(zip(feature_names, slopes.tolist(), strict=True)) | {OFFSET: float(offset)}
        thresholds = np.ravel(
            [_estimate_thresholds(Calibration(weights), trials, [_REWEIGHTING_FAR]) for trials in conditions]
        )
        nontarget_shares *= np.exp(_REWEIGHTING_RATE * np.clip(thresholds - nontarget_shares @ thresholds, -1, 1))
        nontarget_shares /= nontarget_shares.sum()
    return weights


def _stack_trials(conditions: Sequence[Trials], feature_names: Sequence[str]) -> tuple[FloatArray, BoolArray, IntArray]:
    """Return the features, labels and condition indices of all target trials and a sample of the others."""
    rng, rows, labels = np.random.default_rng(0), [], []
    for trials in conditions:
        nontargets = rng.permutation(np.flatnonzero(~trials.is_target))[
            : _MAX_NONTARGETS if len(conditions) > 1 else None
        ]
        indices = np.append(np.flatnonzero(trials.is_target), nontargets)
        rows.append(np.column_stack([trials.features[name][indices] for name in feature_names]))
        labels.append(trials.is_target[indices])
    condition_indices = np.repeat(np.arange(len(conditions)), list(map(len, rows)))
    return np.concatenate(rows, dtype=np.float64), np.concatenate(labels), condition_indices


def _compute_condition_weights(conditions: Sequence[Trials], real_share: float) -> FloatArray:
    """Return weights that sum to 1, with `real_share` on the real conditions and the rest on the simulated ones."""
    is_real = np.array([trials.is_real for trials in conditions], int)
    weights = np.where(is_real, real_share, 1 - real_share) / np.bincount(is_real)[is_real]
    return weights / weights.sum()


def _estimate_thresholds(calibration: Calibration, trials: Trials, rates: Sequence[float]) -> FloatArray:
    scores = calibration.compute_llr(trials.features)[~trials.is_target]
    return estimate_quantiles(scores, get_far_limits(rates, trials.is_real))


def estimate_quantiles(scores: FloatArray, rates: FloatArray) -> FloatArray:
    """Return, for each of `rates`, the value that this fraction of `scores` exceeds.

    Where fewer than two scores would exceed it, a Gaussian tail through the 75th and 95th percentiles is a lower bound.
    """
    from scipy.stats import norm

    (quartile, high), (low_deviate, high_deviate) = np.quantile(scores, [0.75, 0.95]), norm.isf([0.25, 0.05])
    normal = high + (high - quartile) * (norm.isf(rates) - high_deviate) / (high_deviate - low_deviate)
    empirical = np.quantile(scores, 1 - rates)
    return np.where(rates * len(scores) < 2, np.maximum(empirical, normal), empirical)
