"""The summary metrics of a system, with notes where there are too few trials to support them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from speakerver.arrays import BoolArray
from speakerver.evaluation.lists.records import Key, SystemScores
from speakerver.evaluation.metrics.rates import Costs, DetCurve, compute_actual_dcf, compute_cllr, compute_upper_bound

MIN_RELIABLE_ERRORS = 30  # Doddington's rule of 30: the true rate is within ±30% with 90% confidence
MIN_EXPECTED_ERRORS = 3  # the rule of three: measuring a rate takes at least 3 / rate trials


@dataclass(frozen=True)
class OperatingPoint:
    """The errors at a given threshold, at the decisions in a score file or, without either, at the EER threshold."""

    basis: Literal["threshold", "decisions", "eer"]
    threshold: float | None  # None if the decisions are inconsistent with any threshold
    false_rejects: int
    false_accepts: int
    false_accept_bound: float


@dataclass(frozen=True)
class DetectionCost:
    p_target: float
    min_dcf: float
    actual_dcf: float


@dataclass
class MetricsSummary:
    """The metrics of a system. Rates are fractions. None means that the trials cannot support the metric."""

    name: str
    targets: int
    nontargets: int
    eer: float
    eer_low: float | None
    eer_high: float | None
    eer_threshold: float
    hull_eer: float
    min_dcf: float
    actual_dcf: float
    cllr: float | None
    min_cllr: float | None
    frr_at_far_1_in_100: float | None
    frr_at_far_1_in_1000: float | None
    false_reject_rate: float | None
    false_accept_rate: float | None
    unacquired_trials: int
    unacquired_recordings: int
    acquired_eer: float | None
    operating_point: OperatingPoint
    detection_costs: list[DetectionCost]  # for each prior; `min_dcf` and `actual_dcf` are the first's
    notes: list[str] = field(default_factory=list)


def compute_det_curve(system: SystemScores, key: Key) -> DetCurve:
    return DetCurve(system.scores[key.is_target], system.scores[~key.is_target])


def get_decisions(system: SystemScores, eer_threshold: float) -> BoolArray:
    """Return the system's decisions as a mask of accepted trials or, if it has none, those at `eer_threshold`."""
    accepted = system.apply_threshold(eer_threshold).accepted if system.accepted is None else system.accepted
    assert accepted is not None
    return accepted


def drop_unacquired(curve: DetCurve) -> DetCurve | None:
    """Return `curve` without the scores of -inf, or None if no target or no nontarget trial remains."""
    targets, nontargets = (
        scores[scores.searchsorted(-math.inf, "right") :] for scores in (curve.targets, curve.nontargets)
    )
    if len(targets) + len(nontargets) == len(curve.targets) + len(curve.nontargets):
        return curve
    return DetCurve(targets, nontargets) if len(targets) and len(nontargets) else None


def summarize_system(system: SystemScores, key: Key, curve: DetCurve, costs: Sequence[Costs]) -> MetricsSummary:
    """Return all metrics but the EER interval. A trial without a decision counts as rejected, and is not in Cllr."""
    acquired_curve = drop_unacquired(curve)
    unacquired = np.flatnonzero(np.isneginf(system.scores))
    point, decision_notes = _compute_operating_point(system, key, curve)
    detection_costs = [
        DetectionCost(
            application.p_target,
            curve.compute_min_dcf(application),
            compute_actual_dcf(curve.targets, curve.nontargets, application),
        )
        for application in costs
    ]

    def compute_frr(far: float) -> float | None:
        return curve.compute_frr_at_far(far) if len(curve.nontargets) * far >= MIN_EXPECTED_ERRORS else None

    summary = MetricsSummary(
        name=system.name,
        targets=len(curve.targets),
        nontargets=len(curve.nontargets),
        eer=curve.compute_eer(),
        eer_low=None,
        eer_high=None,
        eer_threshold=curve.compute_eer_threshold(),
        hull_eer=curve.compute_hull_eer(),
        min_dcf=detection_costs[0].min_dcf,
        actual_dcf=detection_costs[0].actual_dcf,
        cllr=compute_cllr(acquired_curve.targets, acquired_curve.nontargets) if acquired_curve else None,
        min_cllr=acquired_curve.compute_min_cllr() if acquired_curve else None,
        frr_at_far_1_in_100=compute_frr(0.01),
        frr_at_far_1_in_1000=compute_frr(0.001),
        false_reject_rate=None if point.basis == "eer" else point.false_rejects / len(curve.targets),
        false_accept_rate=None if point.basis == "eer" else point.false_accepts / len(curve.nontargets),
        unacquired_trials=len(unacquired),
        unacquired_recordings=len(np.unique(key.recording.codes[unacquired]) if key.recording else unacquired),
        acquired_eer=acquired_curve.compute_eer() if acquired_curve else None,
        operating_point=point,
        detection_costs=detection_costs,
    )
    lowest_prior_costs = min(costs, key=lambda application: application.p_target)
    summary.notes = decision_notes + _check_trial_counts(summary, lowest_prior_costs)
    summary.notes += _check_score_range(summary, acquired_curve)
    return summary


