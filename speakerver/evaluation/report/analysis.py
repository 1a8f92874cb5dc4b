"""Compute the report of one or more systems on the same trials."""

import math
import platform
from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from itertools import combinations, starmap
from typing import Any

import numpy as np

from speakerver.errors import InputError
from speakerver.evaluation.lists.records import Column, Key, SystemScores, is_of_kind
from speakerver.evaluation.metrics import breakdown, rankings
from speakerver.evaluation.metrics.breakdown import GroupRates, KindRates, MisclassifiedTrial
from speakerver.evaluation.metrics.labels import SuspectLabel, find_suspect_labels
from speakerver.evaluation.metrics.rankings import ErrorTrials, SpeakerErrors, UndecidedRecording
from speakerver.evaluation.metrics.rates import DEFAULT_COSTS, Costs, DetCurve
from speakerver.evaluation.metrics.speaker_ids import TrialSpeakerIds, identify_test_speakers, infer_speaker_ids
from speakerver.evaluation.metrics.summary import MetricsSummary, compute_det_curve, get_decisions, summarize_system
from speakerver.evaluation.report.advice import Advice, generate_advice
from speakerver.evaluation.report.findings import Findings

DEFAULT_TITLE = "Speaker verification report"
WORST_TRIAL_COUNT = 10


@dataclass(frozen=True)
class EerDifference:
    """The EER of `second` minus that of `first`, with a paired confidence interval."""

    first: str
    second: str
    eer_difference: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Breakdown:
    """The rates of every system in each group of trials. `heading` is the name of the group column."""

    title: str
    heading: str
    rows: list[GroupRates]

    def to_records(self) -> list[dict[str, Any]]:
        heading = "group" if self.heading in GroupRates.__annotations__ else self.heading
        return [{heading if name == "group" else name: value for name, value in vars(row).items()} for row in self.rows]


@dataclass
class Report:
    title: str
    systems: list[MetricsSummary]
    curves: list[DetCurve]
    settings: dict[str, Any]
    note: str = ""  # shown under the title
    threshold_label: str = ""  # such as "the default threshold"
    notes: list[str] = field(default_factory=list)
    differences: list[EerDifference] = field(default_factory=list)
    kinds: list[KindRates] = field(default_factory=list)  # empty if there are only targets and nontargets
    breakdowns: dict[str, Breakdown] = field(default_factory=dict)  # by JSON key, without the prefix "by_"
    worst_trials: dict[str, list[MisclassifiedTrial]] = field(default_factory=dict)
    failures_to_enroll: dict[str, str] | None = None  # errors by speaker; None for external scores
    warnings: list[str] = field(default_factory=list)  # shown before the results, which they qualify
    error_trials: dict[str, list[ErrorTrials]] = field(default_factory=dict)  # by error type, then for each system
    rankings: dict[str, list[SpeakerErrors]] = field(default_factory=dict)  # by JSON key
    no_decisions: list[UndecidedRecording] | None = None  # None in a summary report
    suspect_labels: list[SuspectLabel] | None = None  # None if the labels were not checked
    findings: Findings | None = None  # None for external scores

    @property
    def eer(self) -> float:
        return self.systems[0].eer

    def collect_notes(self) -> list[str]:
        """Return the warnings, then the notes on the trials and the systems. A note on only some systems names them."""
        systems_by_note: dict[str, list[str]] = {}
        for system in self.systems:
            for note in system.notes:
                systems_by_note.setdefault(note, []).append(system.name)
        system_count = len(self.systems)
        return (
            self.warnings
            + self.notes
            + [
                note if len(names) == system_count else f"{', '.join(names)}: {note}"
                for note, names in systems_by_note.items()
            ]
        )

    def collect_advice(self) -> list[Advice]:
        return list(generate_advice(self.no_decisions or [], self.suspect_labels or [], self.findings))

    def collect_tables(self) -> dict[str, list[dict[str, Any]]]:
        """Return the records of the breakdowns, the rankings and the lists of recordings and speakers, by JSON key."""
        lists: dict[str, Sequence[Any] | None] = {
            "by_trial_kind": self.kinds or None,
            **self.worst_trials,
            **self.rankings,
            "no_decisions": self.no_decisions,
            "suspect_labels": self.suspect_labels,
            "short_enrollments": self.findings.short_enrollments if self.findings else None,
        }
        tables = {f"by_{name}": table.to_records() for name, table in self.breakdowns.items()}
        tables |= {name: [dict(vars(row)) for row in rows] for name, rows in lists.items() if rows is not None}
        if self.findings:
            issues = self.findings.data_issues
            tables["data_issues"] = [
                {"code": issue.code, "issue": issue.message, "item": item} for issue in issues for item in issue.items
            ]
        return tables

    def to_json(self) -> dict[str, Any]:
        """Return the report for strict JSON, with None for non-finite values. The top level repeats `systems[0]`."""
        forecast = self.findings.calibration_forecast if self.findings else None
        return _replace_non_finite(
            {
                **asdict(self.systems[0]),
                "title": self.title,
                "note": self.note,
                "notes": self.collect_notes(),
                "warnings": self.warnings,
                "advice": list(map(asdict, self.collect_advice())),
                "calibration_forecast": asdict(forecast) if forecast else None,
                "failures_to_enroll": self.failures_to_enroll,
                "systems": [asdict(system) for system in self.systems],
                "differences": [asdict(difference) for difference in self.differences],
                **self.collect_tables(),
                "settings": self.settings,
            }
        )


