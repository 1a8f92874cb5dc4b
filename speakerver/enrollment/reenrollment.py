"""Re-enrollment: replace a speaker's profile on an old model with one on a new model."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from speakerver.enrollment import screening
from speakerver.enrollment.recordings import Recording, add_fingerprints, drop_outliers
from speakerver.enrollment.request import EnrollmentOutcome, SourceProfile
from speakerver.errors import InputError
from speakerver.models.profile import RECOMMENDED_SECONDS, Profile, SpeakerInfo
from speakerver.replay.fingerprint import is_duplicate


def filter_verified_recordings(
    source: SourceProfile, recordings: list[Recording], outcome: EnrollmentOutcome
) -> list[Recording]:
    """Return the `recordings` that `source` was enrolled with, or that verify against it."""
    model, profile = source
    is_outlier = np.array(
        [not is_duplicate(recording.fingerprint, list(profile.retained.fingerprints)) for recording in recordings], bool
    )
    speech = [recording.speech for recording in recordings]
    new_speech = list(itertools.compress(speech, is_outlier))
    is_outlier[is_outlier.copy()] = screening.find_unverified_recordings(model, profile.speaker_model, new_speech)
    if screening.exceeds_outlier_limit(is_outlier, speech):
        raise InputError(
            f"the recordings do not verify as {profile.info.name!r} on the old model; "
            "if the speaker is correct, use `force`"
        )
    return drop_outliers(is_outlier, recordings, outcome)


def check_speech_duration(old: SpeakerInfo, seconds: float) -> None:
    """Raise `InputError` if `seconds` is below both `RECOMMENDED_SECONDS` and half of `old.speech_seconds`."""
    if seconds < min(RECOMMENDED_SECONDS, old.speech_seconds / 2):
        raise InputError(
            f"{seconds:.1f} s of speech would replace the {old.speech_seconds:.1f} s of {old.name!r}; "
            "provide more speech, or use `force`"
        )


def inherit_profile_state(old: Profile, new: Profile, recordings: Sequence[Recording]) -> Profile:
    """Return `new` with the id, digit model, fingerprints and landmarks of `old`, plus those of new `recordings`."""
    known_fingerprints = list(old.retained.fingerprints) if len(old.retained.landmarks) else []
    new_recordings = [
        recording for recording in recordings if not is_duplicate(recording.fingerprint, known_fingerprints)
    ]
    retained = replace(new.retained, fingerprints=old.retained.fingerprints, landmarks=old.retained.landmarks)
    inherited_fields = {
        field: getattr(old.info, field) for field in ("id", "missing_digits", "voice_only_until_complete")
    }
    return Profile(
        replace(new.info, **inherited_fields), new.speaker_model, old.digits, add_fingerprints(retained, new_recordings)
    )
