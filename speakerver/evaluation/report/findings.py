"""What `evaluate` knows beyond the scores: the enrollments, the data issues and the effect of `calibrate`."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from speakerver.evaluation.lists.records import Key, SystemScores
from speakerver.evaluation.protocol.issues import DataIssue


@dataclass(frozen=True)
class CalibrationForecast:
    """Error rates of the voice check before and after `calibrate`. None means that the trials cannot estimate one."""

    outcome: Literal["fewer-false-accepts", "fewer-false-rejects", "no-clear-gain", "unknown"]
    far: float
    false_accepts_before: float | None = None
    false_accepts_after: float | None = None
    false_rejects_before: float | None = None
    false_rejects_after: float | None = None
    reason: str | None = None  # why `outcome` is "unknown"


class EnrolledSpeech(NamedTuple):
    seconds: float
    recording_count: int


@dataclass(frozen=True)
class ShortEnrollment:
    """A profile with less speech than recommended. `targets` counts only the trials that got a decision."""

    speaker: str
    speech_seconds: float
    missing_seconds: int
    missing_recordings: int  # with as much speech as the speaker's mean enrollment recording
    false_rejects: int
    targets: int


@dataclass
class Findings:
    recommended_seconds: float
    short_enrollments: list[ShortEnrollment] = field(default_factory=list)
    data_issues: list[DataIssue] = field(default_factory=list)
    calibration_forecast: CalibrationForecast | None = None


def list_short_enrollments(
    enrolled_speech: Mapping[str, EnrolledSpeech], recommended_seconds: float, key: Key, system: SystemScores
) -> list[ShortEnrollment]:
    """Return the speakers with less than `recommended_seconds` of speech, shortest first."""
    assert key.speaker and system.accepted is not None, "an evaluation has speaker names and decisions"
    is_target = key.is_target & (system.scores > -np.inf)
    target_counts, reject_counts = (
        np.bincount(key.speaker.codes[mask], minlength=len(key.speaker.names)).tolist()
        for mask in (is_target, is_target & ~system.accepted)
    )
    rows = []
    for name, reject_count, target_count in zip(key.speaker.names, reject_counts, target_counts, strict=True):
        if (speech := enrolled_speech.get(name)) and (missing := recommended_seconds - speech.seconds) > 0:
            recording_count = math.ceil(missing * speech.recording_count / speech.seconds)
            rows.append(
                ShortEnrollment(name, speech.seconds, math.ceil(missing), recording_count, reject_count, target_count)
            )
    return sorted(rows, key=lambda row: row.speech_seconds)
