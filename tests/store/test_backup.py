import json
import threading
from pathlib import Path

import pytest

from speakerver import Verifier
from speakerver.errors import StoreError
from speakerver.store import transfer
from speakerver.store.audit import Actor, Event
from speakerver.store.counters import Counter
from speakerver.store.profiles import Store
from speakerver.store.table import PARTS

BASS, ALTO = "synthetic-bass", "synthetic-alto"
ADMIN = Actor("admin", "ops", "request-1")


def read_store_content(store):
    profiles = [
        (metadata._replace(revision=b""), store.read_parts(info.name, *PARTS)[1])
        for metadata, info in store.list_entries()
    ]
    history = [data for _, data in store.open_history(BASS).read_items()]
    return (
        profiles,
        store.keys.list_keys(),
        store.lockouts.list_unexpired_counters(0),
        store.audit.list_events(99),
        history,
    )


def test_backup_restores_all_tables_on_the_other_engine(address, bass_recording, run_cli, tmp_path, request):
    other_address = (
        str(tmp_path / "other.db") if "://" in address else request.getfixturevalue("postgres").create_database()
    )
    with Store(address) as store:
        key, metadata = store.keys.create_key("app", "verify"), store.find_metadata(BASS)
        store.lockouts.compare_and_set(metadata.subject, {}, {"failures": Counter(5, 1e12), "locks": Counter(2, 2e12)})
        store.audit.record_event(Event.from_actor(ADMIN, "unlock", metadata.id))
        store.open_history(BASS).add_item(b"recording", keep=5)
        assert run_cli("backup", "--out", tmp_path / "backup.db", "--store", address).exit_code == 0
        expected = read_store_content(store)
    assert (tmp_path / "backup.db").stat().st_mode & 0o777 == 0o600
    assert run_cli("verify", BASS, bass_recording, "--store", tmp_path / "backup.db").exit_code == 0
    assert (
        json.loads(run_cli("restore", tmp_path / "backup.db", "--store", other_address, "--json").stdout)["profiles"]
        == 6
    )
    with Store(other_address) as restored:
        assert read_store_content(restored) == expected
        assert restored.keys.authenticate_key(key) == ("verify", "app")
        restored.audit.record_event(Event.from_actor(ADMIN, "later", None))
        assert [event.action for event in restored.audit.list_events(9).values()] == ["later", "unlock"]

        restored.keys.create_key("later", "admin")
        result = run_cli("restore", tmp_path / "backup.db", "--store", other_address)
        assert (result.exit_code, "--replace" in result.stderr, len(restored.keys.list_keys())) == (2, True, 2)
        assert run_cli("restore", tmp_path / "backup.db", "--store", other_address, "--replace").exit_code == 0
        assert read_store_content(restored) == expected


def test_backup_during_writes_has_consistent_audit_log_and_profiles(address, tmp_path):
    finished = threading.Event()

    def toggle_profile():
        with Store(address) as store:
            profile = store.read_profile(ALTO)
            while not finished.wait(0.02):
                with store.audit_changes(ADMIN):
                    if store.find_metadata(ALTO):
                        store.delete_profile(ALTO)
                    else:
                        store.save_profiles(store.get_enrollment_model(), [(profile, None)])

    with Store(address) as store:
        store.state.ensure_database()
        (writer := threading.Thread(target=toggle_profile)).start()
        try:
            for index in range(6):
                finished.wait(0.03)
                transfer.create_backup(store, tmp_path / f"{index}.db")
        finally:
            finished.set()
            writer.join()
    for index in range(6):
        with Store(tmp_path / f"{index}.db") as copy:
            change_count = len(copy.audit.list_events(9999))
            assert (copy.find_metadata(ALTO) is None) == (change_count % 2 == 1)
    assert change_count


def test_profile_change_is_audited_exactly_once_despite_write_failures(address, monkeypatch):
    def raise_disk_full(*args):
        raise StoreError("disk full")

    with Store(address) as store:
        store.state.ensure_database()
        with monkeypatch.context() as patch:
            patch.setattr(store.audit, "record_event", raise_disk_full)
            with store.audit_changes(ADMIN):
                store.delete_profile(ALTO)
        with monkeypatch.context() as patch:
            patch.setattr(store.audit, "record_change", raise_disk_full)
            with pytest.raises(StoreError), store.audit_changes(ADMIN):
                store.delete_profile(BASS)
        assert (bool(store.find_metadata(ALTO)), bool(store.find_metadata(BASS))) == (False, True)
        monkeypatch.setattr(
            store.database, "try_execute_many", lambda *args: None
        )  # simulates a crash original_bytes the queue is cleared
        for _ in range(2):
            assert [(event.action, event.request_id) for event in store.audit.list_events(9).values()] == [
                ("delete", "request-1")
            ]


@pytest.mark.parametrize("command", ["export", "backup"])
def test_copy_leaves_no_partial_file_on_full_disk_and_does_not_overwrite(
    store, run_cli, tmp_path, command, limit_file_size
):
    with limit_file_size(500_000):
        result = run_cli(command, "--out", tmp_path / "out.db", "--store", store)
    assert (result.exit_code, "out.db" in result.stderr, list(tmp_path.iterdir())) == (2, True, [store])
    assert run_cli(command, "--out", tmp_path / "out.db", "--store", store).exit_code == 0
    assert "already exists" in run_cli(command, "--out", store, "--store", tmp_path / "out.db").stderr


def test_restore_of_invalid_file_leaves_store_unchanged(store, template_store, run_cli, tmp_path):
    original_bytes, truncated_file = store.read_bytes(), tmp_path / "truncated.db"
    truncated_file.write_bytes(original_bytes[:-300_000])
    for file in (truncated_file, Path(__file__), tmp_path / "none", store):
        assert run_cli("restore", file, "--replace", "--store", store).exit_code == 2
    assert store.read_bytes() == original_bytes
    assert run_cli("backup", "--out", tmp_path / "out.db", "--store", tmp_path / "mistyped.db").exit_code == 2


def test_replay_history_is_bounded_and_erased_on_delete(address, bass_recording):
    with Verifier(address) as verifier:
        store = verifier.store
        numbers = [store.open_history(BASS).add_item(bytes([index]) * 9, keep=3) for index in range(5)]
        store.save_profiles(verifier.model, [(store.read_profile(BASS), store.find_revision(BASS))])
        assert store.open_history(BASS).read_items() == [(numbers[index], bytes([index]) * 9) for index in (2, 3, 4)]
        assert len(store.open_history(BASS).read_items(after=numbers[3])) == 1
        assert store.open_history(ALTO).read_items() == []
        assert not any(
            bytes([4]) * 9 in data for (data,) in store.state.database.fetch_rows("SELECT data FROM history")
        )
        store.open_history(ALTO).add_item(b"recording", keep=3)
        verifier.enroll(ALTO, bass_recording, replace=True, allow_voice_only=True)
        verifier.delete(ALTO)
        verifier.delete(BASS)
        assert store.state.database.fetch_rows("SELECT * FROM history") == []