def create_summary_report(
    key: Key,
    systems: Sequence[SystemScores],
    costs: Sequence[Costs] = (DEFAULT_COSTS,),
    *,
    excluded_kinds: Collection[str] = ("spoof",),
) -> Report:
    """Return a report of only the summary metrics. Trials of `excluded_kinds` appear only in `Report.kinds`."""
    included_key, included_systems = _exclude_kinds(excluded_kinds, key, systems)
    curves = [compute_det_curve(system, included_key) for system in included_systems]
    summaries = [
        summarize_system(system, included_key, curve, costs)
        for system, curve in zip(included_systems, curves, strict=True)
    ]
    versions = {name: version(name) for name in ("speakerver", "numpy", "scipy")}
    report = Report(
        DEFAULT_TITLE, summaries, curves, {**asdict(costs[0]), **versions, "python": platform.python_version()}
    )
    if not is_of_kind(key.kinds, "target", "nontarget").all():
        for system, summary in zip(systems, summaries, strict=True):
            report.kinds += breakdown.compute_kind_rates(key, system, get_decisions(system, summary.eer_threshold))
    if spoof_count := np.count_nonzero(is_of_kind(key.kinds, "spoof")):
        report.notes.append(
            f"Spoofed trials ({spoof_count:,}) are counted separately, and excluded from other metrics."
        )
    return report


def create_full_report(
    key: Key,
    systems: Sequence[SystemScores],
    costs: Sequence[Costs] = (DEFAULT_COSTS,),
    *,
    excluded_kinds: Collection[str] = ("spoof",),
    sexes: Mapping[str, str] | None = None,
    seconds: Mapping[str, float] | None = None,
    undecided_reasons: Mapping[str, str] | None = None,
    seed: int = 0,
) -> Report:
    """Return a full report: summary metrics, confidence intervals, paired differences, breakdowns and error lists.

    `sexes` is keyed by speaker, and `seconds` and `undecided_reasons` by recording.
    """
    report = create_summary_report(key, systems, costs, excluded_kinds=excluded_kinds)
    _add_conditions(report, key, systems, excluded_kinds)
    key, systems = _exclude_kinds(excluded_kinds, key, systems)
    speaker_ids = infer_speaker_ids(key)
    _add_intervals(report, key, systems, speaker_ids, seed)
    groups: dict[str, tuple[str, str, Column]] = {}
    if speaker_ids and key.speaker and key.recording:
        if seconds:
            bins = breakdown.bin_durations(key.recording, seconds)
            groups["duration"] = "By speech in the test recording", "speech", bins
        if sexes:
            groups["sex"] = "By sex of the claimed speaker", "sex", breakdown.map_speaker_sexes(key.speaker, sexes)
        names = [speaker_ids.names.get(speaker_id, "") for speaker_id in range(max(speaker_ids.names) + 1)]
        groups["speaker"] = "By claimed speaker, most errors first", "speaker", Column(speaker_ids.claimed_ids, names)
    elif sexes or seconds:
        raise InputError("results by sex or duration need a list that names each trial's speaker and recording")
    for name, (title, heading, column) in groups.items():
        rows = _compute_breakdown_rows(report, column, key, systems, heading)
        report.breakdowns.setdefault(name, Breakdown(title, heading, rows))
    _add_error_lists(report, key, systems, speaker_ids, undecided_reasons or {})
    return report


