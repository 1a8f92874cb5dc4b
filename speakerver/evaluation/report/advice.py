"""Turn a report's findings into recommended actions. Each one is given only if the data supports it."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from speakerver.evaluation.metrics.labels import SuspectLabel
from speakerver.evaluation.metrics.rankings import UndecidedRecording
from speakerver.evaluation.report.findings import CalibrationForecast, Findings
from speakerver.evaluation.report.numbers import format_count, format_rounded_percent
from speakerver.models.calibration import DEFAULT_FAR


@dataclass(frozen=True)
class Advice:
    """`code` is for programs. `file` is the report's CSV file that lists every case."""

    code: str
    action: str
    evidence: str
    file: str | None = None


def generate_advice(
    undecided: list[UndecidedRecording], suspects: list[SuspectLabel], findings: Findings | None
) -> Iterator[Advice]:
    """Yield the advice. Faults in the data come first, since they also distort a calibration."""
    if undecided:
        yield _advise_on_undecided(undecided)
    if suspects:
        yield _advise_on_labels(suspects)
    if findings:
        yield from _advise_on_enrollments(findings)
        if (forecast := findings.calibration_forecast) and forecast.outcome.startswith("fewer"):
            command = "speakerver calibrate" + f" --far {forecast.far:g}" * (forecast.far != DEFAULT_FAR)
            yield Advice("calibrate", f"Run '{command}' on this data set.", format_forecast(forecast))


def format_forecast(forecast: CalibrationForecast) -> str:
    """Return a sentence on what `calibrate` would change, or on why that is unknown."""
    if forecast.false_accepts_before is None or forecast.false_accepts_after is None:
        return f"The effect of 'speakerver calibrate' cannot be estimated: {forecast.reason}."
    accepts = (
        f"false accepts from {format_rounded_percent(forecast.false_accepts_before)} to "
        f"{format_rounded_percent(forecast.false_accepts_after)} (the goal is {100 * forecast.far:g}%)"
    )
    if forecast.false_rejects_before is None or forecast.false_rejects_after is None:
        changes = f"{accepts}; its effect on false rejects cannot be estimated from a single session"
    else:
        rejects = (
            f"false rejects from {format_rounded_percent(forecast.false_rejects_before)} to "
            f"{format_rounded_percent(forecast.false_rejects_after)}"
        )
        changes = (
            f"{rejects}, and {accepts}" if forecast.outcome == "fewer-false-rejects" else f"{accepts}, and {rejects}"
        )
    prefix = "These trials show no clear gain from 'speakerver calibrate'. " * (forecast.outcome == "no-clear-gain")
    return f"{prefix}Cross-validated by speaker, it would change {changes}."


def _advise_on_undecided(undecided: list[UndecidedRecording]) -> Advice:
    rows = list({row.recording: row for row in undecided}.values())  # several systems can list one recording
    evidence = "Such trials count as rejected."
    for label, values in (("speaker", [row.speaker for row in rows]), ("reason", [row.reason for row in rows])):
        ((value, count),) = Counter(values).most_common(1)
        if value and 2 * count > len(rows):
            share = "" if len(rows) == 1 else " in every case" if count == len(rows) else f" in {count:,} cases"
            evidence += f" The {label}{share}: {value}."
    action = f"Check {format_count(len(rows), 'test recording')} that got no decision."
    return Advice("no-decisions", action, evidence, "no-decisions.csv")


def _advise_on_labels(suspects: list[SuspectLabel]) -> Advice:
    first = suspects[0]
    match = f"matches {first.matching_speaker}" if first.matching_speaker else "scores like an impostor"
    return Advice(
        "suspect-labels",
        f"Listen to {format_count(len(suspects), 'test recording')} that may be mislabeled.",
        f"{'The clearest case: ' * (len(suspects) > 1)}{first.recording} is labeled {first.speaker}, but {match}.",
        "suspect-labels.csv",
    )


def _advise_on_enrollments(findings: Findings) -> Iterator[Advice]:
    for issue in findings.data_issues:
        if issue.code == "enrollment-outlier":
            action = f"Listen to {format_count(len(issue.items), 'enrollment recording')} that may be mislabeled."
            evidence = (
                f"{'For example, ' * (len(issue.items) > 1)}{issue.items[0]} was left out, since the voice differs "
                "from the speaker's other recordings."
            )
            yield Advice(issue.code, action, evidence, "data-issues.csv")
    if rows := findings.short_enrollments:
        first, reject_count = rows[0], sum(row.false_rejects for row in rows)
        evidence = (
            f"{'The shortest: ' * (len(rows) > 1)}{first.speaker} has {first.speech_seconds:.1f} s of the recommended "
            f"{findings.recommended_seconds:g} s, and needs {first.missing_seconds} s more "
            f"({format_count(first.missing_recordings, 'more recording')} of the same length)."
        )
        if target_count := sum(row.targets for row in rows):
            evidence += f" With a short enrollment, {reject_count:,} of {target_count:,} target trials failed."
        action = f"Enroll more speech for {format_count(len(rows), 'speaker')}."
        yield Advice("short-enrollments", action, evidence, "short-enrollments.csv")
