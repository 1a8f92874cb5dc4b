"""Calibrate a store on a site's trials."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from speakerver.calibration.site import check_trial_counts, cross_validate, decide_trials, fit_site_calibration
from speakerver.evaluation.site_rates import SiteRates, measure_site_rates
from speakerver.evaluation.site_trials import ModelTrials
from speakerver.models.site_calibration import SiteCalibration


@dataclass(frozen=True)
class CalibrationReport:
    """The result for one model. `before` is under the store's previous calibration; `after` is cross-validated."""

    model: str
    model_hash: str
    far: float
    speakers: int
    target_trials: int
    nontarget_trials: int
    calibration: SiteCalibration
    threshold: float  # at `far`
    before: SiteRates
    after: SiteRates
    notes: Sequence[str]


def calibrate_model(model_trials: ModelTrials, far: float) -> CalibrationReport:
    """Fit and cross-validate a site calibration. Raises `InputError` if the trials are too few for `far`."""
    model, trials = model_trials.model, model_trials.trials
    check_trial_counts(trials, far)
    calibration = model.with_site_calibration(None).calibration
    site = fit_site_calibration(trials, calibration, far)
    return CalibrationReport(
        model=model.name,
        model_hash=model.hash,
        far=far,
        speakers=len(np.unique(trials.claimed_speakers)),
        target_trials=int(trials.is_target.sum()),
        nontarget_trials=int((~trials.is_target).sum()),
        calibration=site,
        threshold=site.apply(calibration).compute_threshold(far),
        before=measure_site_rates(trials, decide_trials(trials.scores, calibration, model.site_calibration, far)),
        after=measure_site_rates(trials, cross_validate(trials, calibration, far)),
        notes=model_trials.notes,
    )
