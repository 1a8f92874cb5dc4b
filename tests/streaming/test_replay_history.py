"""The audio of an accepted stream that the replay check matches, and the audio that it stores."""

import subprocess
import sys

import numpy as np
import pytest
import soundfile

from speakerver.audio.live import LiveAudio
from speakerver.streaming.analysis import DecisionTask, join_windows

RATE, BASS = 16_000, "synthetic-bass"


@pytest.fixture(scope="module")
def recordings(demo_directory):
    return [soundfile.read(file, dtype="float32")[0] for file in sorted((demo_directory / "test" / BASS).iterdir())]


def verify_fresh(verifier, samples):
    return verifier.verify(BASS, samples, sample_rate=RATE, fresh=True).code


@pytest.mark.parametrize(("chunk_count", "max_entry_count"), [(1, 1), (100, 4)])
def test_audio_after_verdict_is_added_to_history(verifier, recordings, chunk_count, max_entry_count):
    stream = verifier.stream(BASS, sample_rate=RATE, fresh=True)
    for chunk in np.array_split(np.concatenate(recordings[:4]), chunk_count):
        verdict = stream.feed(chunk)
    assert verdict.accepted and verdict.speech_seconds < 3
    assert verify_fresh(verifier, recordings[2]) == "heard-before"
    assert stream.finish() is verdict
    assert verify_fresh(verifier, recordings[3]) == "heard-before"
    assert len(verifier.store.open_history(BASS).read_items()) <= max_entry_count


@pytest.mark.parametrize(("name", "fresh"), [(BASS, False), ("synthetic-alto", True)])
def test_history_stays_empty_without_fresh_acceptance(verifier, recordings, name, fresh):
    stream = verifier.stream(name, sample_rate=RATE, fresh=fresh)
    for samples in recordings * 3:
        stream.feed(samples)
    assert not stream.is_listening
    stream.finish()
    assert verifier.store.open_history(name).read_items() == []


def test_verdict_is_unchanged_if_speaker_is_deleted_afterwards(verifier, recordings):
    stream = verifier.stream(BASS, sample_rate=RATE, fresh=True)
    verdict = stream.feed(np.concatenate(recordings[:2]))
    verifier.delete(BASS)
    assert verdict.accepted and stream.feed(np.concatenate(recordings[2:4])) is verdict
    assert verifier.store.state.database.fetch_rows("SELECT * FROM history") == []


@pytest.mark.parametrize("source", ["pipe", "file"])
def test_command_adds_buffered_input_to_history(verifier, store, recordings, tmp_path, source):
    soundfile.write(path := tmp_path / "call.wav", np.concatenate(recordings[:4]), RATE)
    command = [sys.executable, "-m", "speakerver", "verify", BASS, "-", "--fresh", "--store", store]
    with path.open("rb") as file:
        subprocess.run(command, check=True, **({"input": file.read()} if source == "pipe" else {"stdin": file}))
    assert verify_fresh(verifier, recordings[3]) == "heard-before"


def test_command_does_not_wait_for_open_pipe(store, recordings):
    command = [sys.executable, "-m", "speakerver", "verify", BASS, "-", "--fresh", "--store", store]
    with subprocess.Popen([*command, "--raw", "s16le", "--rate", str(RATE)], stdin=subprocess.PIPE) as process:
        process.stdin.write((np.concatenate(recordings[:2]) * 32767).astype("<i2").tobytes())
        process.stdin.flush()
        assert process.wait(120) == 0


def test_join_windows_runs_vad_on_each_window(verifier, recordings):
    quiet_window = recordings[0] / 300
    utterance = join_windows([recordings[1], quiet_window], 3)
    assert utterance.speech.segments[-1].frame_indices[0] >= len(recordings[1]) // 160
    for segment in utterance.speech.segments:
        np.testing.assert_array_equal(
            utterance.waveform.reshape(-1, 160)[segment.frame_indices].ravel(), segment.samples
        )


def test_decision_task_windows_match_scored_windows(verifier, demo_directory, recordings):
    other_voice = [soundfile.read(file)[0] for file in sorted((demo_directory / "test/synthetic-baritone").iterdir())]
    entry = verifier.store.read_entry(BASS)
    decoder, scored_sizes = verifier.create_decoder(entry, LiveAudio(RATE, 60), far=0.01, prompt=None), []
    decoder.feed_chunk(np.concatenate([*other_voice[:2], *recordings * 2]))
    while not isinstance(task := decoder.get_next_task(), DecisionTask):
        decoder.apply_result(result := verifier.run_task(entry, task))
        scored_sizes += [len(task.samples)] * bool(result.accumulator.seconds)
    window_sizes = [len(window) for window in np.split(task.samples, task.window_ends) if len(window)]
    assert len(window_sizes) > 1 and set(window_sizes) <= set(scored_sizes)
