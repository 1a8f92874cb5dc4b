"""The error rates that `calibrate` and `adapt` report."""

from dataclasses import dataclass

import numpy as np

from speakerver.calibration.site import Decisions, ScoredTrials
from speakerver.evaluation.metrics.rates import compute_cllr, eer
from speakerver.evaluation.metrics.resampling import compute_rate_interval


@dataclass(frozen=True)
class SiteRates:
    """Error rates as fractions, with 95% intervals from resampling speakers. A trial without a decision is rejected.

    Target trials that may share a session with the enrollment give only a lower bound on the false reject rate. Its
    interval then ends at 1, and `false_rejects`, `eer` and `cllr` are None.
    """

    false_accepts: float
    false_accept_interval: tuple[float, float]
    false_rejects: float | None
    false_reject_interval: tuple[float, float]
    eer: float | None
    cllr: float | None


def measure_site_rates(trials: ScoredTrials, decisions: Decisions) -> SiteRates:
    is_target, is_error = trials.is_target, decisions.accepted != trials.is_target
    accept_interval, reject_interval = (
        compute_rate_interval(is_error[mask], trials.claimed_speakers[mask], trials.test_speakers[mask])
        for mask in (~is_target, is_target)
    )
    false_accepts = float(is_error[~is_target].mean())
    if not trials.is_cross_session:
        return SiteRates(false_accepts, accept_interval, None, (reject_interval[0], 1.0), None, None)
    targets, nontargets = decisions.llrs[is_target], decisions.llrs[~is_target]
    return SiteRates(
        false_accepts,
        accept_interval,
        float(is_error[is_target].mean()),
        reject_interval,
        eer(targets, nontargets),
        compute_cllr(targets[np.isfinite(targets)], nontargets[np.isfinite(nontargets)]),
    )
