"""The conditions for adding recordings to a profile and for replacing it, with stubbed scores."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from speakerver.enrollment import reenrollment, screening
from speakerver.enrollment.request import EnrollmentOutcome, SourceProfile
from speakerver.errors import InputError
from speakerver.features.vad import Speech
from speakerver.models.calibration import Calibration
from speakerver.models.profile import Profile, RetainedFeatures, SpeakerInfo
from speakerver.replay.fingerprint import FINGERPRINT_SIZE

# The thresholds are those at false-accept rates of 0.3, 0.1, 0.01 and 0.001.
CALIBRATION = Calibration({"llr": 1.0}, thresholds=[1.0, 2.0, 4.0, 6.0])


@pytest.mark.parametrize(
    ("scores", "expected_outliers"),
    [
        ([3.4], [True]),  # the thresholds are 1 and 3.48
        ([3.55], [False]),
        ([2.0, 2.0, 0.9], [False, False, True]),
        ([1.5, 1.5], [True, True]),
        ([9.0, 1.5, 1.5], [False, True, True]),
        ([9.0, None], [False, True]),
    ],
)
def test_added_recordings_must_verify_alone_or_jointly(monkeypatch, scores, expected_outliers):
    """Each stub segment is its own score, or None without speech. A concatenation scores their sum."""
    monkeypatch.setattr(screening, "score_probe", lambda model, speakers, segments: [sum(segments)])
    monkeypatch.setattr(screening, "SpeakerBatch", lambda model, speakers: None)
    monkeypatch.setattr(screening, "encode_speech", lambda model, speech: tuple(filter(None, speech.segments)))
    recordings = [Speech((score,), 2.0) for score in scores]
    outliers = screening.find_unverified_recordings(SimpleNamespace(calibration=CALIBRATION), None, recordings)
    assert outliers.tolist() == expected_outliers


def create_profile(speaker_id, speech_seconds=20.0, **fields):
    info = SpeakerInfo("ana", speaker_id, speech_seconds, 1, "", [], [], [], None)
    retained = RetainedFeatures((), np.zeros((0, FINGERPRINT_SIZE)))
    return Profile(replace(info, **fields), None, {}, retained)


def test_reenrollment_drops_outliers_and_raises_above_outlier_limit(monkeypatch):
    recordings = [
        SimpleNamespace(label=index, fingerprint=np.zeros(FINGERPRINT_SIZE), speech=Speech(seconds=2.0))
        for index in range(4)
    ]
    previous_profile = SourceProfile(None, create_profile("old"))
    monkeypatch.setattr(screening, "find_unverified_recordings", lambda *args: np.arange(4) < 1)
    verified = reenrollment.filter_verified_recordings(previous_profile, recordings, EnrollmentOutcome())
    assert [recording.label for recording in verified] == [1, 2, 3]
    monkeypatch.setattr(screening, "find_unverified_recordings", lambda *args: np.arange(4) < 2)
    with pytest.raises(InputError, match="do not verify"):
        reenrollment.filter_verified_recordings(previous_profile, recordings, EnrollmentOutcome())


@pytest.mark.parametrize(("old_seconds", "min_seconds"), [(6.0, 3.0), (60.0, 8.0)])
def test_reenrollment_requires_minimum_duration(old_seconds, min_seconds):
    info = create_profile("old", old_seconds).info
    reenrollment.check_speech_duration(info, min_seconds)
    with pytest.raises(InputError, match="would replace"):
        reenrollment.check_speech_duration(info, min_seconds - 0.1)


def test_reenrollment_keeps_digit_state_and_replay_landmarks():
    old = create_profile("old", missing_digits="7", voice_only_until_complete=True)
    old = replace(old, retained=replace(old.retained, landmarks=np.array([[3, 5]], np.uint8)))
    profile = reenrollment.inherit_profile_state(old, create_profile("new"), [])
    assert (profile.info, profile.retained.landmarks.tolist()) == (old.info, [[3, 5]])
