import json
import shutil
from pathlib import Path

import pytest

from speakerver import Verifier
from speakerver.models.model import Model
from speakerver.operations import upgrade

BASS, ALTO, TENOR = "synthetic-bass", "synthetic-alto", "synthetic-tenor"


@pytest.fixture
def directory_factory(demo_directory, tmp_path):
    """A function that creates a directory with `count` recordings for each name, of its speaker in `sources`."""

    def create_directory(part="enroll", count=6, **sources):
        for name, source in sources.items():
            (speaker_directory := tmp_path / "recordings" / f"synthetic-{name}").mkdir(parents=True)
            for file in sorted((demo_directory / part / f"synthetic-{source}").iterdir())[:count]:
                shutil.copy(file, speaker_directory)
        return tmp_path / "recordings"

    return create_directory


@pytest.fixture(scope="module")
def newer_model():
    small = Model.load("small")
    return small.with_calibration(small.calibration, "newer")


def test_upgrade_keeps_id_subject_and_digits(address, directory_factory, demo_directory, fake_campplus):
    test_file = demo_directory / "test" / BASS / "00.flac"
    with Verifier(address) as verifier:
        before, digits = verifier.store.read_entry(BASS), verifier.store.read_profile(BASS).digits
        assert verifier.verify(BASS, test_file, fresh=True)
        (result,) = verifier.upgrade(directory_factory(bass="bass"), "large", encoder=fake_campplus)
        after = verifier.store.read_entry(BASS)
        assert (result.status, after.info.model, verifier.model.name) == ("enrolled", "large", "large")
        assert (after.metadata.id, after.metadata.subject) == (before.metadata.id, before.metadata.subject)
        assert after.info.prompted and after.info.missing_digits == ""
        assert all((digits[key] == value).all() for key, value in verifier.store.read_profile(BASS).digits.items())
        assert {info.model for info in verifier.speakers() if info.name != BASS} == {"small"}
        assert verifier.identify(demo_directory / "test" / ALTO / "00.flac").speaker == ALTO


def test_replay_history_survives_upgrade(verifier, directory_factory, demo_directory, newer_model):
    accepted, enrolled = demo_directory / "test" / BASS / "00.flac", demo_directory / "enroll" / BASS / "09.flac"
    assert verifier.verify(BASS, accepted, fresh=True)
    verifier.upgrade(directory_factory(bass="bass"), newer_model)
    assert [verifier.verify(BASS, file, fresh=True).code for file in (accepted, enrolled)] == ["heard-before"] * 2


def test_upgrade_recordings_must_verify_against_old_profile(verifier, directory_factory, newer_model):
    directory = directory_factory("test", alto="alto", bass="tenor", nobody="bass")
    alto, bass, nobody = verifier.upgrade(directory, newer_model)
    assert (alto.status, bass.status, nobody.status) == ("enrolled", "failed", "failed")
    assert "do not verify" in bass.error and "no speaker named" in nobody.error
    assert (verifier.show(ALTO).model, verifier.show(BASS).model) == ("newer", "small")
    assert [result.status for result in verifier.upgrade(directory, newer_model, force=True)] == [
        "skipped",
        "enrolled",
        "failed",
    ]


def test_upgrade_rejects_insufficient_speech(verifier, directory_factory, newer_model):
    (result,) = verifier.upgrade(directory_factory(count=1, bass="bass"), newer_model)
    assert "would replace" in result.error
    assert (verifier.show(BASS).model, verifier.model.name) == ("small", "small")


def test_interrupted_upgrade_resumes(run_cli, store, directory_factory, newer_model, tmp_path, monkeypatch):
    (tmp_path / "newer.model").write_bytes(newer_model.data)
    directory, save = directory_factory(alto="alto", bass="bass"), upgrade._save_outcome

    def save_or_interrupt(store, model, request, *rest):
        if request.name == BASS:
            raise KeyboardInterrupt
        return save(store, model, request, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(upgrade, "_save_outcome", save_or_interrupt)
        assert run_cli("upgrade", directory, "--store", store, "--model", tmp_path / "newer.model").exit_code == 130
    result = run_cli("upgrade", directory, "--store", store)
    assert result.exit_code == 0
    assert f"{ALTO}: already on this model" in result.stdout and "4 still on another" in result.stdout
    models = {row["name"]: row["model"] for row in json.loads(run_cli("list", "--store", store, "--json").stdout)}
    assert [models[name] for name in (ALTO, BASS, TENOR)] == ["newer", "newer", "small"]


def test_concurrently_deleted_speaker_is_not_restored(verifier, directory_factory, newer_model, monkeypatch):
    train = upgrade._run_request
    monkeypatch.setattr(upgrade, "_run_request", lambda *arguments: verifier.delete(BASS) or train(*arguments))
    (result,) = verifier.upgrade(directory_factory(bass="bass"), newer_model)
    assert "changed during the upgrade" in result.error
    assert verifier.store.find_metadata(BASS) is None


def test_verifier_with_explicit_model_follows_upgrade(demo_directory, directory_factory, newer_model):
    directory = directory_factory(bass="bass")
    with Verifier(model="small") as running, Verifier() as other:
        running.enroll_folder(directory)
        assert running.verify(BASS, demo_directory / "test" / BASS / "00.flac")
        other.upgrade(directory, newer_model)
        assert running.verify(BASS, demo_directory / "test" / BASS / "01.flac")
        assert running.model.name == "newer"


def test_released_store_upgrades_to_current_model(demo_directory, tmp_path):
    store = shutil.copy(Path(__file__).parent.parent / "store/released/format-1.db", tmp_path)
    with Verifier(store) as verifier:
        info = verifier.speakers()[0]
        shutil.copytree(demo_directory / "enroll" / info.name, tmp_path / "recordings" / info.name)
        (result,) = verifier.upgrade(tmp_path / "recordings")
        assert (result.status, verifier.show(info.name).id) == ("enrolled", info.id)
        assert verifier.show(info.name).model_hash == Model.load("small").hash
        assert verifier.verify(info.name, demo_directory / "test" / info.name / "00.flac")
