"""Monitoring for a speaker change and enrollment from a stream, in Python and on standard input."""

import json

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner
from telephony_clients import encode_audio, split_frames

from speakerver.cli import cli
from speakerver.errors import AudioError, InputError, SpeakerExistsError

BASS = "synthetic-bass"


@pytest.fixture(scope="module")
def read_speech(demo_directory):
    def read_speech(voice, count, part="test"):
        files = sorted((demo_directory / part / f"synthetic-{voice}").iterdir())[:count]
        return np.concatenate([soundfile.read(file, dtype="float32")[0] for file in files])

    return read_speech


def monitor_audio(verifier, chunks, **options):
    stream = verifier.stream(BASS, sample_rate=16_000, monitor=True, **options)
    for chunk in chunks:
        stream.feed(chunk)
    return stream.finish(), stream.monitor_result


def test_monitor_detects_change_independently_of_chunk_size(verifier, read_speech):
    first_part = read_speech("bass", 2)
    audio = encode_audio(np.append(first_part, read_speech("soprano", 6)), "PCM_16", 16_000)
    verdict, result = monitor_audio(verifier, [audio], encoding="s16le")
    assert verdict.accepted and (result.changed, result.code) == (True, "voice-changed")
    assert len(first_part) / 16_000 < result.audio_seconds < len(audio) / 32_000
    assert monitor_audio(verifier, split_frames(audio, 1001), encoding="s16le") == (verdict, result)


def test_monitor_outlasts_max_seconds_and_tolerates_brief_crosstalk(verifier, read_speech):
    audio = np.concatenate([read_speech("bass", 3), read_speech("soprano", 1), read_speech("bass", 5)])
    verdict, result = monitor_audio(verifier, [audio], max_seconds=5)
    assert verdict.accepted and not result.changed and result.speech_seconds > 5
    assert result.audio_seconds == pytest.approx(len(audio) / 16_000, abs=0.01)


def test_rejected_stream_is_not_monitored(verifier, read_speech):
    verdict, result = monitor_audio(verifier, [read_speech("soprano", 3)])
    assert (verdict.decision, result) == ("reject", None)


def test_enrollment_stream_ends_at_speech_seconds(verifier, read_speech):
    verifier.delete(BASS)
    stream = verifier.enroll_stream("new", sample_rate=16_000, speech_seconds=10, consent="form 7")
    chunks = np.array_split(np.concatenate([read_speech("bass", 10, "enroll"), read_speech("soprano", 6)]), 200)
    result = next(filter(None, map(stream.feed, chunks)))
    assert result.enough and result.speech_seconds == pytest.approx(10, abs=1.5)
    assert not stream.is_listening and stream.finish() is result
    assert verifier.show("new").consent.reference == "form 7"
    assert verifier.verify("new", read_speech("bass", 2), sample_rate=16_000)
    assert not verifier.verify("new", read_speech("soprano", 2), sample_rate=16_000)


def test_short_enrollment_stream_keeps_existing_profile(verifier, read_speech):
    expected_info = verifier.show(BASS)
    with pytest.raises(SpeakerExistsError):
        verifier.enroll_stream(BASS, sample_rate=16_000)
    with pytest.raises(InputError, match="`speech_seconds` must be from 10 to 60"):
        verifier.enroll_stream("new", sample_rate=16_000, speech_seconds=float("nan"))
    stream = verifier.enroll_stream(BASS, sample_rate=16_000, replace=True, allow_voice_only=True)
    assert stream.feed(read_speech("soprano", 2)) is None
    with pytest.raises(AudioError, match="requires 8 s; nothing was enrolled"):
        stream.finish()
    assert verifier.show(BASS) == expected_info


def test_commands_enroll_and_monitor_standard_input(store, read_speech):
    def run_command(samples, *arguments):
        options = ["--raw", "mulaw", "--rate", "8000", "--json", "--store", str(store)]
        result = CliRunner().invoke(cli, [*arguments, *options], input=encode_audio(samples, "ULAW"))
        return result.exit_code, [json.loads(line) for line in result.stdout.splitlines()]

    exit_code, [[enrollment]] = run_command(read_speech("bass", 10, "enroll"), "enroll", "-", "--speaker", "new")
    assert (exit_code, enrollment["status"], enrollment["enough"]) == (0, "enrolled", True)
    for voice, expected in [("bass", (0, "voice-unchanged")), ("soprano", (1, "voice-changed"))]:
        audio = np.append(read_speech("bass", 2), read_speech(voice, 6))
        exit_code, (verdict, result) = run_command(audio, "verify", "new", "-", "--monitor")
        assert (verdict["decision"], exit_code, result["code"]) == ("accept", *expected)
    assert run_command(audio, "enroll", "-") == (2, [])
