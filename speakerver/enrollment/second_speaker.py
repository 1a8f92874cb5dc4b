"""In enrollment recordings that hold two speakers, such as both sides of a call, select the speaker to enroll."""

from collections.abc import Sequence

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.backends.diarization import embed_speaker
from speakerver.enrollment import screening
from speakerver.enrollment.recordings import Recording, read_recordings
from speakerver.enrollment.request import EnrollmentOutcome, EnrollmentRequest, SourceProfile
from speakerver.errors import InputError
from speakerver.models.model import Model

# By which one speaker of a recording must be more similar to the other recordings than the second speaker is.
_MIN_SIMILARITY_MARGIN, _MIN_BUILT_IN_SIMILARITY_MARGIN = 0.12, 0.35
# If this fraction of the recordings holds two speakers, they are taken for calls, and the rest probably do too.
_MIN_CALL_FRACTION = 1 / 3


def read_target_recordings(
    model: Model, request: EnrollmentRequest, outcome: EnrollmentOutcome
) -> tuple[list[Recording], list[float]]:
    """As `read_recordings`, but each recording has only the speech of the speaker to enroll."""
    recordings, skipped_durations = read_recordings(model, request, outcome)
    if 0 < _MIN_CALL_FRACTION * len(recordings) <= sum(bool(item.speakers) for item in recordings) < len(recordings):
        recordings, _ = read_recordings(model, request, EnrollmentOutcome(), expect_two=True)
    return _select_speakers(model, request, recordings, outcome), skipped_durations


def _select_speakers(
    model: Model, request: EnrollmentRequest, recordings: list[Recording], outcome: EnrollmentOutcome
) -> list[Recording]:
    """Return `recordings` with one speaker each: the one who is enrolled already, or else is common to them.

    A recording in which that is ambiguous is left out. Raises `InputError` if those exceed the outlier limit.
    """
    if not any(recording.speakers for recording in recordings):
        return recordings
    candidates = [recording.speakers or (recording,) for recording in recordings]
    known = SourceProfile(model, request.previous) if request.previous else request.source_profile
    choices: Sequence[Recording | None]
    if known:
        choices = [_select_known_speaker(known, speakers) for speakers in candidates]
    else:
        choices = _select_common_speaker(model, candidates)
    is_ambiguous = np.array([choice is None for choice in choices])
    if screening.exceeds_outlier_limit(is_ambiguous, [recording.speech for recording in recordings]):
        raise InputError(
            f"{recordings[is_ambiguous.argmax()].label} holds two speakers, and it is ambiguous which is "
            f"{request.name!r}; give only their side of the call (`channel`, for stereo), or several calls with "
            "different other parties; if there is only one speaker, use `force`"
        )
    for recording, choice in zip(recordings, choices, strict=True):
        if choice is None:
            outcome.left_out.append(f"{recording.label}: holds two speakers, and it is ambiguous which to enroll")
        elif recording.speakers:
            seconds = recording.speech.seconds - choice.speech.seconds
            outcome.left_out.append(f"{recording.label}: {seconds:.1f} s of speech by a second speaker")
    return list(filter(None, choices))


def _select_known_speaker(known: SourceProfile, speakers: tuple[Recording, ...]) -> Recording:
    """Return the speaker who scores highest against `known`. Screening then checks that the score suffices."""
    if len(speakers) == 1:
        return speakers[0]
    speech = [speaker.speech for speaker in speakers]
    return speakers[screening.score_recordings(known.model, known.profile.speaker_model, speech).argmax()]


def _select_common_speaker(model: Model, candidates: list[tuple[Recording, ...]]) -> list[Recording | None]:
    embeddings = [np.array([embed_speaker(model, speaker.speech) for speaker in speakers]) for speakers in candidates]
    margin = _MIN_SIMILARITY_MARGIN if model.encoder and model.encoder.has_windows else _MIN_BUILT_IN_SIMILARITY_MARGIN

    def select_speaker(index: int) -> Recording | None:
        if len(candidates[index]) == 1:
            return candidates[index][0]
        if not (others := embeddings[:index] + embeddings[index + 1 :]):
            return None
        similarities: FloatArray = np.mean([(embeddings[index] @ other.T).max(1) for other in others], 0)
        return candidates[index][similarities.argmax()] if np.ptp(similarities) >= margin else None

    return list(map(select_speaker, range(len(candidates))))
