"""Bootstrap confidence intervals. Speakers are resampled, because trials that share a speaker are not independent."""

import operator
from bisect import bisect_left
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri, stdtrit

from speakerver.arrays import BoolArray, FloatArray, IntArray
from speakerver.evaluation.metrics.rates import DetCurve, compute_upper_bound, eer, interpolate_eer
from speakerver.evaluation.metrics.speaker_ids import TrialSpeakerIds

CONFIDENCE = 0.95
REPLICATES = 1000
MIN_SPEAKERS = 5
MAX_TRIALS_PER_KIND = 50_000
_STRATUM_COUNT = 9


def resample_eers(
    systems: Sequence[FloatArray],
    is_target: BoolArray,
    speaker_ids: TrialSpeakerIds,
    *,
    seed: int = 0,
    replicates: int = REPLICATES,
) -> FloatArray | None:
    """Return bootstrap EERs of shape (system, replicate), or None if there are too few speakers.

    A target trial is weighted by its speaker's draw count, and a nontarget trial by the product of its two speakers'
    counts. All systems share the draws, so their differences are paired. The small-sample correction can move a value
    outside [0, 1].
    """
    target_speakers = np.unique(speaker_ids.claimed_ids[is_target])
    if len(target_speakers) < MIN_SPEAKERS:
        return None
    rng = np.random.default_rng(seed)
    targets, target_weights = _subsample_trials(np.flatnonzero(is_target), systems, -1, rng)
    nontargets, nontarget_weights = _subsample_trials(np.flatnonzero(~is_target), systems, 1, rng)
    unique_ids, indices = np.unique(
        np.concatenate(
            [speaker_ids.claimed_ids[targets], speaker_ids.claimed_ids[nontargets], speaker_ids.test_ids[nontargets]]
        ),
        return_inverse=True,
    )
    target_ids, claimed_ids, test_ids = np.split(indices, [len(targets), len(targets) + len(nontargets)])
    # Stratify by whether a speaker has target trials, so that every replicate has both kinds of speaker.
    strata = [
        members
        for mask in (True, False)
        if (members := np.flatnonzero(np.isin(unique_ids, target_speakers) == mask)).size
    ]
    curves = [_WeightedCurve(scores[targets], scores[nontargets]) for scores in systems]
    results = []
    for _ in range(replicates):
        drawn = np.concatenate([rng.choice(members, len(members)) for members in strata])
        draw_counts = np.bincount(drawn, minlength=len(unique_ids)).astype(float)
        weights = (
            draw_counts[target_ids] * target_weights,
            draw_counts[claimed_ids] * draw_counts[test_ids] * nontarget_weights,
        )
        if weights[0].any() and weights[1].any():
            results.append([curve.compute_eer(*weights) for curve in curves])
    if 2 * len(results) < replicates:
        return None
    eers = np.array(results).T
    if len(targets) + len(nontargets) < len(is_target):  # remove the bias of the subsample
        for row, curve, scores in zip(eers, curves, systems, strict=True):
            row += eer(scores[is_target], scores[~is_target]) - curve.compute_eer(target_weights, nontarget_weights)
    median = np.median(eers, axis=1, keepdims=True)
    return median + _compute_small_sample_factor(len(target_speakers)) * (eers - median)