def _compute_operating_point(system: SystemScores, key: Key, curve: DetCurve) -> tuple[OperatingPoint, list[str]]:
    """Return the operating point, and a note if the decisions contradict the scores, which the EER does not reflect."""
    accepted = get_decisions(system, curve.compute_eer_threshold())
    false_accepts = int(np.count_nonzero(accepted & ~key.is_target))
    false_rejects = int(np.count_nonzero(key.is_target & ~accepted))
    counts = false_rejects, false_accepts, compute_upper_bound(false_accepts, len(curve.nontargets))
    if system.accepted is None:
        return OperatingPoint("eer", curve.compute_eer_threshold(), *counts), []
    threshold = float(system.scores[accepted].min(initial=math.inf)) if system.threshold is None else system.threshold
    overruled_count = np.count_nonzero(~accepted & (system.scores >= threshold) & (system.scores > -math.inf))
    notes, caveat = [], "The EER and the DCF are computed from the scores, and do not reflect this."
    if not accepted.any():
        notes = [f"Every trial was rejected. {caveat}"]
    elif overruled_count:
        notes = [f"Trials with a passing score were rejected ({overruled_count:,}), e.g. for wrong digits. {caveat}"]
    if system.threshold is None:
        return OperatingPoint("decisions", None if notes else threshold, *counts), notes
    return OperatingPoint("threshold", system.threshold, *counts), notes


def _check_trial_counts(summary: MetricsSummary, costs: Costs) -> list[str]:
    notes = []
    min_count = min(summary.targets, summary.nontargets)
    kind = "target" if min_count == summary.targets else "nontarget"
    if summary.eer == 0:
        notes.append(
            f"Too few trials to measure the EER: no errors in {min_count:,} {kind} trials "
            f"still allows a true rate of {min(1, math.ceil(10_000 * MIN_EXPECTED_ERRORS / min_count) / 10_000):.2%}."
        )
    elif summary.eer * min_count < MIN_RELIABLE_ERRORS:
        notes.append(
            f"Too few trials for a precise EER: one error in {min_count:,} {kind} trials "
            f"is {100 / min_count:.2g} points, and the EER is based on fewer than {MIN_RELIABLE_ERRORS} errors."
        )
    for far, rate in ((0.01, summary.frr_at_far_1_in_100), (0.001, summary.frr_at_far_1_in_1000)):
        if rate is None:
            notes.append(
                f"Too few trials for false rejects at {100 * far:g}% false accepts: "
                f"this needs {MIN_EXPECTED_ERRORS / far:,.0f} nontarget trials."
            )
        elif summary.nontargets * far < MIN_RELIABLE_ERRORS:
            notes.append(
                f"False rejects at {100 * far:g}% false accepts are imprecise: "
                f"the threshold is based on {int(summary.nontargets * far)} false accepts."
            )
    if (step := float(costs.compute_dcf(0, 1 / summary.nontargets))) > 0.05:
        notes.append(f"Too few trials for a precise DCF: one false accept adds {step:.2g}.")
    return notes


def _check_score_range(summary: MetricsSummary, acquired_curve: DetCurve | None) -> list[str]:
    notes = []
    if summary.eer > 0.6:
        notes.append("The EER is well above 50%. Higher scores must mean the same speaker; are these distances?")
    if acquired_curve and all(
        scores[0] >= -1 and scores[-1] <= 1 for scores in (acquired_curve.targets, acquired_curve.nontargets)
    ):
        notes.append(
            "All scores lie within ±1, like cosine similarities. Cllr and actual DCF need log-likelihood ratios."
        )
    if summary.cllr == math.inf:
        notes.append("Cllr is infinite, because a nontarget trial has the score +inf.")
    return notes
