"""The fsync level of each SQLite commit, and the commands that work without write access."""

import contextlib
import os
import shutil
import tempfile
from pathlib import Path

import pytest

from speakerver.service.attempts import AttemptTracker
from speakerver.service.policy import Policy
from speakerver.store import maintenance
from speakerver.store.audit import Actor, Event
from speakerver.store.database import Database
from speakerver.store.profiles import Store

NORMAL, FULL, EXTRA = 1, 2, 3  # values of PRAGMA synchronous
NOBODY_UID = 65_534


def test_profiles_keys_and_lockouts_are_synced_on_commit(
    create_small_store, write_random_profile, tmp_path, monkeypatch
):
    def record_level_and_commit(database, connection):
        levels.append(connection.execute("PRAGMA synchronous").fetchone()[0])
        connection.commit()

    def get_sync_level(function, *args):
        levels.clear()
        function(*args)
        return levels[0]

    levels = []
    with Store(create_small_store(tmp_path / "store.db")) as store:
        attempts, metadata = AttemptTracker(store, Policy(max_unanswered=2)), store.find_metadata("ana")
        rejection = Event.from_actor(Actor("verify", "web", "request"), "verify", metadata.id, "reject")
        monkeypatch.setattr(Database, "_commit_transaction", record_level_and_commit)
        assert [get_sync_level(write_random_profile, store, "dee"), get_sync_level(store.delete_profile, "dee")] == [
            EXTRA,
            EXTRA,
        ]
        assert [
            get_sync_level(store.keys.create_key, "new", "verify"),
            get_sync_level(store.keys.revoke_key, "new"),
        ] == [
            FULL,
            FULL,
        ]
        assert (
            get_sync_level(attempts.record_decision, metadata, rejection)
            == get_sync_level(attempts.reserve_failure, metadata)
            == FULL
        )
        assert [get_sync_level(attempts.create_challenge, metadata) for _ in range(2)] == [
            NORMAL,
            FULL,
        ]  # the second challenge triggers a lockout


@pytest.fixture
def public_directory():
    """A directory that another user can enter, unlike `tmp_path`."""
    with tempfile.TemporaryDirectory() as name:
        Path(name).chmod(0o777)
        yield Path(name)


@contextlib.contextmanager
def deny_writes(directory):
    for path in (*directory.iterdir(), directory):
        path.chmod(0o555)
    if is_root := os.geteuid() == 0:  # root ignores permissions
        os.setresuid(NOBODY_UID, NOBODY_UID, 0)
    try:
        yield
    finally:
        if is_root:
            os.setresuid(0, 0, 0)


@pytest.mark.skipif(not hasattr(os, "setresuid"), reason="needs POSIX permissions and setresuid")
@pytest.mark.parametrize("source", ["closed", "log", "log and index", "format-1", "format-2", "format-2-backup"])
def test_backup_and_keys_list_need_no_write_access(
    source, public_directory, create_small_store, copy_released_store, run_cli, tmp_path
):
    (directory := public_directory / "read-only").mkdir()
    file = Path(copy_released_store(source) if "format" in source else create_small_store(tmp_path / "store.db"))
    with Store(file) as store:
        if "log" in source:
            store.keys.create_key("only-in-log", "verify")
        for suffix in ("", ".service", ".service-wal", *[".service-shm"] * ("index" in source)):
            with contextlib.suppress(FileNotFoundError):
                shutil.copy(f"{file}{suffix}", directory)
        expected_names = [key.name for key in store.keys.list_keys()]
    assert expected_names
    for command in (["keys", "list"], ["backup", "--out", tmp_path / "warm-up.db"]):  # imports their modules
        assert run_cli(*command, "--store", file).exit_code == 0
    with deny_writes(directory):
        listing = run_cli("keys", "list", "--store", directory / file.name)
        backup = run_cli("backup", "--out", public_directory / "backup.db", "--store", directory / file.name)
    assert (listing.stderr, backup.stderr) == ("", "")
    assert [line.split()[-1] for line in listing.stdout.splitlines()] == expected_names
    with Store(public_directory / "backup.db") as copy:
        assert ([key.name for key in copy.keys.list_keys()], maintenance.check_store(copy)) == (expected_names, (3, []))
