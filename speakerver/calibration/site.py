"""Fit a site's scale, offset and thresholds to a model's scores, and cross-validate that fit by speaker."""

import math
from dataclasses import dataclass, replace
from itertools import combinations_with_replacement
from typing import NamedTuple, Self

import numpy as np

from speakerver.arrays import BoolArray, FloatArray, IntArray
from speakerver.calibration.fitting import TARGET_PRIOR, estimate_quantiles
from speakerver.errors import InputError
from speakerver.models.calibration import Calibration
from speakerver.models.site_calibration import SiteCalibration

MIN_TARGET_SPEAKERS = 5
MIN_TARGET_TRIALS = 30
MIN_EXPECTED_FALSE_ACCEPTS = 10

_FOLD_COUNT = 6


@dataclass(frozen=True, eq=False)
class ScoredTrials:
    """Trials with their uncorrected scores. Arrays have an entry for each trial."""

    scores: FloatArray  # by the model's own calibration; -inf for no decision
    is_target: BoolArray
    claimed_speakers: IntArray  # indices
    test_speakers: IntArray
    is_cross_session: bool  # whether target trials are known to be from other sessions than the enrollment

    def select(self, selection: BoolArray | IntArray) -> Self:
        arrays = ("scores", "is_target", "claimed_speakers", "test_speakers")
        return replace(self, **{name: getattr(self, name)[selection] for name in arrays})

    def select_decided(self) -> Self:
        return self.select(np.isfinite(self.scores))

    def count_nontarget_pairs(self) -> int:
        """Return the number of distinct (claimed speaker, impostor) pairs."""
        return np.unique([self.claimed_speakers[~self.is_target], self.test_speakers[~self.is_target]], axis=1).shape[1]


class Decisions(NamedTuple):
    """Calibrated scores and accept decisions. Arrays have an entry for each trial."""

    llrs: FloatArray  # -inf for no decision
    accepted: BoolArray


def compute_min_far(trials: ScoredTrials) -> float:
    """Return the lowest false-accept rate whose threshold the trials can estimate.

    Trials of one pair of speakers are correlated, so the rate must also amount to at least one pair.
    """
    decided = trials.select_decided()
    nontarget_count = int(np.sum(~decided.is_target))
    return max(MIN_EXPECTED_FALSE_ACCEPTS / max(nontarget_count, 1), 1 / max(decided.count_nontarget_pairs(), 1))


def check_trial_counts(trials: ScoredTrials, far: float) -> None:
    """Raise `InputError` unless there are enough decided trials to calibrate for `far`."""
    decided = trials.select_decided()
    target_count = int(decided.is_target.sum())
    speaker_count = len(np.unique(decided.claimed_speakers[decided.is_target]))
    if speaker_count < MIN_TARGET_SPEAKERS or target_count < MIN_TARGET_TRIALS:
        raise InputError(
            f"calibration needs {MIN_TARGET_TRIALS} target trials of {MIN_TARGET_SPEAKERS} speakers; "
            f"found {target_count} of {speaker_count}"
        )
    if far < compute_min_far(trials):
        raise InputError(
            f"calibration for a false-accept rate of {far:g} needs {math.ceil(MIN_EXPECTED_FALSE_ACCEPTS / far):,} "
            f"non-target trials from {math.ceil(1 / far):,} (claimed speaker, impostor) pairs; found "
            f"{np.sum(~decided.is_target):,} from {decided.count_nontarget_pairs():,}. Add speakers, or raise `far`"
        )