def _add_error_lists(
    report: Report,
    key: Key,
    systems: Sequence[SystemScores],
    speaker_ids: TrialSpeakerIds | None,
    undecided_reasons: Mapping[str, str],
) -> None:
    if speaker_ids:
        speaker_ids = identify_test_speakers(key, speaker_ids, is_of_kind(key.kinds, "target", "TC", "TW"))
        best_system = systems[int(np.argmin([summary.eer for summary in report.systems]))]
        report.suspect_labels = find_suspect_labels(key, best_system.scores, speaker_ids)
    report.no_decisions = []
    for system, summary in zip(systems, report.systems, strict=True):
        accepted = get_decisions(system, summary.eer_threshold)
        for name, is_error, severity in (
            ("false_accepts", accepted & ~key.is_target, system.scores),
            ("false_rejects", key.is_target & ~accepted, -system.scores),
        ):
            trials = rankings.sort_error_trials(key, system, is_error, severity)
            report.error_trials.setdefault(name, []).append(trials)
            worst_trials = starmap(MisclassifiedTrial, trials.generate_rows(WORST_TRIAL_COUNT))
            report.worst_trials.setdefault(f"worst_{name}", []).extend(worst_trials)
        report.no_decisions += rankings.list_undecided_recordings(key, system, speaker_ids, undecided_reasons)
        if speaker_ids:
            for name, rows in rankings.rank_speakers(key, system, accepted, speaker_ids).items():
                report.rankings.setdefault(name, []).extend(rows)


def _exclude_kinds(
    kinds: Collection[str], key: Key, systems: Sequence[SystemScores]
) -> tuple[Key, Sequence[SystemScores]]:
    if not (is_excluded := is_of_kind(key.kinds, *kinds)).any():
        return key, systems
    return key.select(~is_excluded), [system.select(~is_excluded) for system in systems]


def _add_conditions(report: Report, key: Key, systems: Sequence[SystemScores], excluded_kinds: Collection[str]) -> None:
    """Add a breakdown per condition. A group of only `excluded_kinds`, such as one attack, counts as nontargets."""
    for name, column in key.conditions.items():
        is_excluded = is_of_kind(key.kinds, *excluded_kinds)
        is_included = ~is_excluded | ~np.isin(column.codes, column.codes[~is_excluded])
        groups = breakdown.sort_condition(column).select(is_included)
        included_systems = [system.select(is_included) for system in systems]
        rows = _compute_breakdown_rows(report, groups, key.select(is_included), included_systems, name)
        report.breakdowns[name] = Breakdown(f"By {name}", name, rows)


def _compute_breakdown_rows(
    report: Report, groups: Column, key: Key, systems: Sequence[SystemScores], heading: str
) -> list[GroupRates]:
    rows = []
    for system, summary in zip(systems, report.systems, strict=True):
        accepted = get_decisions(system, summary.eer_threshold)
        system_rows = breakdown.compute_group_rates(groups, key, system, accepted, summary.operating_point.threshold)
        rows += breakdown.sort_by_total_error(system_rows) if heading == "speaker" else system_rows
    return rows


def _add_intervals(
    report: Report, key: Key, systems: Sequence[SystemScores], speaker_ids: TrialSpeakerIds | None, seed: int
) -> None:
    from speakerver.evaluation.metrics import resampling  # imports SciPy, which the summary metrics do not need

    report.settings |= {"seed": seed, "confidence": resampling.CONFIDENCE, "resamples": resampling.REPLICATES}
    scores = [system.scores for system in systems]
    eers = resampling.resample_eers(scores, key.is_target, speaker_ids, seed=seed) if speaker_ids else None
    if not speaker_ids:
        report.notes.append("There is no confidence interval, because the trials name no speakers to resample.")
    elif eers is None:
        report.notes.append(f"Too few speakers for an interval: resampling needs at least {resampling.MIN_SPEAKERS}.")
    for index, summary in enumerate(report.systems):
        if eers is not None and summary.eer > 0:  # without errors, every replicate is 0
            summary.eer_low, summary.eer_high = resampling.compute_percentile_interval(eers[index].clip(0, 1))
    for (first_index, first), (second_index, second) in combinations(enumerate(report.systems), 2):
        low = high = None
        if eers is not None:
            low, high = resampling.compute_percentile_interval(eers[second_index] - eers[first_index])
        report.differences.append(EerDifference(first.name, second.name, second.eer - first.eer, low, high))
    if eers is not None and len(report.differences) > 1:
        report.notes.append(f"Each of the {len(report.differences)} comparisons has its own 5% false positive rate.")


def _replace_non_finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
