import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soxr
from hypothesis import given
from hypothesis import strategies as st
from measure_replay import SOX, apply_codec, prepend_noise, run_filter

from speakerver import Verifier
from speakerver.audio import augment
from speakerver.audio.waveform import DecodeOptions
from speakerver.features import vad
from speakerver.models.profile import RetainedFeatures
from speakerver.replay.detector import ReplayDetector
from speakerver.replay.index import LandmarkIndex
from speakerver.replay.landmarks import (
    MAX_LANDMARKS_PER_SECOND,
    detect_speech_frames,
    encode_landmarks,
    extract_excerpts,
    find_landmarks,
)
from speakerver.replay.matching import COPY_THRESHOLD, compute_copy_score

BASS = "synthetic-bass"


@pytest.fixture(scope="module")
def recordings(demo_directory):
    return [DecodeOptions().load(file) for file in sorted((demo_directory / "test" / BASS).iterdir())]


def score_copy(history, samples):
    return compute_copy_score(extract_excerpts(samples, detect_speech_frames(samples, 60)), [LandmarkIndex(history)])


def create_detector(history):
    return ReplayDetector(RetainedFeatures((), np.zeros(0)), history)


def build_history(recordings):
    return [find_landmarks(samples, 30) for samples in recordings]


def generate_noise(seconds, level):
    return level * np.random.default_rng(0).standard_normal(int(seconds * 16_000), np.float32)


def shift_pitch(samples, factor):
    return run_filter(f"{SOX} pitch {1200 * np.log2(factor)}", samples)


@pytest.mark.parametrize(
    "transform",
    [
        lambda samples: apply_codec(samples, "WAV", "GSM610", 8000),
        lambda samples: np.clip(20 * samples[5001:-7000], -1, 1),
        lambda samples: augment.simulate_channel(samples, "room", np.random.default_rng(0)),
        lambda samples: np.concatenate([samples[::-1], np.zeros(80_000, np.float32), samples]),
    ],
    ids=["coded", "cut and clipped", "reverberant", "after non-speech"],
)
def test_distorted_copy_is_detected(recordings, transform):
    assert score_copy(build_history(recordings[:2]), transform(recordings[1])) > COPY_THRESHOLD


@pytest.mark.skipif(not shutil.which("sox"), reason="needs sox")
@pytest.mark.parametrize("factor", [0.9, 0.94, 0.985, 1.04, 1.1])
@pytest.mark.parametrize(
    "transform",
    [
        lambda samples, factor: soxr.resample(samples, factor, 1),
        shift_pitch,
        lambda samples, factor: run_filter(f"{SOX} tempo -s {factor}", samples),
    ],
    ids=["speed", "pitch", "tempo"],
)
def test_copy_with_changed_speed_or_pitch_is_detected(recordings, transform, factor):
    assert score_copy(build_history(recordings[:4]), transform(recordings[1], factor)) > COPY_THRESHOLD


@pytest.mark.parametrize("factor", [1, 0.94, 1.04])
def test_landmarks_of_released_version_are_recognized(recordings, factor):
    """The file is the history row that commit 4847315 writes for the second recording."""
    history = [np.fromfile(Path(__file__).with_name("released.landmarks"), np.uint8).reshape(-1, 2)]
    assert score_copy(history, soxr.resample(recordings[1], factor, 1)) > COPY_THRESHOLD
    assert score_copy(history, recordings[1][::-1]) < COPY_THRESHOLD


@pytest.mark.parametrize("speaker", ["s05", "s18", "s25"])
def test_repeated_passphrase_is_not_a_copy(shared_directory, speaker):
    """These speakers have the most similar repetitions in the set."""
    audio = [DecodeOptions().load(file) for file in sorted((shared_directory / "speech/months").glob(f"*/{speaker}/*"))]
    history = build_history(audio)
    assert (
        max(score_copy(history[:index] + history[index + 1 :], audio[index]) for index in range(len(audio)))
        < COPY_THRESHOLD
    )


