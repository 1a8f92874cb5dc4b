"""Stores, backups and exports of format 2 open without data loss, and reproduce the scores of their release."""

from pathlib import Path

import pytest

from speakerver import Verifier
from speakerver.service.attempts import AttemptTracker
from speakerver.service.policy import Policy
from speakerver.store import maintenance, transfer
from speakerver.store.profiles import Store

STORES = ["format-2", "format-2-encrypted", "format-2-backup", "format-2-postgres", "format-2-encrypted-in-postgres"]
BASS, ALTO, TENOR = "synthetic-bass", "synthetic-alto", "synthetic-tenor"


@pytest.fixture
def check_state(demo_directory, read_expected_results):
    def check_state(verifier, stem):
        store, expected = verifier.store, read_expected_results(stem, ".state.json")
        assert maintenance.check_store(store) == (3, [])
        for role, key in expected["keys"].items():
            assert store.keys.authenticate_key(key) == (role, role)
        locks = AttemptTracker(store, Policy(max_failures=2)).list_locks()
        assert list(locks) == [store.find_metadata(name).subject for name in expected["locked"]]
        events = sorted(store.audit.list_events(99).items())
        names = store.resolve_names({event.speaker_id for _, event in events})
        rows = [[number, event.action, names[event.speaker_id], event.outcome, event.score] for number, event in events]
        assert rows == expected["audit"]
        for name, recording in [*expected["accepted"], (BASS, f"enroll/{BASS}/00.flac")]:
            assert verifier.verify(name, demo_directory / recording, fresh=True).code == "heard-before"

    return check_state


@pytest.mark.parametrize("stem", STORES)
def test_released_store_gives_same_scores_before_and_after_a_write(
    stem, copy_released_store, check_scores, check_state, demo_directory, bass_recording
):
    with Verifier(copy_released_store(stem)) as verifier:
        check_scores(verifier, stem)
        check_state(verifier, stem)
        model_hash = verifier.show(TENOR).model_hash
        assert (
            verifier.enroll(TENOR, demo_directory / "enroll" / TENOR / "05.flac", add=True, force=True).recordings == 4
        )
        assert (verifier.show(TENOR).model_hash, verifier.store.read_header().format) == (model_hash, 3)
        check_scores(verifier, stem)
        check_state(verifier, stem)
        assert [verifier.verify(BASS, bass_recording, fresh=True).code for _ in range(2)] == ["match", "heard-before"]


@pytest.mark.parametrize("stem", ["format-2-backup", "format-2-encrypted"])
def test_released_backup_restores_scores_and_state(
    stem, address_factory, copy_released_store, check_scores, check_state
):
    file = Path(copy_released_store(stem))
    original_bytes = file.read_bytes()
    with Verifier(address_factory()) as verifier:
        transfer.restore_backup(verifier.store, file, replace=False)
        check_scores(verifier, stem, ["verify"])
        check_state(verifier, stem)
    assert file.read_bytes() == original_bytes


def test_released_export_gives_same_scores_in_place_and_imported(address_factory, copy_released_store, check_scores):
    file = Path(copy_released_store("format-2-export"))
    original_bytes = file.read_bytes()
    with Verifier(file) as exported, Verifier(address_factory()) as verifier:
        check_scores(exported, "format-2-export", ["verify"])
        assert verifier.import_profiles(file) == [ALTO, BASS]
        assert verifier.show(BASS).model == "large"
        check_scores(verifier, "format-2-export")
    assert file.read_bytes() == original_bytes


@pytest.mark.parametrize("stem", ["format-2", "format-2-postgres"])
def test_backup_of_released_store_preserves_scores_and_state(
    stem, copy_released_store, check_scores, check_state, tmp_path
):
    with Store(copy_released_store(stem)) as store:
        transfer.create_backup(store, tmp_path / "backup.db")
    with Verifier(tmp_path / "backup.db") as verifier:
        check_scores(verifier, stem, ["verify"])
        check_state(verifier, stem)
