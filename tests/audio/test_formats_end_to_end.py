"""Real speech in common audio formats, through enroll, verify and the service."""

import os
import shutil
import subprocess

import numpy as np
import pytest
import soundfile
from fastapi.testclient import TestClient

from speakerver import Verifier
from speakerver.errors import AudioError, InputError
from speakerver.service.app import create_app
from speakerver.service.policy import Policy
from speakerver.service.runtime import VerificationService

SPEAKERS = ["s01", "s02", "s03"]


@pytest.fixture(scope="module")
def digits(shared_directory):
    return shared_directory / "speech/digits"


@pytest.fixture(scope="module")
def enrolled_verifier(digits, tmp_path_factory):
    with Verifier(tmp_path_factory.mktemp("people") / "store.db") as verifier:
        for name in SPEAKERS:
            verifier.enroll(name, digits / "enroll" / name)
        yield verifier


@pytest.fixture(scope="module")
def post_file(enrolled_verifier, tmp_path_factory):
    """Yield a function that posts a file to a service with a copy of the enrolled store."""
    store = shutil.copy(enrolled_verifier.store.path, tmp_path_factory.mktemp("service"))
    service = VerificationService(store, None, Policy(allow_replay=True, max_failures=100), 1)
    headers = {"Authorization": f"Bearer {service.store.keys.create_role_keys()['admin']}"}
    with TestClient(create_app(service), headers=headers) as client:

        def post_audio(path, file, **fields):
            return client.post(path, data=fields, files={"audio": (file.name, file.read_bytes())})

        post_audio.client = client
        yield post_audio


@pytest.fixture(scope="module", params=SPEAKERS)
def transcoded_files(request, shared_directory, digits, tmp_path_factory):
    if not (shutil.which("ffmpeg") and shutil.which("sox")):
        pytest.skip("needs ffmpeg and sox to make the files")
    original, directory = digits / "test" / request.param / "00.flac", tmp_path_factory.mktemp("forms")
    subprocess.run(["sh", shared_directory / "bench/everyday_files.sh", original, directory], check=True)
    return request.param, original, directory


@pytest.fixture(autouse=True)
def empty_search_path(monkeypatch):
    monkeypatch.setenv("PATH", "")


def create_expected_json(verdict):
    fields = {name: value for name, value in vars(verdict).items() if name != "watchlist_match"}  # only audited
    return {**fields, "locked_seconds": 0, "score": pytest.approx(verdict.score, abs=1e-3)}


def test_every_format_gets_the_decision_of_the_original(enrolled_verifier, post_file, transcoded_files):
    speaker, original, directory = transcoded_files
    expected = enrolled_verifier.verify(speaker, original)
    assert expected.accepted
    files = list((directory / "same").iterdir())
    assert len(files) == 18
    for file in files:
        verdict = enrolled_verifier.verify(speaker, file)
        assert verdict.accepted, file.name
        assert verdict.score == pytest.approx(expected.score, rel=0.15), file.name
        assert post_file("/verify", file, speaker=speaker).json() == create_expected_json(verdict), file.name


def test_telephone_formats_accept_only_the_target_speaker(enrolled_verifier, post_file, transcoded_files):
    speaker, _, directory = transcoded_files
    for file in (directory / "phone").iterdir():
        assert [name for name in SPEAKERS if enrolled_verifier.verify(name, file)] == [speaker], file.name
        assert post_file("/verify", file, speaker=speaker).json()["decision"] == "accept", file.name


def test_non_speech_is_never_accepted_or_enrolled(enrolled_verifier, post_file, transcoded_files):
    speaker, _, directory = transcoded_files
    for file in (directory / "never").iterdir():
        response = post_file("/verify", file, speaker=speaker).json()
        if file.name in ("empty.wav", "text.wav", "cut-header.wav"):
            with pytest.raises(AudioError, match=file.name):
                enrolled_verifier.verify(speaker, file)
            assert response["error"] == "bad-audio", file.name
        else:
            assert enrolled_verifier.verify(speaker, file).decision == response["decision"] == "no-decision", file.name
        with pytest.raises(AudioError, match=file.name):
            enrolled_verifier.enroll("nobody", file)
        assert post_file("/speakers", file, speaker="nobody").json()["error"] == "bad-audio", file.name