def fit_site_calibration(
    trials: ScoredTrials, calibration: Calibration, far: float, min_far: float | None = None
) -> SiteCalibration:
    """Return the correction to `calibration`, with a threshold at `far` and at each of `calibration.rates`.

    Below `min_far`, by default that of the trials, thresholds rise at least as steeply as those of `calibration`.
    """
    decided = trials.select_decided()
    rates = np.array(sorted({*calibration.rates, far}, reverse=True))
    measured_rates = np.maximum(rates, min(min_far or compute_min_far(trials), rates[0]))
    increments = [
        calibration.compute_threshold(low) - calibration.compute_threshold(high)
        for low, high in zip(rates.tolist(), measured_rates.tolist(), strict=True)
    ]
    nontargets = decided.scores[~decided.is_target]
    thresholds = np.maximum.accumulate(
        np.maximum(estimate_quantiles(nontargets, rates), estimate_quantiles(nontargets, measured_rates) + increments)
    )
    if trials.is_cross_session:
        scale, offset = _fit_affine_map(decided)
    else:
        # Same-session target scores are too high, and a regression on them is overconfident. The scale stays, and
        # the offset is the smallest that brings the threshold between a ratio of 1 and the model's own threshold.
        (threshold,) = thresholds[rates == far]
        scale, offset = 1.0, float(np.clip(threshold, 0, max(calibration.compute_threshold(far), 0)) - threshold)
    return SiteCalibration(scale, offset, rates.tolist(), (scale * thresholds + offset).tolist())


def _fit_affine_map(trials: ScoredTrials) -> tuple[float, float]:
    """Return (scale, offset) by prior-weighted logistic regression.

    Platt's smoothed labels keep the scale finite on separable scores.
    """
    from sklearn.linear_model import LogisticRegression

    labels = trials.is_target.astype(int)
    counts = np.bincount(labels, minlength=2)[labels]
    weights, flip_probabilities = np.array([1 - TARGET_PRIOR, TARGET_PRIOR])[labels] / counts, 1 / (counts + 2)
    regression = LogisticRegression(alpha=0.0, solver="newton-cholesky", tol=1e-7).fit(
        np.tile(trials.scores.astype(np.float64), 2)[:, None],
        np.append(labels, 1 - labels),
        np.append(weights * (1 - flip_probabilities), weights * flip_probabilities),
    )
    if (scale := regression.coef_.item()) <= 0:
        raise InputError("target trials do not score higher than non-target trials; check the labels")
    return scale, regression.intercept_.item() - math.log(TARGET_PRIOR / (1 - TARGET_PRIOR))


def decide_trials(scores: FloatArray, calibration: Calibration, site: SiteCalibration | None, far: float) -> Decisions:
    """Return the decisions at `far` on scores by `calibration`, under the correction `site` if there is one."""
    llrs = site.scale * scores + site.offset if site else scores
    return Decisions(llrs, llrs >= (site.apply(calibration) if site else calibration).compute_threshold(far))


def cross_validate(trials: ScoredTrials, calibration: Calibration, far: float) -> Decisions:
    """Decide each trial by a calibration fitted without its claimed speaker and its test speaker."""
    # Speakers with target trials come first, so that every fold gets its share of them.
    speakers, indices = np.unique([trials.claimed_speakers, trials.test_speakers], return_inverse=True)
    order = np.argsort(~np.isin(speakers, trials.claimed_speakers[trials.is_target]), kind="stable")
    folds = np.sort((np.argsort(order) % _FOLD_COUNT)[indices.reshape(2, -1)], axis=0)
    decisions = Decisions(np.empty(len(trials.scores)), np.empty(len(trials.scores), bool))
    min_far = compute_min_far(trials)
    for first, second in combinations_with_replacement(range(_FOLD_COUNT), 2):
        if not (is_held_out := (folds[0] == first) & (folds[1] == second)).any():
            continue
        training = trials.select(~np.isin(folds, (first, second)).any(0)).select_decided()
        if training.is_target.all() or not training.is_target.any():
            raise InputError("too few speakers have both target and non-target trials to cross-validate by speaker")
        site = fit_site_calibration(training, calibration, far, min_far)
        held_out = decide_trials(trials.scores[is_held_out], calibration, site, far)
        decisions.llrs[is_held_out], decisions.accepted[is_held_out] = held_out
    return decisions
