"""The steps of an enrollment: read, screen, learn the digits, and train."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np

from speakerver.enrollment import reenrollment, screening
from speakerver.enrollment.recordings import (
    MAX_PROMPTED_SECONDS,
    Recording,
    add_fingerprints,
    drop_outliers,
)
from speakerver.enrollment.request import EnrollmentOutcome, EnrollmentRequest
from speakerver.enrollment.second_speaker import read_target_recordings
from speakerver.enrollment.speaker_model import train_speaker_model
from speakerver.enrollment.subdirectories import check_subdirectory_voices
from speakerver.enrollment.training import TrainedGroup
from speakerver.errors import InputError
from speakerver.models.model import Model
from speakerver.models.profile import Profile, RetainedFeatures, SpeakerInfo
from speakerver.prompts import DigitModel, parse_digits
from speakerver.prompts.enrollment import train_digit_model
from speakerver.prompts.model import MAX_DIGITS

MIN_SECONDS = 0.5


def build_profile(model: Model, request: EnrollmentRequest) -> EnrollmentOutcome:
    """Return the outcome of `request`. Its `profile` is None if there is too little speech or a check fails."""
    outcome, previous, source = EnrollmentOutcome(), request.previous, request.source_profile
    try:
        recordings, skipped_durations = read_target_recordings(model, request, outcome)
        if source and not request.force:
            recordings = reenrollment.filter_verified_recordings(source, recordings, outcome)
        if not request.force:
            recordings = _screen_recordings(model, request, recordings, outcome)
        seconds = sum(recording.speech.seconds for recording in recordings)
        if not recordings or (not previous and seconds < MIN_SECONDS):
            return outcome
        if source and not request.force:
            reenrollment.check_speech_duration(source.profile.info, seconds)
        digits = None if request.texts is None else _learn_digits(model, request, recordings, outcome)
    except InputError as error:
        outcome.error = error
        return outcome
    new_recordings = [recording for recording in recordings if not recording.is_enrolled]
    profile = _train_profile(model, request, new_recordings, skipped_durations) if new_recordings else previous
    assert profile is not None
    if source:
        profile = reenrollment.inherit_profile_state(source.profile, profile, recordings)
    info = replace(profile.info, updated=datetime.now(UTC).isoformat(timespec="seconds"))
    if digits:
        stays_voice_only = bool(digits.missing_digits and previous and not previous.info.prompted)
        info = replace(info, missing_digits=digits.missing_digits, voice_only_until_complete=stays_voice_only)
    outcome.profile = replace(profile, info=info, digits=digits.to_arrays() if digits else profile.digits)
    return outcome


def _train_profile(
    model: Model, request: EnrollmentRequest, recordings: list[Recording], skipped_durations: list[float]
) -> Profile:
    """Return a profile trained on `recordings` and `request.previous`, whose digit model it keeps."""
    previous, utterances = request.previous, [recording.speech for recording in recordings]
    speaker_model, groups = train_speaker_model(model, utterances, previous, auto=request.auto)
    retained = previous.retained if previous else RetainedFeatures((), np.zeros(0))
    retained = add_fingerprints(replace(retained, groups=tuple(group.retained for group in groups)), recordings)
    longest_runs = [max(group.results, key=lambda result: result.epochs) for group in groups]
    info = previous.info if previous else SpeakerInfo(request.name, secrets.token_hex(16), 0, 0, "", [], [], [], None)
    seconds = info.speech_seconds + sum(speech.seconds for speech in utterances) + sum(skipped_durations)
    info = replace(
        info,
        speech_seconds=round(seconds, 2),
        recordings=info.recordings + len(recordings) + len(skipped_durations),
        networks=list(map(_format_network_shape, groups)),
        epochs=[int(result.epochs) for result in longest_runs],
        stopped=[result.stopped for result in longest_runs],
    )
    return Profile(info, speaker_model, previous.digits if previous else {}, retained)


def _format_network_shape(group: TrainedGroup) -> str:
    count, shape = len(group.results), "-".join(map(str, group.results[0].network.shape))
    return shape if count == 1 else f"{count} × {shape}"


def _screen_recordings(
    model: Model, request: EnrollmentRequest, recordings: list[Recording], outcome: EnrollmentOutcome
) -> list[Recording]:
    """Return `recordings` without those of other speakers. Raises `InputError` if these exceed the outlier limit."""
    speech = [recording.speech for recording in recordings]
    if request.previous:
        is_outlier = screening.find_unverified_recordings(model, request.previous.speaker_model, speech)
        is_outlier &= np.array([not recording.is_enrolled for recording in recordings], bool)
        is_refused = screening.exceeds_outlier_limit(is_outlier, speech)
        message = f"the added speech does not verify as {request.name!r}; if the speaker is correct, use `force`"
    else:
        is_outlier = screening.find_outlier_recordings(model, speech)
        check_subdirectory_voices(model, request, recordings, is_outlier)
        is_refused = screening.has_multiple_speakers(model, is_outlier, speech)
        message = f"the recordings of {request.name!r} seem to contain more than one voice; if they do not, use `force`"
    kept = drop_outliers(is_outlier, recordings, outcome)
    if is_refused:
        raise InputError(message)
    return kept


def _learn_digits(
    model: Model, request: EnrollmentRequest, recordings: list[Recording], outcome: EnrollmentOutcome
) -> DigitModel:
    strings = [(recording.label, recording.digit_string) for recording in recordings if recording.digit_string]
    if not strings:
        raise InputError(
            f"no digit can be learned for {request.name!r}: {_explain_unusable_texts(request.texts or ())}"
        )
    previous = DigitModel.from_arrays(request.previous.digits) if request.previous and request.previous.digits else None
    digits, mismatch_indices = train_digit_model([string for _, string in strings], previous, model.config.digits)
    if digits is None:
        raise InputError(
            f"most recordings of {request.name!r} do not say the digits of their texts; "
            "check that each text belongs to its recording, and that the digits were spoken one at a time"
        )
    for label, (_, text) in (strings[index] for index in mismatch_indices):
        outcome.left_out.append(f"{label}: does not seem to say {' '.join(text)}, so only its voice is used")
    return digits


def _explain_unusable_texts(texts: Sequence[str | None]) -> str:
    nonempty = list(filter(None, texts))
    if not nonempty:
        return "none of the recordings has a text"
    if not any(map(parse_digits, nonempty)):
        return (
            f"no text is a string of digits, such as 4827 or 'four eight two seven'; the first is {nonempty[0][:60]!r}"
        )
    return f"no usable recording has at most {MAX_DIGITS} digits and at most {MAX_PROMPTED_SECONDS} s of speech"