def test_enrollment_from_every_format_accepts_the_original(post_file, transcoded_files):
    _, original, directory = transcoded_files
    for file in [*(directory / "same").iterdir(), *(directory / "phone").iterdir()]:
        assert post_file("/speakers", file, speaker="new", replace="true").status_code == 201, file.name
        assert post_file("/verify", original, speaker="new").json()["decision"] == "accept", file.name
    post_file.client.delete("/speakers", params={"speaker": "new"})


def test_transcoded_duplicates_are_enrolled_once(transcoded_files, tmp_path):
    _, original, directory = transcoded_files
    with Verifier(tmp_path / "store.db") as verifier:
        enrollment = verifier.enroll("one", [original, directory / "same"])
    assert (enrollment.recordings, enrollment.unreadable) == (1, [])
    assert sum("repeats" in message for message in enrollment.left_out) == 18


def test_irregular_formats_get_the_decision_of_their_wav_equivalents(
    enrolled_verifier, post_file, shared_directory, digits, tmp_path
):
    if not all(shutil.which(program, path=os.defpath) for program in ("ffmpeg", "sox")):
        pytest.skip("needs ffmpeg and sox to make the files")
    script = [shared_directory / "bench/awkward_files.sh", digits / "test/s01/00.flac", tmp_path]
    subprocess.run(["/bin/sh", *script], check=True, env={"PATH": os.defpath})
    assert [enrolled_verifier.verify("s01", file).accepted for file in (tmp_path / "same").iterdir()] == [True] * 5
    formats = {".ulaw": ["-t", "ul"], ".alaw": ["-t", "al"], ".sln": [], ".gsm": []}
    for file in (tmp_path / "phone").iterdir():
        subprocess.run(
            ["sox", *formats[file.suffix], "-r", "8000", file, "-e", "signed", "-b", "16", tmp_path / "twin.wav"],
            check=True,
            env={"PATH": os.defpath},
        )
        expected = enrolled_verifier.verify("s01", tmp_path / "twin.wav")
        assert post_file("/verify", file, speaker="s01").json() == create_expected_json(expected), file.name


def test_outlier_recording_is_excluded_from_enrollment(digits, tmp_path):
    outlier = digits / "enroll/s02/00.flac"
    with Verifier(tmp_path / "store.db") as verifier:
        enrollment = verifier.enroll("s01", [digits / "enroll/s01", outlier])
        assert enrollment.left_out == [f"{outlier}: sounds like someone else"]
        with pytest.raises(InputError, match="does not verify as"):
            verifier.enroll("s01", outlier, add=True)


def test_single_digit_gets_a_decision(enrolled_verifier, digits):
    samples, rate = soundfile.read(digits / "test/s01/00.flac")
    short = enrolled_verifier.verify("s01", samples[: len(samples) // 4], sample_rate=rate)
    assert short.decision != "no-decision"
    assert abs(short.score) < enrolled_verifier.verify("s01", samples, sample_rate=rate).score


def test_clipped_and_non_finite_samples_get_a_finite_score(enrolled_verifier, digits):
    samples, rate = soundfile.read(digits / "test/s01/00.flac")
    non_finite = samples.copy()
    non_finite[::2000], non_finite[5] = np.nan, np.inf
    for damaged in (non_finite, np.clip(8 * samples / np.abs(samples).max(), -1, 1)):
        assert np.isfinite(enrolled_verifier.verify("s01", damaged, sample_rate=rate).score)


def test_prompt_does_not_change_the_voice_score(digits, tmp_path):
    texts = dict(line.split(" ", 1) for line in (digits / "text").read_text().splitlines())
    enrolled = [path for path in texts if path.startswith("enroll/s01/")]
    with Verifier(tmp_path / "store.db") as verifier:
        verifier.enroll("s01", [digits / path for path in enrolled], texts=[texts[path] for path in enrolled])
        for path in ("test/s01/00.flac", "test/s02/00.flac"):
            plain, prompted = (verifier.verify("s01", digits / path, prompt=prompt) for prompt in (None, texts[path]))
            assert (prompted.score, prompted.accepted) == (plain.score, "s01" in path)