def test_shared_hum_is_not_a_copy(recordings):
    def add_hum(samples):
        phases = 2 * np.pi * np.arange(len(samples))[:, None] * np.arange(300, 1900, 100) / 16_000
        return (samples + 0.05 * samples.std() * np.sin(phases).sum(1)).astype(np.float32)

    assert score_copy(build_history([add_hum(recordings[1][::-1])]), add_hum(recordings[1])) < COPY_THRESHOLD


@pytest.mark.parametrize(
    "prefix",
    [
        prepend_noise,
        lambda samples: np.append(generate_noise(310, 1e-5), samples),
        lambda samples: np.append(generate_noise(1, 3 * samples.std()), samples),
    ],
    ids=["32 s of noise", "310 s of silence", "loud burst"],
)
def test_copy_is_detected_with_noise_before_copy_or_original(recordings, prefix):
    padded = prefix(recordings[1])
    for original, copy in ((recordings[1], padded), (padded, recordings[1])):
        detector = create_detector(InMemoryHistory())
        assert [detector.admit_recording(samples, vad.detect_speech(samples)) for samples in (original, copy)] == [
            True,
            False,
        ]


def test_verify_rejects_replay_after_long_noise(verifier, recordings):
    options = {"sample_rate": 16_000, "fresh": True, "far": 0.3}
    assert verifier.verify(BASS, recordings[0], **options).accepted
    assert verifier.verify(BASS, prepend_noise(recordings[0]), **options).code == "heard-before"


def test_landmarks_cover_speech_after_long_noise(recordings):
    assert score_copy([find_landmarks(prepend_noise(recordings[1]), 30)], recordings[1]) > COPY_THRESHOLD


