"""Recordings with two speakers, made of the demo voices."""

import numpy as np
import pytest

from speakerver import pipeline
from speakerver.audio.waveform import DecodeOptions
from speakerver.backends import diarization
from speakerver.errors import InputError
from speakerver.features import vad

BASS, ALTO, TENOR, SOPRANO = (f"synthetic-{voice}" for voice in ("bass", "alto", "tenor", "soprano"))
RATE = 16_000


@pytest.fixture(scope="module")
def read_turns(demo_directory):
    def read_turns(speaker, part="test"):
        return [DecodeOptions().load(file) for file in sorted((demo_directory / part / speaker).iterdir())]

    return read_turns


@pytest.fixture(scope="module")
def create_call(read_turns):
    """Returns two turns of each speaker, of three recordings each, alternating."""

    def create_call(*speakers, part="test", offset=0):
        turns = [np.roll(np.array(read_turns(name, part), object), -offset)[:6] for name in speakers]
        return np.concatenate([clip for start in (0, 3) for clips in turns for clip in clips[start : start + 3]])

    return create_call


def test_tracks_separate_the_speakers(verifier, read_turns):
    first, second = np.concatenate(read_turns(BASS)), np.concatenate(read_turns(ALTO)[:4])
    waveform = np.append(first, second)
    tracks = diarization.split_speakers(verifier.model, waveform, vad.detect_speech(waveform))
    energy_fractions = [
        np.square(track.waveform[: len(first)]).sum() / np.square(track.waveform).sum() for track in tracks
    ]
    assert energy_fractions == pytest.approx([1, 0], abs=0.1)


@pytest.mark.parametrize("speaker", [BASS, ALTO, TENOR])
def test_one_speaker_is_not_split(verifier, read_turns, speaker):
    assert verifier.verify(speaker, np.concatenate(read_turns(speaker)), sample_rate=RATE).speaker_count == 1


def test_each_speaker_is_verified_at_a_corrected_threshold(verifier, create_call):
    verdicts = [verifier.verify(name, create_call(BASS, ALTO), sample_rate=RATE) for name in (BASS, ALTO, TENOR)]
    assert [(verdict.accepted, verdict.speaker_count) for verdict in verdicts] == [(True, 2), (True, 2), (False, 2)]
    assert verdicts[0].threshold == pytest.approx(verifier.model.calibration.compute_threshold(0.005), abs=1e-4)


def test_speaker_below_the_minimum_fraction_is_not_accepted(verifier, read_turns):
    major, minor = read_turns(BASS, "enroll") + read_turns(BASS), read_turns(ALTO)[:3]
    verdict = verifier.verify(ALTO, np.concatenate(major + minor), sample_rate=RATE)
    assert sum(map(len, minor)) / sum(map(len, major + minor)) < pipeline.MIN_SPEECH_FRACTION
    assert (verdict.decision, verdict.speaker_count) == ("reject", 2)
    assert verifier.verify(ALTO, np.concatenate(minor), sample_rate=RATE).accepted


def test_identification_ranks_each_name_once(verifier, create_call):
    result = verifier.identify(create_call(BASS, ALTO), sample_rate=RATE)
    names = [candidate.speaker for candidate in result.ranking]
    assert (set(names[:2]), len(set(names)), result.speaker_count) == ({BASS, ALTO}, 5, 2)


def test_second_speaker_on_a_watchlist_rejects_the_claim(verifier, demo_directory, create_call):
    verifier.enroll("case-1", demo_directory / "enroll" / ALTO, watchlist="fraud")
    assert verifier.verify(BASS, create_call(BASS, ALTO), sample_rate=RATE).code == "watchlist-match"


def test_replay_check_remembers_both_speakers(verifier, create_call):
    call = create_call(BASS, ALTO)
    assert [verifier.verify(BASS, call, sample_rate=RATE, fresh=True).code for _ in range(2)] == [
        "match",
        "heard-before",
    ]


def test_enrollment_selects_the_speaker_common_to_the_calls(verifier, read_turns, create_call):
    calls = [create_call(other, BASS, part="enroll", offset=6 * index) for index, other in enumerate((ALTO, SOPRANO))]
    result = verifier.enroll("customer", calls, sample_rate=RATE)
    assert [message.endswith("by a second speaker") for message in result.left_out] == [True, True]
    accepted = [verifier.verify("customer", read_turns(name)[0], sample_rate=RATE).accepted for name in (BASS, ALTO)]
    assert accepted == [True, False]


@pytest.mark.parametrize("call_count", [1, 2])
def test_enrollment_from_calls_of_the_same_two_speakers_is_refused(verifier, create_call, call_count):
    calls = [create_call(ALTO, BASS, part="enroll", offset=6 * index) for index in range(call_count)]
    with pytest.raises(InputError, match="holds two speakers"):
        verifier.enroll("customer", calls, sample_rate=RATE)


def test_addition_selects_the_enrolled_speaker(verifier, read_turns, create_call):
    seconds = verifier.show(BASS).speech_seconds
    result = verifier.enroll(BASS, [create_call(ALTO, BASS)], sample_rate=RATE, add=True)
    expected_seconds = vad.detect_speech(np.concatenate(read_turns(BASS)[:6])).seconds
    assert result.speech_seconds - seconds == pytest.approx(expected_seconds, rel=0.2)
    assert not verifier.verify(BASS, read_turns(ALTO)[0], sample_rate=RATE).accepted
