"""Stores and state files of format 1 are read without modification and migrated without data loss."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from speakerver import Verifier
from speakerver.errors import DamagedProfileError, StoreError
from speakerver.models.registry import resolve_model
from speakerver.service.attempts import AttemptTracker
from speakerver.service.policy import Policy
from speakerver.store import transfer
from speakerver.store.profiles import Store

RELEASED_DIRECTORY = Path(__file__).parent / "released"
BUILT_IN = {"format-1": "default", "format-1-paper": "paper", "format-1-adapted": None}
BASS, ALTO, TENOR = "synthetic-bass", "synthetic-alto", "synthetic-tenor"


def execute_sql(file, query, *values):
    with closing(sqlite3.connect(file)) as connection, connection:
        return connection.execute(query, values).fetchall()


def copy_store(stem, tmp_path):
    return Path(shutil.copy(RELEASED_DIRECTORY / f"{stem}.db", tmp_path / "store.db"))


def read_stored_arrays(store):
    """Return each profile's ID and array parts, as format 1 stores them but without checksums."""
    parts = ("voice", "digits", "retained")
    profiles = (store.read_parts(entry.info.name, *parts) for entry in store.list_entries())
    return [(entry.metadata.id, *(data[part] for part in parts)) for entry, data in profiles]


@pytest.mark.parametrize("stem", BUILT_IN)
def test_format_1_store_is_read_unmodified_and_migrated_on_write(stem, demo_directory, tmp_path, check_scores):
    file = copy_store(stem, tmp_path)
    original_bytes, [(old_hash, model_data)] = file.read_bytes(), execute_sql(file, "SELECT hash, data FROM model")
    rows = execute_sql(file, "SELECT info, voice, digits, material FROM profiles")
    arrays = [(json.loads(info[4:])["id"], *(blob[4:] for blob in blobs)) for info, *blobs in rows]
    with Verifier(file) as verifier, Verifier(file) as other_verifier:
        check_scores(other_verifier, stem)
        assert "enrolling again" in other_verifier.verify(ALTO, demo_directory / "test" / BASS / "00.flac").reason
        assert read_stored_arrays(verifier.store) == arrays
        assert (file.read_bytes(), list(tmp_path.iterdir())) == (original_bytes, [file])
        other_verifier.store.open_history(BASS).add_item(b"recording", keep=5)
        assert file.read_bytes() == original_bytes

        new_name = verifier.enroll("new", sorted((demo_directory / "enroll/synthetic-soprano").iterdir())[:3]).speaker
        assert execute_sql(file, "PRAGMA user_version") == [(3,)]
        assert read_stored_arrays(verifier.store)[:-1] == arrays
        assert verifier.store.read_model_data(old_hash) == model_data
        check_scores(other_verifier, stem, ["verify"])
        current_hash = resolve_model(BUILT_IN[stem]).hash if BUILT_IN[stem] else old_hash
        assert verifier.show(new_name).model_hash == current_hash

        assert verifier.enroll(BASS, demo_directory / "test" / BASS / "01.flac", add=True).recordings == 11
        assert verifier.show(BASS).model_hash == old_hash
        assert [data for _, data in verifier.store.open_history(BASS).read_items()] == [b"recording"]
        assert verifier.verify(BASS, demo_directory / "test" / BASS / "00.flac")
        verifier.enroll(
            ALTO, sorted((demo_directory / "enroll" / ALTO).iterdir())[:2], replace=True, allow_voice_only=True
        )
        assert verifier.show(ALTO).model_hash == current_hash


def test_format_1_export_is_imported_unmodified(address, tmp_path, check_scores):
    file = copy_store("format-1-adapted", tmp_path)
    original_bytes = file.read_bytes()
    with Verifier(address) as verifier:
        assert verifier.import_profiles(file, replace=True, allow_voice_only=True) == [ALTO, BASS]
        assert verifier.show(BASS).model == "site"
        check_scores(verifier, "format-1-adapted", ["verify"])
    assert file.read_bytes() == original_bytes


def test_format_1_state_migration_preserves_keys_lockouts_and_audit_log(address_factory, tmp_path):
    file = copy_store("format-1", tmp_path)
    state = Path(shutil.copy(RELEASED_DIRECTORY / "format-1.db.service", f"{file}.service"))
    keys, audit_rows = (
        dict(execute_sql(state, "SELECT * FROM keys")),
        execute_sql(state, "SELECT number, outcome, score, reason FROM audit"),
    )
    with Store(file) as store:
        transfer.create_backup(store, tmp_path / "backup.db")
    assert not any(key.encode() in state.read_bytes() for key in keys.values())
    with Store(file) as migrated, Store(address_factory()) as restored:
        transfer.restore_backup(restored, tmp_path / "backup.db", replace=False)
        for store in (migrated, restored):
            assert {role: store.keys.authenticate_key(key) for role, key in keys.items()} == {
                role: (role, role) for role in keys
            }
            attempts = AttemptTracker(store, Policy(max_failures=2), lambda: 1.8e9)
            assert list(attempts.list_locks()) == [store.find_metadata(TENOR).subject]
            events = sorted(store.audit.list_events(10).items())
            assert [(number, event.outcome, event.score, event.reason) for number, event in events] == audit_rows
            assert list(store.resolve_names({event.speaker_id for _, event in events}).values()) == [TENOR]


def test_damaged_profile_is_migrated_and_deletable(demo_directory, tmp_path):
    file = copy_store("format-1", tmp_path)
    execute_sql(file, "UPDATE profiles SET info = x'00' WHERE number = 1")
    with Verifier(file) as verifier:
        verifier.delete(BASS)
        with pytest.raises(DamagedProfileError):
            verifier.show(ALTO)
        verifier.delete(ALTO)
        assert [info.name for info in verifier.speakers()] == [TENOR]


def test_damaged_salt_raises_store_error_instead_of_unknown_speaker(demo_directory, tmp_path):
    file = copy_store("format-1", tmp_path)
    execute_sql(file, "UPDATE model SET salt = ?", bytes(16))
    with Verifier(file) as verifier, pytest.raises(StoreError, match="damaged"):
        verifier.delete(BASS)
