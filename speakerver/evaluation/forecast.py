"""Forecast what `calibrate` would change, from the scores of an evaluation."""

from dataclasses import replace

from speakerver.arrays import BoolArray
from speakerver.calibration.site import ScoredTrials, check_trial_counts, cross_validate, decide_trials
from speakerver.errors import InputError
from speakerver.evaluation.metrics.resampling import compute_rate_interval
from speakerver.evaluation.report.findings import CalibrationForecast
from speakerver.models.model import Model

MIN_FALSE_REJECT_GAIN = 0.01


def forecast_calibration(trials: ScoredTrials, model: Model, far: float) -> CalibrationForecast:
    """Compare the decisions of `model` with those of `calibrate`, cross-validated by speaker, on scores by `model`.

    Calibration is recommended if the false accept rate is significantly above `far` and calibration lowers it, or if
    it turns significantly more false rejects into accepts than the reverse, while it holds `far`.
    """
    calibration = model.with_site_calibration(None).calibration
    if site := model.site_calibration:
        trials = replace(trials, scores=(trials.scores - site.offset) / site.scale)
    try:
        check_trial_counts(trials, far)
        is_error_after = cross_validate(trials, calibration, far).accepted != trials.is_target
    except InputError as error:
        return CalibrationForecast("unknown", far, reason=str(error))
    is_error_before = decide_trials(trials.scores, calibration, site, far).accepted != trials.is_target
    is_target = trials.is_target

    def compute_interval(is_counted: BoolArray, mask: BoolArray) -> tuple[float, float]:
        return compute_rate_interval(is_counted[mask], trials.claimed_speakers[mask], trials.test_speakers[mask])

    (far_before, frr_before), (far_after, frr_after) = (
        (float(is_error[~is_target].mean()), float(is_error[is_target].mean()))
        for is_error in (is_error_before, is_error_after)
    )
    forecast = CalibrationForecast("no-clear-gain", far, far_before, far_after)
    if trials.is_cross_session:  # otherwise false rejects are underestimated, and `calibrate` does not report them
        forecast = replace(forecast, false_rejects_before=frr_before, false_rejects_after=frr_after)
    if far_before > max(far, far_after) and compute_interval(is_error_before, ~is_target)[0] > far:
        return replace(forecast, outcome="fewer-false-accepts")
    if (
        frr_before - frr_after >= MIN_FALSE_REJECT_GAIN
        and compute_interval(is_error_before & ~is_error_after, is_target)[0]
        > compute_interval(is_error_after & ~is_error_before, is_target)[1]
        and (far_after <= far or compute_interval(is_error_after, ~is_target)[0] <= far)
    ):
        return replace(forecast, outcome="fewer-false-rejects")
    return forecast
