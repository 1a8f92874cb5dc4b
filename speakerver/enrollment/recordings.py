"""Decode enrollment recordings, and compute their fingerprints for duplicate and replay detection."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from speakerver.arrays import BoolArray, FloatArray
from speakerver.audio.decode import describe_audio
from speakerver.backends.diarization import SpeakerTrack, split_speakers
from speakerver.enrollment.request import EnrollmentOutcome, EnrollmentRequest
from speakerver.enrollment.speaker_model import MAX_SEGMENTS
from speakerver.errors import AudioError
from speakerver.features import vad
from speakerver.features.vad import Speech, select_evenly_spaced
from speakerver.models.model import Model
from speakerver.models.profile import RetainedFeatures
from speakerver.models.speech_detector import remove_non_speech
from speakerver.prompts import parse_digits
from speakerver.prompts.model import MAX_DIGITS
from speakerver.replay import landmarks
from speakerver.replay.fingerprint import compute_fingerprint, is_duplicate

MAX_PROMPTED_SECONDS = 60

_MAX_TOTAL_SEGMENTS = 400  # bounds memory when a speaker has thousands of recordings
_MAX_FINGERPRINTS = 40
_MAX_LANDMARK_SECONDS = 300


@dataclass(frozen=True)
class Recording:
    label: str
    speech: Speech
    fingerprint: FloatArray
    replay_landmarks: landmarks.Landmarks
    digit_string: tuple[FloatArray, str] | None  # samples and digits, for the prompt check
    is_enrolled: bool  # already in the profile; passed again only for its text
    speakers: tuple[Recording, ...] = ()  # if it holds two, the same recording with each one's speech


def read_recordings(
    model: Model, request: EnrollmentRequest, outcome: EnrollmentOutcome, *, expect_two: bool = False
) -> tuple[list[Recording], list[float]]:
    """Return the usable recordings, and the speech durations of those skipped to stay within `_MAX_TOTAL_SEGMENTS`.

    Unreadable, silent and duplicate recordings are reported in `outcome`. `expect_two` is as for `split_speakers`.
    """
    enrolled_fingerprints = list(request.previous.retained.fingerprints) if request.previous else []
    new_fingerprints: list[FloatArray] = []
    texts = request.texts or [None] * len(request.recordings)
    max_segments = max(1, min(MAX_SEGMENTS, _MAX_TOTAL_SEGMENTS // max(len(request.recordings), 1)))
    selected_numbers = {index + 1 for index in select_evenly_spaced(len(request.recordings), _MAX_TOTAL_SEGMENTS)}
    recordings, skipped_durations = [], []
    for number, (audio, text) in enumerate(zip(request.recordings, texts, strict=True), 1):
        try:
            samples = request.options.load(audio)
        except AudioError as error:
            outcome.unreadable.append(error)
            continue
        label = f"recording {number}" if describe_audio(audio) == describe_audio(b"") else describe_audio(audio)
        speech = vad.detect_speech(samples, max_segments=max_segments)
        if speech.segments and number in selected_numbers:
            speech = remove_non_speech(model, speech)
        if speech.problem:
            outcome.left_out.append(f"{label}: {speech.problem}")
            continue
        digits = parse_digits(text) if text and speech.seconds <= MAX_PROMPTED_SECONDS else None
        digit_string = (samples, digits) if digits and len(digits) <= MAX_DIGITS else None
        is_enrolled = is_duplicate(fingerprint := compute_fingerprint(speech), enrolled_fingerprints)
        if is_duplicate(fingerprint, new_fingerprints) or (is_enrolled and not digit_string):
            outcome.left_out.append(f"{label}: repeats another of this speaker's recordings")
        elif number in selected_numbers:
            new_fingerprints.append(fingerprint)
            replay_landmarks = landmarks.find_landmarks(samples, _MAX_LANDMARK_SECONDS / len(selected_numbers))
            recording = Recording(label, speech, fingerprint, replay_landmarks, digit_string, is_enrolled)
            tracks = (
                [] if request.force else split_speakers(model, samples, speech, max_segments, expect_two=expect_two)
            )
            recordings.append(_attach_speakers(recording, tracks) if len(tracks) > 1 else recording)
        elif not is_enrolled:
            skipped_durations.append(speech.seconds)
    return recordings, skipped_durations


def _attach_speakers(recording: Recording, tracks: Sequence[SpeakerTrack]) -> Recording:
    speakers = tuple(
        replace(recording, speech=speech, digit_string=recording.digit_string and (waveform, recording.digit_string[1]))
        for waveform, speech in tracks
    )
    return replace(recording, speakers=speakers)


def drop_outliers(is_outlier: BoolArray, recordings: list[Recording], outcome: EnrollmentOutcome) -> list[Recording]:
    """Return the `recordings` for which `is_outlier` is false, and report the others in `outcome.left_out`."""
    outcome.left_out += [
        f"{recording.label}: sounds like someone else" for recording in itertools.compress(recordings, is_outlier)
    ]
    return list(itertools.compress(recordings, ~is_outlier))


def add_fingerprints(retained: RetainedFeatures, recordings: Sequence[Recording]) -> RetainedFeatures:
    """Return `retained` with the fingerprints and landmarks of `recordings` appended, evicting the oldest."""
    fingerprints = [*retained.fingerprints, *(recording.fingerprint for recording in recordings)][-_MAX_FINGERPRINTS:]
    replay_landmarks = np.concatenate([retained.landmarks, *(recording.replay_landmarks for recording in recordings)])
    return replace(
        retained,
        fingerprints=np.array(fingerprints),
        landmarks=replay_landmarks[-_MAX_LANDMARK_SECONDS * landmarks.MAX_LANDMARKS_PER_SECOND :],
    )
