"""A replacement removes a speaker's challenge requirement only on request."""

import json
import shutil

import pytest
from fastapi.testclient import TestClient

from speakerver import Verifier
from speakerver.errors import InputError
from speakerver.operations import enrollment
from speakerver.service.app import create_app
from speakerver.service.policy import Policy
from speakerver.service.runtime import VerificationService

BASS = "synthetic-bass"


@pytest.fixture
def recording(demo_directory):
    return demo_directory / "enroll" / BASS / "00.flac"


def test_replace_without_texts_requires_allow_voice_only(run_cli, verifier, store, recording):
    original = verifier.show(BASS)
    command = ("enroll", recording, "--speaker", BASS, "--replace", "--force", "--store", store)
    result = run_cli(*command)
    assert (result.exit_code, "--allow-voice-only" in result.stderr) == (2, True)
    assert verifier.show(BASS) == original
    assert run_cli(*command, "--allow-voice-only").exit_code == 0
    assert not verifier.show(BASS).prompted
    assert run_cli(*command).exit_code == 0


def test_replace_with_texts_keeps_challenge_requirement(verifier, demo_directory, recording):
    original = verifier.show(BASS)
    texts = dict(line.split(" ", 1) for line in (demo_directory / "text").read_text().splitlines())
    verifier.enroll(BASS, recording, texts=[texts[f"enroll/{BASS}/00.flac"]], replace=True)
    assert verifier.show(BASS).id != original.id
    assert verifier.show(BASS).prompted


def test_refused_replacement_does_not_stop_other_speakers(run_cli, store, recording, tmp_path):
    for name in (BASS, "new"):
        (tmp_path / "voices" / name).mkdir(parents=True)
        shutil.copy(recording, tmp_path / "voices" / name)
    result = run_cli("enroll", tmp_path / "voices", "--replace", "--store", store, "--json")
    assert result.exit_code == 1
    assert {row["speaker"]: row["status"] for row in json.loads(result.stdout)} == {BASS: "failed", "new": "enrolled"}


def test_replacement_is_refused_if_speaker_gains_digits_during_training(verifier, recording, monkeypatch):
    prompted_profile, build_profile = verifier.store.read_profile(BASS), enrollment.build_profile
    verifier.delete(BASS)

    def build_after_concurrent_enrollment(*args):
        verifier.store.save_profiles(verifier.model, [(prompted_profile, None)])
        return build_profile(*args)

    monkeypatch.setattr(enrollment, "build_profile", build_after_concurrent_enrollment)
    with pytest.raises(InputError, match="only by challenge"):
        verifier.enroll(BASS, recording, replace=True)
    assert verifier.show(BASS).prompted


def test_damaged_profile_is_assumed_to_require_challenge(verifier, recording):
    verifier.store.database.execute_write(
        "UPDATE profiles SET info = ? WHERE id = ?", b"damaged", verifier.show(BASS).id
    )
    with pytest.raises(InputError, match="may require a challenge"):
        verifier.enroll(BASS, recording, replace=True)
    assert verifier.enroll(BASS, recording, replace=True, allow_voice_only=True).status == "enrolled"


def test_import_of_voice_only_profile_requires_allow_voice_only(run_cli, verifier, store, recording, tmp_path):
    with Verifier(tmp_path / "export.db") as source:
        source.enroll(BASS, recording)
    command = ("import", tmp_path / "export.db", "--replace", "--store", store)
    result = run_cli(*command)
    assert (result.exit_code, "--allow-voice-only" in result.stderr) == (2, True)
    assert verifier.show(BASS).prompted
    assert run_cli(*command, "--allow-voice-only").exit_code == 0
    assert not verifier.show(BASS).prompted


def test_service_replace_without_texts_requires_allow_voice_only(verifier, store, recording):
    headers = {"Authorization": f"Bearer {verifier.store.keys.create_key('ops', 'admin')}"}
    fields, files = {"speaker": BASS, "replace": "true"}, {"audio": recording.read_bytes()}
    with TestClient(create_app(VerificationService(store, None, Policy(), 1)), headers=headers) as client:
        assert client.post("/speakers", data=fields, files=files).status_code == 422
        assert client.post("/verify", data={"speaker": BASS}, files=files).status_code == 428
        assert client.post("/speakers", data=fields | {"allow_voice_only": "true"}, files=files).status_code == 201
    assert not verifier.show(BASS).prompted
