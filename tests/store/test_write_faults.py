"""Whichever write fails, a maintenance command either changes nothing or reports success."""

import contextlib
import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest

from speakerver.errors import StoreError
from speakerver.store import atomic_file, maintenance, transfer
from speakerver.store.database import Database
from speakerver.store.profiles import Store

COMMANDS = ["restore", "encrypt", "prune", "delete", "import", "backup", "export"]


class Scenario:
    """A store that differs from its backup, and a command that has something to change in it."""

    def __init__(self, address, command, directory, key_file, write_random_profile):
        self.address, self.command, self.key_file, self.output = address, command, key_file, directory / "out/copy.db"
        self.output.parent.mkdir()
        with Store(address) as store:
            transfer.create_backup(store, directory / "backup.db")
            write_random_profile(store, "dee")
            store.keys.create_key("new", "verify")
            store.database.execute_write("UPDATE profiles SET used = 1000 WHERE number = 1")
            self.old_revision = store.find_metadata("bo").revision
        self.arguments = {
            "restore": [directory / "backup.db", "--replace"],
            "encrypt": ["--new-key", key_file],
            "prune": ["--unused-days", 30, "--audit-days", 30, "--yes"],
            "delete": ["ana"],
            "import": [directory / "backup.db", "--replace"],
        }.get(command, ["--out", self.output])

    def get_command_line(self):
        return [self.command, *self.arguments, "--store", self.address]

    def check_applied(self):
        with Store(self.output if "--out" in self.arguments else self.address) as store:
            store.table.key_file = self.key_file if self.command == "encrypt" else None
            expected_count = 3 if self.command in ("restore", "prune", "delete") else 4
            assert maintenance.check_store(store) == (expected_count, [])
            if self.command == "restore":
                assert [key.name for key in store.keys.list_keys()] == ["web"]
            elif self.command == "prune":
                assert store.audit.list_events(9) == {}
            elif self.command == "import":
                assert store.find_metadata("bo").revision != self.old_revision


@pytest.fixture
def create_scenario(tmp_path_factory, create_key_file, write_random_profile, create_small_store):
    return lambda address, command: Scenario(
        create_small_store(address),
        command,
        tmp_path_factory.mktemp("scenario"),
        create_key_file(),
        write_random_profile,
    )


@pytest.fixture
def run_until_success(run_cli, read_tables):
    def run_until_success(scenario, faults):
        """Run the command under each fault in turn, until it succeeds. Return the number of failures."""
        expected = read_tables(scenario.address)
        for failure_count, fault in enumerate(faults):
            with fault:
                result = run_cli(*scenario.get_command_line())
            if result.exit_code == 0:
                scenario.check_applied()
                return failure_count
            assert (result.exit_code, len(result.stderr.splitlines())) == (2, 1), result.stderr
            assert read_tables(scenario.address) == expected, failure_count
            assert not list(scenario.output.parent.iterdir())
        raise AssertionError("the command never succeeded")

    return run_until_success


@contextlib.contextmanager
def fail_writes(first_index):
    """Fail one statement or commit, and every write after it."""
    indexes = itertools.count()

    def wrap_function(function):
        def write_or_fail(*args):
            if next(indexes) >= first_index:
                raise StoreError("disk full")
            return function(*args)

        return write_or_fail

    with pytest.MonkeyPatch.context() as patch:
        for name in ("execute_write", "execute_many", "_commit_transaction"):
            patch.setattr(Database, name, wrap_function(getattr(Database, name)))
        yield


@pytest.mark.parametrize("command", COMMANDS)
def test_command_is_atomic_under_failure_at_each_statement(
    get_empty_address, command, create_scenario, run_until_success
):
    scenario = create_scenario(get_empty_address(), command)
    # On PostgreSQL, these write only to their output, as they do on SQLite.
    step = 10 if command in ("backup", "export") and "://" in scenario.address else 1
    assert run_until_success(scenario, map(fail_writes, range(0, 100, step))) > 1


