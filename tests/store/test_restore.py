"""A restore preserves deletions, revocations, lockouts, last-use times and the replay history."""

import json
import shutil
import time

import pytest

from speakerver.arrays import deserialize_arrays
from speakerver.store import maintenance, transfer
from speakerver.store.audit import Actor
from speakerver.store.counters import Counter
from speakerver.store.profiles import Store

KEY_VARIABLE = "SPEAKERVER_KEY_FILE"


@pytest.fixture
def store(small_address):
    with Store(small_address) as store:
        yield store


@pytest.fixture
def backup_file(store, tmp_path):
    transfer.create_backup(store, tmp_path / "backup.db")
    return tmp_path / "backup.db"


def get_names(store):
    return [entry.info.name for entry in store.list_entries()]


def test_restore_keeps_deletions_and_revocations_and_prints_changes(
    store, small_address, backup_file, write_random_profile, run_cli, read_tables
):
    write_random_profile(store, "ana")  # so that the deleted profile is not the backup's
    store.delete_profile("ana")
    write_random_profile(store, "bo")
    write_random_profile(store, "dee")
    store.keys.revoke_key("web")
    store.keys.create_key("new", "verify")
    result = run_cli("restore", backup_file, "--replace", "--store", small_address)
    assert result.exit_code == 0
    assert result.stdout.splitlines()[:-1] == [
        "speaker removed: dee",
        "speaker reverted: bo",
        "speaker stays deleted: ana",
        "key removed: new",
        "key stays revoked: web",
    ]
    report = json.loads(run_cli("restore", backup_file, "--replace", "--store", small_address, "--json").stdout)
    assert (report["profiles"], report["still_deleted"], report["reverted"]) == (2, ["ana"], [])
    assert (get_names(store), store.keys.list_keys()) == (["bo", "cy"], [])
    tables = read_tables(small_address)
    assert [speaker_id for _, speaker_id, _ in tables["history"]] == [store.find_metadata("bo").id]
    assert '"ana"' not in repr(tables)


def test_backup_includes_deletions_and_revocations(store, backup_file, get_empty_address, tmp_path):
    store.database.execute_write("UPDATE profiles SET used = 1000 WHERE number = ?", store.find_metadata("ana").number)
    maintenance.prune_store(store, unused_days=30, audit_days=None, remove=True)
    store.keys.create_role_keys(replace=True)
    transfer.create_backup(store, tmp_path / "later.db")
    with Store(get_empty_address()) as other_store:
        transfer.restore_backup(other_store, tmp_path / "later.db", replace=False)
        report = transfer.restore_backup(other_store, backup_file, replace=True)
        assert (report.still_deleted, report.keys.still_revoked) == (["ana"], ["web"])
        assert (get_names(other_store), other_store.keys.list_keys()) == (["bo", "cy"], [])


def test_restore_keeps_deletion_recorded_only_in_audit_log(store, backup_file):
    with store.audit_changes(Actor("admin", "ops", "request")):
        store.delete_profile("ana")
    store.database.execute_write("DELETE FROM deletions")  # format 2 has no such table
    assert transfer.restore_backup(store, backup_file, replace=True).still_deleted == ["ana"]


def test_speaker_imported_after_deletion_is_restored(store, backup_file, tmp_path):
    transfer.export_profiles(store, tmp_path / "ana.db", ["ana"])
    store.delete_profile("ana")
    transfer.import_profiles(store, tmp_path / "ana.db", replace=False)
    assert transfer.restore_backup(store, backup_file, replace=True).still_deleted == []
    assert get_names(store) == ["ana", "bo", "cy"]
    store.open_history("ana").add_item(b"later", keep=5)
    assert store.open_history("ana").read_items()[-1][1] == b"later"


def test_restore_keeps_lockouts_and_last_use(store, tmp_path):
    store.database.execute_write("UPDATE profiles SET used = 1000")
    transfer.create_backup(store, tmp_path / "old.db")
    metadata, counters = store.find_metadata("ana"), {"failures": Counter(5, time.time() + 900)}
    store.record_use([metadata])
    store.lockouts.compare_and_set(metadata.subject, {}, counters)
    transfer.restore_backup(store, tmp_path / "old.db", replace=True)
    assert store.lockouts.get_counters(metadata.subject)["failures"] == counters["failures"]
    unused = maintenance.prune_store(store, unused_days=30, audit_days=None, remove=False).profiles
    assert [profile.name for profile in unused] == ["bo", "cy"]


