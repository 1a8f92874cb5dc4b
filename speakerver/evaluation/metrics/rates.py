"""Error rates and costs, as pure functions of target scores and nontarget scores.

A trial is accepted when its score is at least the threshold. Equal scores are accepted or rejected
together. Scores may be infinite, but not NaN. Rates are fractions.
"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from speakerver.arrays import FloatArray, IntArray
from speakerver.errors import InputError


@dataclass(frozen=True)
class Costs:
    """The target prior and the error costs of the detection cost function (DCF)."""

    p_target: float = 0.01
    c_miss: float = 1.0
    c_fa: float = 1.0

    def __post_init__(self) -> None:
        if not (0 < self.p_target < 1 and 0 < self.c_miss < math.inf and 0 < self.c_fa < math.inf):
            raise InputError(f"`p_target` must be between 0 and 1, and `c_miss` and `c_fa` positive: {self}")

    @property
    def bayes_threshold(self) -> float:
        """The threshold on natural-log likelihood ratios that minimizes the expected cost."""
        return math.log(self.c_fa * (1 - self.p_target) / (self.c_miss * self.p_target))

    def compute_dcf(self, false_rejects: ArrayLike, false_accepts: ArrayLike) -> FloatArray:
        """Return the normalized DCF, where 1 is the lower of the costs of accepting all trials and of rejecting all."""
        miss, false_alarm = self.c_miss * self.p_target, self.c_fa * (1 - self.p_target)
        return (miss * np.asarray(false_rejects) + false_alarm * np.asarray(false_accepts)) / min(miss, false_alarm)


DEFAULT_COSTS = Costs()


def eer(targets: ArrayLike, nontargets: ArrayLike) -> float:
    """Return the equal error rate, interpolated between the two adjacent operating points."""
    return DetCurve(targets, nontargets).compute_eer()


def compute_min_dcf(targets: ArrayLike, nontargets: ArrayLike, costs: Costs = DEFAULT_COSTS) -> float:
    """Return the minimum of the normalized DCF over all thresholds."""
    return DetCurve(targets, nontargets).compute_min_dcf(costs)


def compute_error_rates(targets: ArrayLike, nontargets: ArrayLike, threshold: float) -> tuple[float, float]:
    """Return the false reject rate and the false accept rate at `threshold`."""
    targets, nontargets = _validate_scores(targets, nontargets)
    return float(np.mean(targets < threshold)), float(np.mean(nontargets >= threshold))


def compute_actual_dcf(targets: ArrayLike, nontargets: ArrayLike, costs: Costs = DEFAULT_COSTS) -> float:
    """Return the normalized DCF at the Bayes threshold, treating the scores as natural-log likelihood ratios."""
    return float(costs.compute_dcf(*compute_error_rates(targets, nontargets, costs.bayes_threshold)))


def compute_cllr(targets: ArrayLike, nontargets: ArrayLike) -> float:
    """Return the log-likelihood-ratio cost in bits: 0 is perfect, and 1 is the cost of always scoring 0."""
    targets, nontargets = _validate_scores(targets, nontargets)
    return float(np.logaddexp(0, -targets).mean() + np.logaddexp(0, nontargets).mean()) / (2 * math.log(2))


def compute_upper_bound(error_count: int, trial_count: int, confidence: float = 0.95) -> float:
    """Return the one-sided Clopper-Pearson upper bound on the error rate of independent trials."""
    counts = np.arange(
        max(0, error_count - 10 - 10 * math.isqrt(error_count)), error_count + 1
    )  # smaller counts are negligible
    log_binomials = np.array(
        [
            math.lgamma(trial_count + 1) - math.lgamma(count + 1) - math.lgamma(trial_count - count + 1)
            for count in counts
        ]
    )
    low, high = error_count / trial_count, 1.0
    while high - low > 1e-9 * high:
        rate = (low + high) / 2
        probability = np.exp(log_binomials + counts * math.log(rate) + (trial_count - counts) * math.log1p(-rate)).sum()
        low, high = (rate, high) if probability > 1 - confidence else (low, rate)
    return high


def interpolate_eer(false_rejects: FloatArray, false_accepts: FloatArray) -> float:
    """Return the rate at which a curve from (0, 1) to (1, 0) has FRR = FAR, by linear interpolation."""
    return float(np.interp(0, false_rejects - false_accepts, false_rejects))


class DetCurve:
    """The corner points of the detection error trade-off (DET) curve, from accepting all trials to rejecting all.

    Corners occur only just below and just above a target score, so sorting both arrays is enough to find them.
    `rejected_targets` and `rejected_nontargets` count the scores below each corner.
    """

    def __init__(self, targets: ArrayLike, nontargets: ArrayLike) -> None:
        self.targets, self.nontargets = map(np.sort, _validate_scores(targets, nontargets))
        starts = np.flatnonzero(np.append(True, self.targets[1:] != self.targets[:-1]))
        levels = self.targets[starts]
        self.rejected_targets = _interleave_counts(starts, np.append(starts[1:], len(self.targets)), len(self.targets))
        below, through = (np.searchsorted(self.nontargets, levels, side) for side in ("left", "right"))
        self.rejected_nontargets = _interleave_counts(below, through, len(self.nontargets))
        self.false_rejects: FloatArray = self.rejected_targets / len(self.targets)
        self.false_accepts: FloatArray = (len(self.nontargets) - self.rejected_nontargets) / len(self.nontargets)

    def compute_eer(self) -> float:
        return interpolate_eer(self.false_rejects, self.false_accepts)

    def compute_thresholds(self) -> FloatArray:
        """Return a threshold for each corner."""
        levels = self.targets[self.rejected_targets[1:-1:2]]
        return np.concatenate([[-np.inf], np.column_stack([levels, np.nextafter(levels, np.inf)]).ravel(), [np.inf]])

    def compute_eer_threshold(self) -> float:
        """Return the lowest score that, as a threshold, gives FRR >= FAR."""
        rate = self.compute_eer()
        # The tolerance keeps floating-point error from rounding an integer count up.
        highest_rejected = max(
            scores[count - 1] if (count := math.ceil(fraction * len(scores) - 1e-6)) else -math.inf
            for scores, fraction in ((self.targets, rate), (self.nontargets, 1 - rate))
        )
        higher = [
            scores[index]
            for scores in (self.targets, self.nontargets)
            if (index := scores.searchsorted(highest_rejected, "right")) < len(scores)
        ]
        return float(min(higher, default=math.inf))

    def compute_min_dcf(self, costs: Costs = DEFAULT_COSTS) -> float:
        return float(costs.compute_dcf(self.false_rejects, self.false_accepts).min())

    def compute_frr_at_far(self, far: float) -> float:
        """Return the lowest false reject rate of any threshold whose false accept rate is at most `far`."""
        return float(self.false_rejects[self.false_accepts <= far].min())

    def compute_hull_eer(self) -> float:
        """Return the EER on the ROC convex hull, which never exceeds the interpolated EER."""
        return interpolate_eer(self.false_rejects[self._hull], self.false_accepts[self._hull])

    def compute_min_cllr(self) -> float:
        """Return Cllr after the optimal monotonic recalibration of these scores."""
        fractions = np.stack([np.diff(self.false_rejects[self._hull]), -np.diff(self.false_accepts[self._hull])])
        is_positive = fractions > 0
        return float(
            np.sum(
                fractions[is_positive]
                * np.log2((fractions.sum(axis=0) / np.where(is_positive, fractions, 1))[is_positive])
            )
            / 2
        )

    @cached_property
    def _hull(self) -> IntArray:
        """The indices of the corners on the convex hull, found by the pool-adjacent-violators algorithm."""
        trial_counts = self.rejected_targets + self.rejected_nontargets
        corners = np.flatnonzero(np.append(True, np.diff(trial_counts) > 0))
        while True:  # pools all violators at once; importing SciPy's version takes longer than this loop
            targets, steps = np.diff(self.rejected_targets[corners]), np.diff(trial_counts[corners])
            is_convex = targets[:-1] * steps[1:] < targets[1:] * steps[:-1]
            if is_convex.all():
                return corners
            corners = corners[np.concatenate([[True], is_convex, [True]])]


def _interleave_counts(below: IntArray, through: IntArray, total: int) -> IntArray:
    return np.concatenate([[0], np.column_stack([below, through]).ravel(), [total]])


def _validate_scores(targets: ArrayLike, nontargets: ArrayLike) -> tuple[FloatArray, FloatArray]:
    arrays = np.asarray(targets, dtype=float).ravel(), np.asarray(nontargets, dtype=float).ravel()
    for scores, kind in zip(arrays, ("target", "nontarget"), strict=True):
        if not scores.size:
            raise InputError(f"there are no {kind} trials, and an error rate needs both kinds")
        if np.isnan(scores).any():
            raise InputError(f"a {kind} score is NaN")
    return arrays
