"""Attribute a system's errors to profiles, impostors and recordings."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from speakerver.arrays import BoolArray, FloatArray, IntArray
from speakerver.evaluation.lists.records import Key, SystemScores
from speakerver.evaluation.metrics.speaker_ids import TrialSpeakerIds

_UNKNOWN_REASON = "the score file has no score for it"


@dataclass(frozen=True)
class SpeakerErrors:
    """One speaker's errors of one type. `trials` counts only the trials that got a decision."""

    system: str
    speaker: str
    errors: int
    trials: int
    error_rate: float
    most_confused_with: str  # the other speaker of most of the false accepts; empty for false rejects


@dataclass(frozen=True)
class UndecidedRecording:
    """A test recording with `trials` trials that got no decision. `speaker` is empty if the key does not name one."""

    system: str
    recording: str
    speaker: str
    trials: int
    reason: str


@dataclass(frozen=True, eq=False)
class ErrorTrials:
    """All of one system's errors of one type, worst first. Arrays, since there can be millions."""

    system: str
    key: Key
    indices: IntArray  # into `key`
    scores: FloatArray  # one for each of `indices`

    def generate_rows(self, max_count: int | None = None) -> Iterator[tuple[str, str, str, float]]:
        """Yield (system, claimed speaker, recording, score)."""
        speakers = self.key.speaker
        for index, score in zip(self.indices[:max_count].tolist(), self.scores[:max_count].tolist(), strict=True):
            yield self.system, speakers[index] if speakers else "", _get_recording_name(self.key, index), score


def sort_error_trials(key: Key, system: SystemScores, is_error: BoolArray, severity: FloatArray) -> ErrorTrials:
    """Sort errors by descending `severity`. Failures to acquire come last, since they imply no wrong label."""
    errors = np.flatnonzero(is_error)
    indices = errors[np.argsort(np.where(np.isneginf(system.scores[errors]), np.inf, -severity[errors]), kind="stable")]
    return ErrorTrials(system.name, key, indices, system.scores[indices])


def rank_speakers(
    key: Key, system: SystemScores, accepted: BoolArray, speaker_ids: TrialSpeakerIds
) -> dict[str, list[SpeakerErrors]]:
    """Return three rankings by JSON key, each in descending order of errors. Speakers without errors are omitted."""
    is_decided, is_error = system.scores > -np.inf, accepted != key.is_target
    claimed_ids, test_ids = speaker_ids.claimed_ids, speaker_ids.test_ids

    def rank_by_errors(mask: BoolArray, ids: IntArray, other_ids: IntArray) -> list[SpeakerErrors]:
        trial_counts, errors = np.bincount(ids[mask & is_decided]), np.flatnonzero(mask & is_decided & is_error)
        error_counts = np.bincount(ids[errors], minlength=len(trial_counts))
        pair_codes, pair_counts = np.unique(ids[errors].astype(np.int64) << 32 | other_ids[errors], return_counts=True)
        # In ascending order of count, so that each speaker's most frequent counterpart is assigned last.
        counterparts = dict(divmod(code, 1 << 32) for code in pair_codes[pair_counts.argsort(stable=True)].tolist())
        rows = [
            SpeakerErrors(
                system.name,
                speaker_ids.names[speaker_id],
                int(error_counts[speaker_id]),
                int(trial_counts[speaker_id]),
                float(error_counts[speaker_id] / trial_counts[speaker_id]),
                "" if other_id == speaker_id else speaker_ids.names[other_id],
            )
            for speaker_id, other_id in counterparts.items()
        ]
        return sorted(rows, key=lambda row: (-row.errors, -row.error_rate, row.speaker))

    return {
        "false_accepts_by_profile": rank_by_errors(~key.is_target, claimed_ids, test_ids),
        "false_accepts_by_impostor": rank_by_errors(~key.is_target, test_ids, claimed_ids),
        "false_rejects_by_speaker": rank_by_errors(key.is_target, claimed_ids, claimed_ids),
    }


def list_undecided_recordings(
    key: Key, system: SystemScores, speaker_ids: TrialSpeakerIds | None, reasons: Mapping[str, str]
) -> list[UndecidedRecording]:
    """Return the recordings that have a trial with the score -inf. `reasons` is keyed by recording name."""
    trials = np.flatnonzero(np.isneginf(system.scores))
    _, positions, counts = np.unique(
        key.recording.codes[trials] if key.recording else trials, return_index=True, return_counts=True
    )
    rows = []
    for trial, count in zip(trials[positions].tolist(), counts.tolist(), strict=True):
        recording = _get_recording_name(key, trial)
        speaker = speaker_ids.names[speaker_ids.test_ids[trial]] if speaker_ids else recording
        reason = reasons.get(recording, _UNKNOWN_REASON)
        rows.append(UndecidedRecording(system.name, recording, "" if speaker == recording else speaker, count, reason))
    return rows


def _get_recording_name(key: Key, index: int) -> str:
    return key.recording[index] if key.recording else f"trial {index + 1}"
