"""Format metrics as text, for the terminal, the HTML page and the tables."""

import math

from speakerver.evaluation.metrics.breakdown import KindRates
from speakerver.evaluation.metrics.summary import MetricsSummary
from speakerver.evaluation.report.analysis import Breakdown, EerDifference, Report
from speakerver.evaluation.report.numbers import format_rounded_percent

TOO_FEW = "too few trials"
KIND_NAMES = {
    "target": "Target speaker",
    "nontarget": "Impostor",
    "spoof": "Spoofed",
    "TC": "Target speaker, correct digits",
    "TW": "Target speaker, wrong digits",
    "IC": "Impostor, correct digits",
    "IW": "Impostor, wrong digits",
}


def format_percent(rate: float | None, missing: str = "–") -> str:
    if rate is None or math.isnan(rate):
        return missing
    return f"{rate:.3%}" if 0 < rate < 0.001 else f"{rate:.2%}"


def format_threshold(system: MetricsSummary, report: Report) -> str:
    """Return a noun phrase for the operating threshold, to follow the word "at"."""
    point = system.operating_point
    if point.basis == "decisions":
        return "the operating point of the score file's decisions"
    if point.basis == "eer":
        return f"the threshold {point.threshold:.4g}, chosen on these trials to balance the errors"
    return report.threshold_label or f"the threshold {point.threshold:g}"


def format_comparisons(report: Report) -> list[str]:
    """Return a sentence per other system on whether the system with the lowest EER has a significantly lower one."""
    best = min(report.systems, key=lambda system: system.eer)
    others = {system.name: system for system in report.systems if system is not best}
    return [
        _format_comparison(
            best, others[difference.second if difference.first == best.name else difference.first], difference
        )
        for difference in report.differences
        if best.name in (difference.first, difference.second)
    ]


def format_comparison_scope(report: Report) -> str:
    """Return what a comparison judges, and whether the thresholds in use change its order. Empty for one system."""
    if len(report.systems) < 2:
        return ""

    def compute_total_error(system: MetricsSummary) -> float:
        point = system.operating_point
        return point.false_rejects / system.targets + point.false_accepts / system.nontargets

    best = min(report.systems, key=lambda system: system.eer)
    best_at_threshold = min(report.systems, key=compute_total_error)
    scope = "The comparison judges the equal error rate (EER), which does not depend on a threshold."
    if best.operating_point.basis != "eer" and compute_total_error(best_at_threshold) < compute_total_error(best):
        scope += f" At the thresholds in use, {best_at_threshold.name} has the lowest sum of the two error rates."
    return f"{scope} Each system's errors at its threshold:"


def format_error_counts(system: MetricsSummary, report: Report) -> str:
    """Return a sentence with the counts of false accepts and false rejects at the operating threshold."""
    point = system.operating_point
    accept_verb, reject_verb = ("was" if count == 1 else "were" for count in (point.false_accepts, point.false_rejects))
    far = _format_rate_and_bound(point.false_accepts / system.nontargets, point.false_accept_bound)
    frr = format_rounded_percent(point.false_rejects / system.targets)
    return (
        f"At {format_threshold(system, report)}, {point.false_accepts:,} of {system.nontargets:,} impostor trials "
        f"{accept_verb} accepted ({far}), "
        f"and {point.false_rejects:,} of {system.targets:,} target trials ({frr}) {reject_verb} rejected."
    )


def format_kind_rates(kind: KindRates) -> str:
    rate = _format_rate_and_bound(kind.accept_rate, kind.accept_bound)
    return f"{KIND_NAMES[kind.kind]}: {kind.accepted:,} of {kind.trials:,} accepted ({rate})."


def format_metric_rows(report: Report) -> list[list[str]]:
    """Return a row per metric: its label, and a cell per system. Omits rows that are empty for every system."""
    columns = [_format_metric_cells(system, report) for system in report.systems]
    rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
    return [[cell or "–" for cell in row] for row in rows if any(row[1:])]


def format_breakdown_rows(table: Breakdown) -> list[list[str]]:
    """Return a header row, and a row for each system and group."""
    return [["System", table.heading, "Targets", "Nontargets", "False rejects", "False accepts", "Group EER"]] + [
        [row.system, row.group, f"{row.targets:,}", f"{row.nontargets:,}"]
        + [format_percent(rate) for rate in (row.false_reject_rate, row.false_accept_rate, row.eer)]
        for row in table.rows
    ]


def _format_rate_and_bound(rate: float, bound: float | None) -> str:
    if bound is None or rate == 1:
        return format_rounded_percent(rate)
    upper_bound = f"at most {format_rounded_percent(bound, round_up=True)}"
    return f"{format_rounded_percent(rate)}, {upper_bound}" if rate else upper_bound


def _format_comparison(best: MetricsSummary, other: MetricsSummary, difference: EerDifference) -> str:
    rates = f"{format_percent(best.eer)} against {format_percent(other.eer)}"
    if difference.low is None or difference.high is None:
        verb = "leads" if best.eer < other.eer else "ties with"
        caveat = "a significance test needs more named speakers"
        return f"{best.name} {verb} {other.name} in equal error rate ({rates}), but {caveat}."
    low, high = difference.low, difference.high
    if difference.first != best.name:
        low, high = 0 - high, 0 - low  # unary minus would print as -0.00
    interval = f"paired 95% interval of the difference {100 * low:.2f} to {100 * high:.2f} points"
    if low > 0:
        return f"{best.name} is significantly better than {other.name} in equal error rate ({rates}; {interval})."
    return f"{best.name} and {other.name} do not differ significantly in equal error rate ({rates}; {interval})."


def _format_metric_cells(system: MetricsSummary, report: Report) -> dict[str, str]:
    costs = {}
    for cost in system.detection_costs:
        parameters = f"prior {cost.p_target:g}" + ", costs {c_miss:g} and {c_fa:g}".format_map(report.settings)
        costs[f"minDCF ({parameters})"] = f"{cost.min_dcf:.4f}"
        suffix = f" (prior {cost.p_target:g})" if len(system.detection_costs) > 1 else ""
        costs[f"Actual DCF{suffix}"] = f"{cost.actual_dcf:.4f}"
    interval = (
        "" if system.eer_low is None else f"{format_percent(system.eer_low)} to {format_percent(system.eer_high)}"
    )
    return {
        "False rejects at the threshold in use": format_percent(system.false_reject_rate, ""),
        "False accepts at the threshold in use": format_percent(system.false_accept_rate, ""),
        "EER": format_percent(system.eer),
        "95% interval, resampling speakers": interval,
        "Convex-hull EER": format_percent(system.hull_eer),
        "Threshold at the EER": f"{system.eer_threshold:.4g}",
        **costs,
        "Cllr, bits": "" if system.cllr is None else f"{system.cllr:.4f}",
        "minCllr, bits": "" if system.min_cllr is None else f"{system.min_cllr:.4f}",
        "False rejects at 1% false accepts": format_percent(system.frr_at_far_1_in_100, TOO_FEW),
        "False rejects at 0.1% false accepts": format_percent(system.frr_at_far_1_in_1000, TOO_FEW),
        "Target trials": f"{system.targets:,}",
        "Nontarget trials": f"{system.nontargets:,}",
        "Failures to enroll": "" if report.failures_to_enroll is None else f"{len(report.failures_to_enroll):,}",
        "Failures to acquire": f"{system.unacquired_recordings:,}",
        "Trials of those recordings": f"{system.unacquired_trials:,}" if system.unacquired_trials else "",
        "EER without failures to acquire": format_percent(system.acquired_eer) if system.unacquired_trials else "",
    }