@pytest.mark.parametrize("method", ["restore", "external"])
def test_open_history_reads_items_added_after_restore(store, backup_file, method):
    history = store.open_history("ana")
    for index in range(5):
        history.add_item(bytes([index]), keep=20)
    last_number = history.read_items()[-1][0]
    if method == "restore":
        transfer.restore_backup(store, backup_file, replace=True)
    elif store.path:  # as if the state file had been replaced by an older copy
        store.state.database.execute_write("DELETE FROM history")
        store.state.database.execute_write("DELETE FROM sqlite_sequence")
    else:  # as if the server had been restored to an earlier time
        store.database.execute_write("TRUNCATE history RESTART IDENTITY")
    store.open_history("ana").add_item(b"other worker", keep=20)
    items = history.read_items(last_number)
    assert items[-1][1] == b"other worker"
    own_number = history.add_item(b"own", keep=20)
    assert history.read_items(items[-1][0]) == [(own_number, b"own")]


def test_restore_keeps_recordings_accepted_and_enrolled_since_the_backup(store, backup_file, write_random_profile):
    write_random_profile(store, "ana")
    store.open_history("ana").add_item(b"later", keep=5)
    later_landmarks = deserialize_arrays(store.read_parts("ana", "retained")[1]["retained"])["landmarks"].tobytes()
    transfer.restore_backup(store, backup_file, replace=True)
    assert [data for _, data in store.open_history("ana").read_items()] == [b"ana", b"later"]
    assert later_landmarks in [features.landmarks.tobytes() for features in store.read_former_enrollments("ana")]


def test_restore_and_prune_with_wrong_or_missing_key_leave_store_unchanged(
    small_address, backup_file, create_key_file, run_cli, monkeypatch, read_tables
):
    assert run_cli("encrypt", "--new-key", create_key_file(), "--store", small_address).exit_code == 0
    expected = read_tables(small_address)
    for key_file, message in (("", KEY_VARIABLE), (create_key_file(), "another key")):
        monkeypatch.setenv(KEY_VARIABLE, str(key_file))
        for command in (["restore", backup_file, "--replace"], ["prune", "--audit-days", 1, "--yes"]):
            result = run_cli(*command, "--store", small_address)
            assert (result.exit_code, message in result.stderr) == (2, True)
    assert read_tables(small_address) == expected


def test_restore_repairs_damaged_header_and_keeps_encryption(
    store, small_address, backup_file, create_key_file, run_cli, monkeypatch
):
    maintenance.encrypt_store(store, key_file := create_key_file())
    store.database.execute_write("UPDATE header SET checksum = ?", b"")
    assert run_cli("restore", backup_file, "--replace", "--store", small_address).exit_code == 2
    monkeypatch.setenv(KEY_VARIABLE, str(key_file))
    assert run_cli("restore", backup_file, "--replace", "--store", small_address).exit_code == 0
    assert store.read_header().codec.key_check
    assert get_names(store) == ["ana", "bo", "cy"]


def test_backup_with_an_earlier_key_is_restored_under_the_current_one(
    store, small_address, create_key_file, run_cli, monkeypatch, tmp_path
):
    maintenance.encrypt_store(store, old_key_file := create_key_file())
    transfer.create_backup(store, tmp_path / "old.db")
    maintenance.encrypt_store(store, current_key_file := create_key_file())
    monkeypatch.setenv(KEY_VARIABLE, str(current_key_file))
    command = ["restore", tmp_path / "old.db", "--replace", "--store", small_address]
    assert [run_cli(*command, *option).exit_code for option in ([], ["--backup-key", old_key_file])] == [2, 0]
    assert maintenance.check_store(store) == (3, [])


def test_prune_refuses_a_missing_store(get_empty_address, run_cli):
    for option in ("--audit-days", "--unused-days"):
        result = run_cli("prune", option, 1, "--yes", "--store", get_empty_address())
        assert (result.exit_code, "no such store" in result.stderr) == (2, True)


def test_state_file_takes_precedence_over_state_tables_in_copied_backup(create_small_store, tmp_path):
    with Store(create_small_store(tmp_path / "store.db")) as store:
        transfer.create_backup(store, tmp_path / "backup.db")
        store.keys.revoke_key("web")
        shutil.copy(tmp_path / "backup.db", tmp_path / "store.db")
        assert transfer.restore_backup(store, tmp_path / "backup.db", replace=True).keys.still_revoked == ["web"]
        assert maintenance.prune_store(store, unused_days=None, audit_days=1, remove=True).audit_rows == 2
        assert store.audit.list_events(9) == {}