def test_unscored_speech_is_stored_but_not_matched(recordings):
    detector = create_detector(InMemoryHistory())
    samples = np.concatenate([recordings[0], recordings[1][::-1], recordings[1][::-1], recordings[1][::-1]])
    speech = vad.detect_speech(samples)
    assert detector.admit_recording(samples, vad.Speech(speech.segments[-1:]))
    assert not detector.admit_recording(recordings[0], vad.detect_speech(recordings[0]))
    samples = np.append(recordings[0], recordings[0][::-1])
    frame_indices = np.arange(len(recordings[0]) // 160 + 10, len(samples) // 160)
    assert detector.admit_recording(
        samples, vad.Speech((vad.Segment(recordings[0][::-1], frame_indices=frame_indices),))
    )


def test_detector_admits_real_speech_once_and_rejects_splice(shared_directory):
    files = sorted((shared_directory / "speech/digits").glob("*/s02/*"))
    audio, history = [DecodeOptions().load(file) for file in files], InMemoryHistory()
    detector = create_detector(history)
    assert all(detector.admit_recording(samples, vad.detect_speech(samples)) for samples in audio)
    assert not any(detector.admit_recording(samples, vad.detect_speech(samples)) for samples in audio)
    splice = np.concatenate([samples[: len(samples) // 4] for samples in audio[:6]])
    assert not detector.admit_recording(splice, vad.detect_speech(splice))
    assert len(history.items) == len(audio)


@given(st.integers(0, 40_000), st.sampled_from([0, 1e-9, 1]), st.floats(0.1, 2))
def test_landmark_count_is_bounded_and_score_is_finite(recordings, length, level, seconds):
    samples = level * np.random.default_rng(length).standard_normal(length, np.float32)
    excerpts = extract_excerpts(samples, np.arange(length // 256))
    assert np.isfinite(compute_copy_score(excerpts, [LandmarkIndex([encode_landmarks(excerpts)])]))
    assert (
        len(find_landmarks(np.tile(recordings[0], 2)[:length] + samples, seconds)) <= MAX_LANDMARKS_PER_SECOND * seconds
    )


class InMemoryHistory:
    """A history in which `concurrent_entry` is written by another process just before the next addition."""

    def __init__(self, concurrent_entry=None):
        self.items, self.count, self.concurrent_entry = [], 0, concurrent_entry

    def add_item(self, data, *, keep):
        for entry in filter(None, (self.concurrent_entry, data)):
            self.count += 1
            self.items = [*self.items, (self.count, entry)][-keep:]
        return self.count

    def read_items(self, after=0):
        return [item for item in self.items if item[0] > after]


def test_detector_rejects_copy_of_concurrently_written_entry(recordings):
    history = InMemoryHistory(concurrent_entry=find_landmarks(recordings[0], 30).tobytes())
    assert not create_detector(history).admit_recording(recordings[0], vad.detect_speech(recordings[0]))


@pytest.mark.parametrize(("name", "limit"), [("MAX_HISTORY_RECORDINGS", 3), ("MAX_HISTORY_LANDMARKS", 1500)])
def test_history_evicts_oldest_recordings(monkeypatch, name, limit):
    monkeypatch.setattr(f"speakerver.replay.detector.{name}", limit)
    detector = create_detector(InMemoryHistory())
    noises = np.random.default_rng(0).standard_normal((20, 32_000), np.float32)
    assert all(detector.admit_recording(noise, vad.Speech((vad.Segment(noise),))) for noise in noises)
    assert [
        detector.admit_recording(noises[index], vad.Speech((vad.Segment(noises[index]),))) for index in (19, 17, 0)
    ] == [
        False,
        False,
        True,
    ]


def test_enrolled_recording_is_still_a_replay_after_the_history_is_reindexed(recordings):
    samples = recordings[0]
    noise_landmarks = find_landmarks(np.random.default_rng(0).standard_normal(16_000, np.float32), 1)
    rows = [(number, noise_landmarks.tobytes()) for number in range(1, 21)]
    history = SimpleNamespace(read_items=lambda after: rows[after:], add_item=lambda data, keep: len(rows) + 1)
    enrolled = RetainedFeatures((), np.zeros(0), find_landmarks(samples, 30))
    assert not ReplayDetector(enrolled, history).admit_recording(samples, vad.detect_speech(samples))


def test_fresh_rejects_enrolled_and_accepted_recordings(run_cli, store, verifier, demo_directory):
    enrolled, test = (demo_directory / part / BASS / "00.flac" for part in ("enroll", "test"))
    assert verifier.verify(BASS, enrolled)
    assert verifier.verify(BASS, enrolled, fresh=True).reason == "the voice matches, but the recording was heard before"
    assert verifier.verify(BASS, test, prompt="1111", fresh=True).code == "wrong-digits"
    assert [run_cli("verify", BASS, test, "--fresh", "--store", store).exit_code for _ in range(2)] == [0, 1]
    assert verifier.verify(BASS, test, fresh=True).code == "heard-before"
    assert verifier.score([(BASS, test)])[0].accepted


def test_concurrent_copies_are_accepted_once(store, recordings):
    def verify_recording(_):
        with Verifier(store) as verifier:
            return verifier.verify(BASS, recordings[0], sample_rate=16_000, fresh=True).code

    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(verify_recording, range(4))) == ["heard-before"] * 3 + ["match"]


def test_profile_without_landmarks_detects_replay_by_fingerprint(verifier, demo_directory, recordings):
    profile = verifier.store.read_profile(BASS)
    format_1_profile = replace(
        profile, retained=RetainedFeatures(profile.retained.groups, profile.retained.fingerprints)
    )
    verifier.store.save_profiles(verifier.model, [(format_1_profile, verifier.store.find_revision(BASS))])
    verifier.enroll(BASS, recordings[0], sample_rate=16_000, add=True)
    copy = soxr.resample(DecodeOptions().load(demo_directory / "enroll" / BASS / "03.flac"), 16_000, 22_050)
    assert verifier.verify(BASS, copy, sample_rate=22_050, fresh=True).code == "heard-before"