def compute_rate_interval(
    is_error: BoolArray, claimed_ids: IntArray, test_ids: IntArray, *, seed: int = 0
) -> tuple[float, float]:
    """Return the interval of an error rate over trials of one kind, weighted as in `resample_eers`.

    It is never narrower than the Clopper-Pearson interval, because the bootstrap has no variance without errors.
    """
    unique_ids, indices = np.unique([claimed_ids, test_ids], return_inverse=True)
    (first, second), pair_indices = np.unique(indices.reshape(2, -1), axis=1, return_inverse=True)
    counts = np.array([np.bincount(pair_indices.ravel(), weights) for weights in (is_error, None)])
    rng, rates = np.random.default_rng(seed), []
    for _ in range(REPLICATES):
        draw_counts = np.bincount(rng.integers(len(unique_ids), size=len(unique_ids)), minlength=len(unique_ids))
        errors, total = counts @ (draw_counts[first] * np.where(first == second, 1, draw_counts[second]))
        if total:
            rates.append(errors / total)
    median = np.median(rates)
    low, high = compute_percentile_interval(
        median + _compute_small_sample_factor(max(len(unique_ids), 2)) * (rates - median)
    )
    error_count, trial_count, confidence = int(is_error.sum()), len(is_error), (1 + CONFIDENCE) / 2
    low = min(low, 1 - compute_upper_bound(trial_count - error_count, trial_count, confidence))
    return max(low, 0.0), min(max(high, compute_upper_bound(error_count, trial_count, confidence)), 1.0)


def _compute_small_sample_factor(speaker_count: int) -> float:
    """Return the factor that corrects the bootstrap's spread for few speakers: Bessel's correction and Student's t."""
    quantile = (1 + CONFIDENCE) / 2
    return float(np.sqrt(speaker_count / (speaker_count - 1)) * stdtrit(speaker_count - 1, quantile) / ndtri(quantile))


def compute_percentile_interval(replicates: FloatArray) -> tuple[float, float]:
    low, high = np.quantile(replicates, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return float(low), float(high)


class _WeightedCurve:
    """Sorts the scores once, to compute the EER under many sets of trial weights."""

    def __init__(self, targets: FloatArray, nontargets: FloatArray) -> None:
        curve = DetCurve(targets, nontargets)
        self._orders = np.argsort(targets), np.argsort(nontargets)
        self._corners = curve.rejected_targets, curve.rejected_nontargets

    def compute_eer(self, target_weights: FloatArray, nontarget_weights: FloatArray) -> float:
        targets = np.append(0, target_weights[self._orders[0]].cumsum())
        nontargets = np.append(0, nontarget_weights[self._orders[1]].cumsum())

        def compute_rates(corners: int | slice) -> tuple[FloatArray, FloatArray]:
            rejected = targets[self._corners[0][corners]], nontargets[self._corners[1][corners]]
            return rejected[0] / targets[-1], 1 - rejected[1] / nontargets[-1]

        crossing_index = bisect_left(
            range(len(self._corners[0])), 0, key=lambda corner: operator.sub(*compute_rates(corner))
        )
        return interpolate_eer(*compute_rates(slice(crossing_index - 1, crossing_index + 1)))


def _subsample_trials(
    trials: IntArray, systems: Sequence[FloatArray], sign: int, rng: np.random.Generator
) -> tuple[IntArray, FloatArray]:
    """Return a stratified subsample of `trials` of bounded size, and each sampled trial's inverse-probability weight.

    The strata are score ranges that grow geometrically from the tail that contains the errors (high scores for `sign` =
    1). Equal sample sizes per stratum give the same relative precision at any error rate.
    """
    if len(trials) <= MAX_TRIALS_PER_KIND:
        return trials, np.ones(len(trials))
    strata = np.full(len(trials), _STRATUM_COUNT, np.uint8)
    ranks = np.geomspace(MAX_TRIALS_PER_KIND / 10, len(trials), _STRATUM_COUNT + 1).astype(int)[:-1]
    for scores in systems:
        margins = -sign * scores[trials]
        boundaries = np.sort(margins)[ranks]
        np.minimum(strata, sum((margins > boundary).view(np.uint8) for boundary in boundaries), out=strata)
    # Use the actual stratum sizes, because ties can put most trials in one stratum.
    probabilities = np.minimum(1, MAX_TRIALS_PER_KIND / (_STRATUM_COUNT + 1) / np.bincount(strata).clip(min=1))
    is_sampled = rng.random(len(trials)) < probabilities[strata]
    return trials[is_sampled], 1 / probabilities[strata[is_sampled]]
