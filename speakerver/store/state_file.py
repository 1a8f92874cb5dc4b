"""The file STORE.service, which contains the service state of a SQLite store.

Each verification writes to it several times, so it uses a write-ahead log (WAL), and only a `durable` transaction
waits for fsync.
"""

import contextlib
import secrets
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from speakerver.errors import StoreError
from speakerver.store import migrations
from speakerver.store.database import LOCK_TIMEOUT_SECONDS, SHORT_LOCK_TIMEOUT_SECONDS
from speakerver.store.sqlite import SqliteFile, format_file_uri

_NORMAL_SYNC = "synchronous = NORMAL"


class StateFile(SqliteFile):
    _application_id = 0x53504B53  # "SPKS"
    _description = "state file"
    _pragmas: tuple[str, ...] = (_NORMAL_SYNC,)

    def create_file(self) -> None:
        # A running service may keep the WAL of a deleted file, and SQLite would apply it to the new file.
        stale_files = self._find_wal_files()
        if self._get_file_identity() is None:
            for file in stale_files:
                file.unlink(missing_ok=True)
            super().create_file()
        self.fetch_rows("PRAGMA journal_mode = WAL")

    @contextlib.contextmanager
    def open_transaction(self, lock: str | None = "store", *, durable: bool = False) -> Iterator[None]:
        setup, cleanup = (["PRAGMA synchronous = FULL"], f"PRAGMA {_NORMAL_SYNC}") if durable else ([], None)
        with (
            self._acquire_write_lock(),
            self._run_transaction(*setup, self._get_begin_statement(lock), cleanup=cleanup),
        ):
            yield

    @contextlib.contextmanager
    def open_snapshot(self) -> Iterator[None]:
        with self._run_transaction("BEGIN", read_only=True):
            yield

    def truncate_wal(self) -> None:
        with (
            contextlib.suppress(sqlite3.Error),
            contextlib.closing(self._open_connection(SHORT_LOCK_TIMEOUT_SECONDS)) as connection,
        ):
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")

    def _find_wal_files(self) -> list[Path]:
        return [file for suffix in ("-wal", "-shm") if (file := Path(f"{self.path}{suffix}")).exists()]

    def _is_speakerver_file(self, application_id: int) -> bool:
        return application_id == self._application_id or (not application_id and migrations.is_format_1_state(self))

    def _get_file_identity(self) -> object:
        status = self._stat_file()
        return status and (status.st_dev, status.st_ino)


class ReadOnlyStateFile(StateFile):
    """A state file in a directory where SQLite cannot create the WAL and its index, which it needs even to read.

    If both already exist, a service may be writing through another mount, and SQLite's locks apply as usual.
    """

    _pragmas = ()

    @contextlib.contextmanager
    def open_snapshot(self) -> Iterator[None]:
        identity = self._get_file_identity()
        with super().open_snapshot():
            yield
        if self._get_file_identity() != identity:
            raise StoreError(f"{self.label}: changed while it was read without a lock; run the command again")

    def copy_to_memory(self) -> StateFile:
        copy = _MemoryStateFile(self.path)
        with self._acquire_connection() as source, copy._acquire_connection() as target:
            source.backup(target)
        return copy

    def _get_uri(self) -> str:
        if not Path(f"{self.path}-wal").exists():
            return f"{format_file_uri(self.path)}?immutable=1"
        return f"{format_file_uri(self.path)}?mode=ro" + ("" if self._has_wal_index() else "&vfs=unix-none")

    def _open_connection(self, lock_timeout: float = LOCK_TIMEOUT_SECONDS) -> sqlite3.Connection:
        connection = super()._open_connection(lock_timeout)
        if not self._has_wal_index():
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")  # keeps the index in memory
        return connection

    def _has_wal_index(self) -> bool:
        return len(self._find_wal_files()) == 2

    def _get_file_identity(self) -> object:
        # Without the index there are no locks, so a connection is valid only until the file is written.
        return super()._get_file_identity() if self._has_wal_index() else SqliteFile._get_file_identity(self)


class _MemoryStateFile(StateFile):
    """An in-memory state database, which exists while at least one of its connections is open."""

    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._uri = f"file:{secrets.token_hex(8)}?mode=memory&cache=shared"

    def _get_uri(self) -> str:
        return self._uri