@pytest.mark.skipif(os.name != "posix", reason="needs RLIMIT_FSIZE")
@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize("large_file", ["store", "state"])
def test_command_is_atomic_under_each_file_size_limit(
    command, large_file, create_scenario, run_until_success, limit_file_size, tmp_path
):
    scenario = create_scenario(tmp_path / "store.db", command)
    with Store(scenario.address) as store:
        if large_file == "state":  # an open connection retains the WAL, so the state file reaches the limit first
            for index in range(40):
                store.idempotency_cache.add_response(bytes([index]), "", 0)
        assert run_until_success(scenario, map(limit_file_size, range(32_768, 1 << 20, 16_384))) > 0


@pytest.mark.parametrize("command", ["restore", "encrypt", "prune", "delete", "import"])
def test_applied_commit_that_reports_failure_counts_as_success(
    get_empty_address, command, create_scenario, run_cli, monkeypatch
):
    def commit_and_fail(database, connection):
        connection.commit()
        if database.label == label and next(commit_indexes) == 0:
            raise StoreError("the connection was lost")

    scenario, commit_indexes = create_scenario(get_empty_address(), command), itertools.count()
    label = str(Store(scenario.address))
    monkeypatch.setattr(Database, "_commit_transaction", commit_and_fail)
    assert run_cli(*scenario.get_command_line()).exit_code == 0
    assert next(commit_indexes) > 1
    scenario.check_applied()


def test_encrypt_succeeds_if_only_its_vacuum_fails(small_address, create_key_file, run_cli, monkeypatch):
    def fail_vacuum(database, query, *values, original=Database.execute_write):
        if query == "VACUUM":
            raise StoreError("disk full")
        return original(database, query, *values)

    monkeypatch.setattr(Database, "execute_write", fail_vacuum)
    result = run_cli("encrypt", "--new-key", create_key_file(), "--store", small_address)
    assert (result.exit_code, "is now encrypted" in result.stdout, "again" in result.stderr) == (0, True, True)


def test_prune_reports_the_batches_that_it_removed(small_address, run_cli, monkeypatch):
    monkeypatch.setattr(maintenance, "_AUDIT_BATCH_ROWS", 1)

    def delete_first_batch(*args, original=maintenance._delete_audit_batch):
        if next(batch_indexes) == 1:
            raise StoreError("disk full")
        return original(*args)

    batch_indexes = itertools.count()
    monkeypatch.setattr(maintenance, "_delete_audit_batch", delete_first_batch)
    results = [run_cli("prune", "--audit-days", 1, "--yes", "--store", small_address) for _ in range(2)]
    assert [(result.exit_code, "and 1 audit row" in result.stdout) for result in results] == [(1, True), (0, True)]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_encrypt_succeeds_if_its_output_cannot_be_written(create_scenario, tmp_path):
    scenario = create_scenario(tmp_path / "store.db", "encrypt")
    with Path("/dev/full").open("w") as full_disk:
        subprocess.run([sys.executable, "-m", "speakerver", *scenario.get_command_line()], stdout=full_disk, check=True)
    scenario.check_applied()


@pytest.mark.skipif(sys.platform != "linux", reason="needs O_TMPFILE")
@pytest.mark.parametrize("command", ["backup", "export"])
def test_incomplete_copy_is_not_linked_in_output_directory(
    get_empty_address, command, create_scenario, run_cli, monkeypatch
):
    """A crash would leave behind any file that is linked in the output directory at that moment."""

    def wrap_function(function):
        def list_directory_and_call(*args):
            listings.append([file.name for file in scenario.output.parent.iterdir()])
            return function(*args)

        return list_directory_and_call

    scenario, listings = create_scenario(get_empty_address(), command), []
    with monkeypatch.context() as patch:
        for target, name in ((Database, "execute_write"), (Database, "_commit_transaction"), (os, "fsync")):
            patch.setattr(target, name, wrap_function(getattr(target, name)))
        assert run_cli(*scenario.get_command_line()).exit_code == 0
    assert listings[-1] == ["copy.db"]  # the directory's fsync
    assert (len(listings) > 10, any(listings[:-1])) == (True, False)
    scenario.check_applied()


def test_backup_succeeds_without_o_tmpfile(create_scenario, run_cli, monkeypatch, tmp_path):
    scenario = create_scenario(tmp_path / "store.db", "backup")
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    monkeypatch.setattr(atomic_file, "_CHUNK_BYTES", 10_000)
    assert run_cli(*scenario.get_command_line()).exit_code == 0
    assert list(scenario.output.parent.iterdir()) == [scenario.output]
    scenario.check_applied()
